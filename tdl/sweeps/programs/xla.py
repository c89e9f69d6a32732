"""`jit(vmap(...))` over grid trees."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tdl._jax.extremes import keeping_nan
from tdl.core import Tree


def grid_map(function: Callable[..., Tree], rank: int, like: Tree, *args: Tree) -> Tree:
    """Map over grid trees. The result's leaves take the shapes of `like`'s.

    Each input is batched only along the dimensions that it varies over, so that `vmap` computes
    once whatever runs share.
    """
    leaves, structure = jax.tree.flatten(args)
    shapes = [x.shape[:rank] for x in jax.tree.leaves(like)]

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*jax.tree.unflatten(structure, leaves)))

    mapped: Any = flat
    for axis in reversed(range(rank)):
        in_axes = tuple(0 if x.shape[axis] > 1 else None for x in leaves)
        if 0 in in_axes:
            mapped = jax.vmap(mapped, in_axes, [0 if shape[axis] > 1 else None for shape in shapes])

    squeezed = [jnp.squeeze(x, [a for a in range(rank) if x.shape[a] == 1]) for x in leaves]
    results = keeping_nan(mapped)(*squeezed)
    wanted, result_structure = jax.tree.flatten(like)
    return jax.tree.unflatten(
        result_structure, [x.reshape(y.shape) for x, y in zip(results, wanted, strict=True)]
    )


def grid_shapes(function: Callable[..., Tree], rank: int, *args: Tree) -> Tree:
    """The shapes of `function`'s results as a grid tree: size 1 wherever `vmap` shares a result."""
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: function(*jax.tree.unflatten(structure, leaves)))
    cells = [jax.ShapeDtypeStruct(x.shape[rank:], x.dtype) for x in leaves]
    results = flat.eval_shape(*cells)
    sizes = []
    for axis in range(rank):
        size = max(x.shape[axis] for x in leaves)
        batched = (
            _batched(flat, cells, [x.shape[axis] > 1 for x in leaves]) if size > 1 else results
        )
        sizes.append(
            jax.tree.map(functools.partial(lambda n, x: n if x is True else 1, size), batched)
        )
    return jax.tree.map(lambda x, *ns: jax.ShapeDtypeStruct(ns + x.shape, x.dtype), results, *sizes)


def _batched(function: Callable[..., Tree], cells: list[Any], varying: list[bool]) -> Tree:
    """For each result, whether `vmap` batches it when it batches the `varying` arguments."""
    seen = []

    @jax.custom_batching.custom_vmap
    def spy(results: Tree, marker: jax.Array) -> Tree:
        return results

    @spy.def_vmap
    def _(size: int, batched: Any, results: Tree, marker: jax.Array) -> Tree:
        seen.append(batched[0])
        return results, batched[0]

    def call(*args: jax.Array) -> Tree:
        return spy(function(*args), args[varying.index(True)])

    pairs = [
        jax.ShapeDtypeStruct((2,) * flag + x.shape, x.dtype)
        for x, flag in zip(cells, varying, strict=True)
    ]
    jax.eval_shape(jax.vmap(call, tuple(0 if flag else None for flag in varying)), *pairs)
    return seen[0]
