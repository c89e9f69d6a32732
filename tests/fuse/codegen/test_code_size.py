"""A kernel's code, and so its compile time, grows in proportion to its program."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tdl import fuse
from tdl.fuse.codegen.kernel import Signature
from tdl.fuse.targets import cpu

LINKS = {
    "roll": lambda x, i: 0.9 * jnp.roll(x, i, 0) + 1,
    "bare roll": lambda x, i: jnp.roll(x, i, 0),
    "tile": lambda x, i: jnp.concatenate([x, x, x])[3:9],
    "stencil": lambda x, i: x + x[::-1],
    "wrap": lambda x, i: jnp.pad(x, 1, "wrap")[2:, 2:],
    "own transpose": lambda x, i: jnp.einsum("ab,ba->ab", x, x),
    "own indices": lambda x, i: jnp.take_along_axis(x, x.astype(int), 0),
    "branch": lambda x, i: lax.cond(i > 0, lambda: x.T + x, lambda: x) * x,
}


def lines(function, *args):
    signature = Signature(fuse.Layout(), 0, (False,) * len(args))
    return cpu.source(fuse.trace(function, args), signature, "x86_64")[0].count("\n")


def chain(link, length, *, keep_all=False):
    def function(x, shifts):
        xs = [x]
        for k in range(length):
            xs.append(link(xs[-1], shifts[k]))
        return xs if keep_all else xs[-1]

    return lines(function, np.zeros((6, 6), np.float32), np.zeros(length, np.int32))


@pytest.mark.parametrize("name", LINKS)
def test_a_chain_whose_links_read_their_input_twice(name):
    assert chain(LINKS[name], 12) < 4 * chain(LINKS[name], 4)


def test_a_chain_whose_every_link_is_a_result():
    short, long = (chain(lambda x, i: x * x - i, n, keep_all=True) for n in (20, 80))
    assert long < 5 * short


def test_many_short_axes():
    def function(x):
        return x.T + x, (x.T * x).max()

    assert lines(function, np.zeros((4,) * 7)) < 4 * lines(function, np.zeros((4,) * 5))
