"""The ways to do a piece of work: through tdl, or by a baseline.

A contender is a function that sets the work up and returns `go(seeds) -> finish`, where `finish()`
gives a row of scores for each seed. Importing tdl is part of setting up, and so of the cold time.
"""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import tdl
from benchmarks import usual


class Case(NamedTuple):
    ours: Callable
    baseline: Callable
    against: str
    seeds: int = 1
    settings: int = 1
    same_numbers: bool = True
    """Whether both draw the same random numbers. If not, they agree only in distribution."""
    calls: int = 1
    """A single run's work depends on its seed, so its warm time is the mean over this many."""


class Task(NamedTuple):
    make: Callable  # () -> (agent, env)
    axes: dict
    horizon: dict
    measure: str

    @property
    def settings(self):
        return int(np.prod([len(values) for values in self.axes.values()]))


def by_sweep(task, engine="auto"):
    (agent, env), time = task.make(), "step" if "steps" in task.horizon else "episode"

    def go(seeds):
        result = tdl.sweep(agent, env, task.axes, seeds=seeds, engine=engine, **task.horizon)
        go.engine = result.attrs["engine"]
        return lambda: result[task.measure].mean(time, skipna=False).transpose("seed", ...).values

    return go


def by_function(run, axes):
    """`run` as it is, over the same grid as `by_usual`."""
    names = list(inspect.signature(run).parameters)[1:]
    named = {name: np.array(x, float) for name, x in zip(names, axes.values(), strict=False)}

    def go(seeds):
        result = tdl.sweep_function(run, named, seeds=seeds, progress=False)
        go.engine = result.attrs["engine"]
        return lambda: result.value.transpose("seed", ...).values

    return go


def by_run(task, transform=lambda f: f):
    agent, env = task.make()
    run = transform(lambda seed: tdl.run(agent, env, jax.random.key(seed), **task.horizon))

    def go(seeds):
        (seed,) = seeds
        _, measures = jax.block_until_ready(run(seed))
        return lambda: np.asarray(measures[task.measure]).mean()[None]

    return go


by_jitted_run = functools.partial(by_run, transform=jax.jit)


def by_usual(run, axes):
    function = usual.sweep(run)
    settings = [jnp.asarray(np.array(values, float)) for values in axes.values()]

    def go(seeds):
        scores = np.asarray(function(np.asarray(seeds, np.uint32), *settings))
        return lambda: scores

    return go


def by_usual_alone(run, *settings):
    function = jax.jit(run)

    def go(seeds):
        score = np.asarray(function(np.uint32(seeds[0]), *settings))
        return lambda: score[None]

    return go


def against_usual(task, run, seeds, engine="auto"):
    ours = functools.partial(by_sweep, task, engine)
    return Case(ours, lambda: by_usual(run, task.axes), "usual", seeds, task.settings, False)


def unchanged(task, run, seeds):
    """A baseline's own function, through `vmap(tdl.jit(run))`. It has the same random numbers."""

    def ours():
        return by_usual(tdl.jit(run, engine="fused"), task.axes)

    return Case(ours, lambda: by_usual(run, task.axes), "usual", seeds, task.settings)


def as_function(task, run, seeds):
    ours, baseline = (functools.partial(by, run, task.axes) for by in (by_function, by_usual))
    return Case(ours, baseline, "usual", seeds, task.settings)


def against_xla(task, seeds=8):
    ours, baseline = (functools.partial(by_sweep, task, engine) for engine in ("auto", "xla"))
    return Case(ours, baseline, "xla", seeds, task.settings)


def alone(task, run):
    """One run, at the middle of each axis, through `tdl.run`, its `jit` and `tdl.sweep`."""
    middle = {path: values[len(values) // 2 :][:1] for path, values in task.axes.items()}
    values = {path: float(x) for path, (x,) in middle.items()}
    baseline = functools.partial(by_usual_alone, run, *values.values())

    def make():
        from tdl.sweeps.grid.paths import Setup, assign

        return assign(Setup(*task.make()), values)

    contenders = {
        "run": functools.partial(by_run, task._replace(make=make)),
        "jitted run": functools.partial(by_jitted_run, task._replace(make=make)),
        "sweep": functools.partial(by_sweep, task._replace(axes=middle)),
    }
    return {
        name: Case(ours, baseline, "usual", same_numbers=False, calls=16)
        for name, ours in contenders.items()
    }
