"""The cases that are no sweep: `replay`, `returns` and the command line."""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import tdl
from benchmarks import usual
from benchmarks.contenders import Case


def recording(length, size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(length + 1, size)) / np.sqrt(size)
    parts = x[:-1], rng.normal(size=length), np.where(rng.random(length) < 0.01, 0, 0.99), x[1:]
    return [jnp.asarray(part, float) for part in parts]


def timed(function, *args):
    def go(seeds):
        result = jax.block_until_ready(function(*args))
        return lambda: np.asarray(result)[None]

    return go


def replay(length, size):
    def ours():
        x, reward, discount, x_next = recording(length, size)
        agent = tdl.TDLambda(alpha=0.01, lam=0.9, value=tdl.Linear(tdl.features.Identity()))
        state = agent.init(jax.random.key(0), tdl.Spec(obs_shape=(size,)))
        rows = tdl.Transition(
            obs=x, reward=reward, discount=discount, next_obs=x_next, last=discount == 0
        )
        return timed(lambda: tdl.replay(agent, state, rows)[1].td_error)

    return Case(
        ours, lambda: timed(jax.jit(usual.replay), *recording(length, size), 0.9, 0.01), "usual"
    )


def returns(length, batch, n=None):
    def data():
        reward, value, ends = np.random.default_rng(0).normal(size=(3, length, batch))
        return [jnp.asarray(x, float) for x in (reward, np.where(ends > 2, 0, 0.99), value)]

    def ours():
        function = tdl.returns.n_step_returns if n else tdl.returns.lambda_returns
        return timed(jax.jit(lambda *xs: function(*xs, n or 0.9)), *data())

    def baseline():
        import rlax

        function = rlax.n_step_bootstrapped_returns if n else rlax.lambda_returns
        return timed(jax.jit(jax.vmap(lambda *xs: function(*xs, n or 0.9), 1, 1)), *data())

    return Case(ours, baseline, "rlax")


def command(engine):
    """The whole command, in a new process each time."""

    def go(seeds):
        with tempfile.TemporaryDirectory() as out:
            arguments = [
                "reproduce",
                "lambda-vs-n",
                "--seeds",
                "100",
                "--engine",
                engine,
                "--out",
                out,
            ]
            subprocess.run(
                [sys.executable, "-m", "tdl", *arguments], check=True, capture_output=True
            )
            with Path(out, "summary.csv").open(encoding="utf-8-sig") as file:
                errors = [float(row["error"]) for row in csv.DictReader(file) if row["error"]]
        return lambda: np.array([errors])

    return go


CASES = {
    "replay/1,000 × 100 features": replay(1000, 100),
    "replay/20,000 × 1,000 features": replay(20_000, 1000),
    "returns/λ, 128 × 16": returns(128, 16),
    "returns/λ, 10,000 × 256": returns(10_000, 256),
    "returns/5-step, 128 × 16": returns(128, 16, 5),
    "returns/512-step, 2,000 × 32": returns(2000, 32, 512),
    "command/lambda-vs-n": Case(lambda: command("auto"), lambda: command("xla"), "xla"),
}
