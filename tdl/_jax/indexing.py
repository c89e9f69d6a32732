"""Reading and writing at indices from 0, without the arithmetic that wraps negative ones."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tdl.core import Array, Tree


def take(array: Array, index: Any) -> Array:
    """`array[index]`, for indices that are in range."""
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: Array, index: Any, values: Any) -> Array:
    """`array` with `values` at some indices. Those past the end are skipped."""
    values = jnp.asarray(values, array.dtype)
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def row(tree: Tree, index: Any) -> Tree:
    """Element `index` of every leaf. An index out of range is clamped, never wrapped."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False),
        tree,
    )


def with_row(tree: Tree, index: Any, item: Tree) -> Tree:
    """`tree` with element `index` of every leaf taken from `item`."""

    def write(x: Array, new: Any) -> Array:
        new = jnp.asarray(new, x.dtype)
        return lax.dynamic_update_index_in_dim(x, new, index, 0, allow_negative_indices=False)

    return jax.tree.map(write, tree, item)


def append(array: Array, length: Array, items: Array, chosen: Array) -> tuple[Array, Array]:
    """`array` with the chosen items after its first `length`, and the new length."""
    counts = jnp.cumsum(chosen, dtype=jnp.int32)
    places = jnp.where(chosen, length + counts - 1, len(array))
    return put(array, places, items), length + counts[-1]
