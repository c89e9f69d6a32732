"""Random subsets."""

import jax.numpy as jnp
from jax import lax

from tdl.core import Array, random


def subsets(key: Array, shape: tuple[int, ...], k: int, n: int) -> Array:
    """Sets of k distinct integers below n, each set equally likely, as an array [*shape, k].

    This is Floyd's algorithm, whose cost does not grow with n. The order in a set is not random.
    """
    u = random.uniform(key, (k, *shape))

    def add(i: Array, chosen: Array) -> Array:
        top = jnp.int32(n - k + i)
        candidate = random.below(u[i], top + 1)
        return chosen.at[i].set(jnp.where((chosen == candidate).any(0), top, candidate))

    return jnp.moveaxis(lax.fori_loop(0, k, add, jnp.full(u.shape, -1, jnp.int32)), 0, -1)
