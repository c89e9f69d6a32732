"""A maximum keeps NaN on XLA, however many runs share it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tdl import fuse
from tdl._jax.extremes import keeping_nan


def extremes(x, np=jnp):
    short = x.reshape(-1, 4)
    return x.max(), x.min(), short.max(1), short.min(1), np.maximum(x, 0).sum(), np.minimum(x, x[0])


def nested(x):
    def step(carry, row):
        return carry, lax.cond(
            row[0] > 99, lambda: extremes(0 * row), lambda: jax.jit(extremes)(row)
        )

    return lax.scan(step, 0, x[None])[1]


def rows(runs):
    x = np.random.default_rng(0).integers(-9, 9, (runs, 32)).astype(np.float32)
    x[::3, 5], x[1::4, 2], x[::5, 8] = np.nan, np.inf, -np.inf
    return x


@pytest.mark.parametrize("runs", [4, 512])
@pytest.mark.parametrize("function", [extremes, nested])
@pytest.mark.parametrize("inside", [False, True])
def test_each_run_gets_what_numpy_gives(runs, function, inside):
    mapped = jax.vmap(keeping_nan(function)) if inside else keeping_nan(jax.vmap(function))
    x = rows(runs)
    wanted = zip(*(extremes(row, np) for row in x), strict=True)
    for got, want in zip(jax.jit(mapped)(x), wanted, strict=True):
        np.testing.assert_array_equal(got.ravel(), np.ravel(want))


def test_derivatives_are_unchanged():
    def loss(x):
        return sum(y.sum() for y in nested(x)) + jax.nn.relu(x).sum()

    x = np.nan_to_num(rows(512), posinf=1, neginf=1)
    got, want = (jax.jit(jax.vmap(jax.grad(f)))(x) for f in (keeping_nan(loss), loss))
    np.testing.assert_allclose(got, want, rtol=1e-6)


def test_small_programs_and_kernels_are_unchanged():
    def operations(function, x):
        return [op.name for op in fuse.trace(function, [x]).main.walk()]

    def code(function, x):
        return jax.jit(function).lower(x).as_text().partition("{")[2]

    small, large = rows(1).ravel(), rows(512).ravel()
    assert code(keeping_nan(extremes), small) == code(extremes, small)
    assert operations(keeping_nan(extremes), large) == operations(extremes, large)
