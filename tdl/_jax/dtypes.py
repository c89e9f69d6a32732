"""Types that stay the same from step to step, as a compiled loop needs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tdl.core import Array, Tree


def strongly_typed(tree: Tree) -> Tree:
    """`tree` as arrays with no weak types, such as those of Python's numbers."""
    return cast_like(tree, tree)


def cast_like(old: Tree, new: Tree, *, only_weak: bool = False) -> Tree:
    """`new`, as arrays of the types in `old`. With `only_weak`, no value can lose by the cast."""

    def cast(old: Any, new: Any) -> Array:
        old, new = jnp.asarray(old), jnp.asarray(new)
        if is_key(old) or (only_weak and not _adapts(new, old)):
            return new
        return lax.convert_element_type(new, old.dtype)

    return jax.tree.map(cast, old, new)


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _adapts(new: Array, old: Array) -> bool:
    return new.weak_type and jnp.result_type(old, new) == old.dtype
