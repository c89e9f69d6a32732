"""Grid trees.

A *grid tree* is a pytree whose leaves have one leading axis for each dimension of a sweep, with
the seeds last. As in NumPy's broadcasting, that axis has size 1 where the leaf does not vary.
This is how the engines learn what runs have in common.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tdl.core import Tree


def lift(tree: Tree, rank: int) -> Tree:
    """The grid tree that is `tree` everywhere."""
    return jax.tree.map(lambda x: np.asarray(x)[(None,) * rank], tree)


def extent(tree: Tree, rank: int) -> tuple[int, ...]:
    """The shape of the grid that a grid tree varies over."""
    return np.broadcast_shapes((1,) * rank, *(x.shape[:rank] for x in jax.tree.leaves(tree)))


def cell(tree: Tree, index: Sequence[int]) -> Tree:
    """One cell of a grid tree."""
    return jax.tree.map(
        lambda x: x[tuple(i if n > 1 else 0 for i, n in zip(index, x.shape, strict=False))], tree
    )


def section(tree: Tree, rows: Sequence[np.ndarray]) -> Tree:
    """The grid tree of the given rows of each dimension."""

    def cut(x: np.ndarray) -> np.ndarray:
        for axis, chosen in enumerate(rows):
            x = x.take(chosen, axis) if x.shape[axis] > 1 else x
        return x

    return jax.tree.map(cut, tree)


def canonical(x: Any) -> Any:
    """A leaf in the type that JAX would give it."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    x = np.asarray(x)
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)


def aligned(x: np.ndarray, other: np.ndarray) -> np.ndarray:
    """`x`, with the last axes that it lacks to broadcast against `other`."""
    return x.reshape(x.shape + (1,) * (other.ndim - x.ndim))
