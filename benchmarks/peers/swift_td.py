"""Time `SwiftTD` beside its authors' C++ on one core, and print a Markdown table.

    python -m benchmarks.peers.swift_td

The peer is no dependency of tdl. Build it for this machine's CPU first:

    pip install "scikit-build-core>=0.9,<0.10" pybind11
    CXXFLAGS=-march=native pip install --no-build-isolation --no-binary swifttd swifttd==0.2.2

Both learn from the same steps, which are in memory beforehand, and give a prediction at each. The
peer is called from Python, so the time to pass it the features is measured apart and taken off.
"""

import os
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import tdl
from tdl.features import Active, Basis, Features

STEPS, REPEATS = 20_000, 7
GAMMA, LAM = 0.9, 0.95
SETTINGS = {"alpha": 1e-3, "eta": 0.1, "decay": 0.99, "meta_alpha": 1e-3, "eta_min": 1e-10}
CUTOFF = 1e-5
"""The share of its first size at which the peer drops a trace, as in its README."""


class Indices(Features):
    """An observation lists its active features, of `size` in all."""

    size: int = tdl.field(static=True)

    def build(self, key, spec):
        return IndexBasis(size=self.size)


class IndexBasis(Basis):
    def __call__(self, obs):
        return Active(obs.astype(jnp.int32))


def dense(rng, swifttd, size=256):
    x = rng.normal(size=(STEPS + 1, size)).astype(np.float32) / np.sqrt(size)
    return x, size, tdl.features.Identity(), swifttd.SwiftTDNonSparse


def sparse(rng, swifttd, size=100_000, active=16):
    x = np.array([rng.choice(size, active, replace=False) for _ in range(STEPS + 1)])
    return x, size, Indices(size=size), swifttd.SwiftTDBinaryFeatures


CASES = {"256 dense": dense, "16 active of 100,000": sparse}


def timed(work):
    """The least CPU time for each step in µs, and the result."""
    times = []
    for _ in range(REPEATS):
        began, result = time.process_time(), work()
        times.append(time.process_time() - began)
    return min(times) / STEPS * 1e6, np.asarray(result)


def by_tdl(x, rewards, features):
    agent = tdl.SwiftTD(lam=LAM, value=tdl.Linear(features), **SETTINGS)
    state = agent.init(jax.random.key(0), tdl.Spec(obs_shape=x.shape[1:]))
    steps = tdl.Transition(obs=x[:-1], reward=rewards, discount=GAMMA, next_obs=x[1:], last=False)
    steps, replay = jax.device_put(steps), jax.jit(tdl.replay)
    return timed(lambda: np.asarray(replay(agent, state, steps)[1].prediction))


def by_peer(x, rewards, size, kind):
    rows = list(zip(x[:-1].tolist(), [0.0, *rewards[:-1].tolist()], strict=True))
    alpha, *rest = SETTINGS.values()

    def make():
        return kind(size, LAM, alpha, GAMMA, CUTOFF, *rest)

    def learn():
        step = make().step
        return [step(features, reward) for features, reward in rows]

    def only_predict():
        predict = make().predict
        return [predict(features) for features, _ in rows]

    learner, predictions = make(), []
    for features, reward in rows:  # What `step` returns is from before its update.
        learner.step(features, reward)
        predictions.append(learner.predict(features))
    return timed(learn)[0] - timed(only_predict)[0], np.array(predictions)


def main():
    import swifttd

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(f"jax {jax.__version__}, swifttd {swifttd.__version__}, one core\n")
    print("| Features | tdl, µs a step | C++, µs a step | Ratio | Largest gap in predictions |")
    print("|---|--:|--:|--:|--:|")
    differ = False
    for name, case in CASES.items():
        rng = np.random.default_rng(0)
        x, size, features, kind = case(rng, swifttd)
        rewards = rng.normal(size=STEPS).astype(np.float32)
        (ours, v), (theirs, wanted) = by_tdl(x, rewards, features), by_peer(x, rewards, size, kind)
        gap = abs(v - wanted).max() / wanted.std()
        differ |= not gap < 0.01
        print(f"| {name} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.1f}× | {gap:.0e} σ |")
    return differ


if __name__ == "__main__":
    sys.exit(main())
