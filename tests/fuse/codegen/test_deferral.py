"""Loops that touch a few elements and then recompute them all, so that their passes can wait."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tdl
from tdl import fuse
from tdl.fuse.codegen import arrays
from tdl.fuse.ir import deferral
from tdl.testing.parity.grids import data, steering
from tests.fuse.harness import CPU_LAYOUTS, check, slow

pytestmark = [
    pytest.mark.usefixtures("poisoned_scratch"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU's passes never wait"),
]

ROWS, COLUMNS = 23, 3


@pytest.fixture
def patches(monkeypatch):
    """A list that gains an item for each scatter that is left for a later pass to mend."""
    made, patched = [], arrays.patched
    monkeypatch.setattr(arrays, "patched", lambda *args: made.append(args) or patched(*args))
    return made


def random_step(seed, w, z, small, i):
    """Indices repeat, and leave the table at both ends."""
    rng, tables = np.random.default_rng(seed), [w, z]
    steers = seed % 2  # Whether the data choose the path, so that lanes part ways.
    rows = (jnp.array([1, 2, 1]) * i + (small[:3] % 2 if steers else 0)) % 31 - 4
    x = small[0] % 5
    for kind in [*rng.integers(10, size=4), 0, 4, 1]:
        k = rng.integers(2)
        this, other = tables[k], tables[1 - k]
        match kind:
            case 0:
                this = this + x * other
            case 1:
                this = this * (x + 2)
            case 2:
                this = jnp.where(jnp.arange(ROWS)[:, None] == i, other, this)
            case 3:
                this = (this.ravel() - x).reshape(this.shape)
            case 4:
                this = this.at[rows, i % COLUMNS].add(small[:3], wrap_negative_indices=False)
            case 5:
                this = this.at[rows[0]].set(small[2:])
            case 6:
                this = this.at[rows[:2], 1].max(x)
            case 7:
                x += this[rows % ROWS].sum() % 7
            case 8:
                x = lax.cond(
                    (x if steers else i) % 2, lambda t=this: t[i % ROWS, 0] % 3, lambda x=x: x
                )
            case 9:
                this = this + small[2:]
        tables[k] = this
    w, z = tables
    return w + z, 3 * z, jnp.roll(small, 1) + x + w[(5 * i) % ROWS, 2]


@pytest.mark.parametrize("seed", [*range(2), *map(slow, range(2, 100))])
def test_random_loops_agree_with_xla(seed, patches, monkeypatch):
    monkeypatch.setattr(deferral.Deferral, "pays", lambda self, in_step: True)
    monkeypatch.setattr(deferral, "MOST_COST", 100)

    def function(w, z, small, first, count):
        def more(carry):
            return (carry[0] < first + count) & (seed % 4 < 3 or carry[2][0, 0] % 5 > 0)

        def step(carry):
            return carry[0] + 1, *random_step(seed, *carry[1:], carry[0])

        return lax.while_loop(more, step, (first, w, z, small))

    rng = np.random.default_rng(seed)
    tables = [data(rng, ROWS, COLUMNS, dtype=np.int32) for _ in range(2)]
    small = data(rng, 5, dtype=np.int32)
    counts = steering(2 + rng.permutation(8)[:2].astype(np.int32))
    layouts = [x for x in CPU_LAYOUTS if seed % 2 == 0 or x.lanes == 1 or x.divergent]
    check(function, *tables, small, steering([0, 11]), counts, layouts=layouts)
    assert patches


def sparse_td(w, z, steps, count):
    def step(i, carry):
        w, z = carry
        here = steps[i]
        z = (z * 3).at[here].add(1)
        return w + (w[(here + 1) % len(w)] - w[here]) % 4 * z, z

    return lax.fori_loop(0, count, step, (w, z))


@pytest.mark.parametrize("counts", [(0, 1), (6, 9)])
def test_a_loop_may_end_after_either_iteration(counts, patches):
    rng = np.random.default_rng(0)
    w, z = (data(rng, 200, dtype=np.int32) for _ in range(2))
    steps = steering(rng.integers(3, size=(2, 9), dtype=np.int32))
    check(lambda *xs: sparse_td(*xs), w, z, steps, steering(counts))
    assert len(patches) == 2 * len(CPU_LAYOUTS)


def test_a_loop_that_reads_an_array_whole_does_not_wait():
    def step(i, w):
        w = (w * 2).at[i].add(1)
        return w + w.sum()

    program = fuse.trace(lambda w: lax.fori_loop(0, 99, step, w), [np.zeros(200, np.int32)])
    assert not program.defers_passes


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (tdl.TDLambda(), tdl.envs.RandomWalk()),
        (
            tdl.SarsaLambda(trace="replacing", value=tdl.Linear(tdl.features.Tiles(tilings=8))),
            tdl.envs.MountainCar(),
        ),
    ],
)
def test_waiting_changes_no_bit_of_a_sweep(agent, env, patches, monkeypatch):
    def sweep():
        jax.clear_caches()
        axes = {"lam": [0, 0.5, 0.9, 1], "alpha": [0.01, 0.02, 0.04, 0.08]}
        options = {"steps": 999, "every": 333, "keep_state": True, "engine": "fused"}
        return tdl.sweep(agent, env, axes, seeds=2, **options)

    waiting = sweep()
    assert patches
    patches.clear()
    monkeypatch.setattr(deferral, "of", lambda loop: None)
    assert sweep().equals(waiting)
    assert not patches
