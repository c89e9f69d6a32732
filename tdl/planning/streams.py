"""Random numbers for planning, which needs many for each real step."""

from typing import Any

import jax
import jax.numpy as jnp

from tdl.core import Array

PLANNING = 0x706C616E
"""Folded into an update's key. A wrapped agent that splits that key gets only small numbers."""
LEARN, RECALL, ACT, SAMPLE, UPDATE = range(5)
"""What a key is for: the first counter of `key_at`."""


def stream_of(key: Array | None, who: object) -> Array:
    """A stream for `key_at`, unrelated to anything else that is drawn from `key`."""
    if key is None:
        raise ValueError(f"{type(who).__name__} draws random numbers, so it needs a key")
    return jax.random.key_data(jax.random.fold_in(key, PLANNING))[-2:]


def uniform_pairs(key: Array, count: int) -> Array:
    """[count, 2] numbers in [0, 1), from both words of `count` hashes where `uniform` uses one."""
    words = jax.random.key_data(jax.random.split(key, count))[:, -2:]
    return (words >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def substream(stream: Array, index: Any) -> Array:
    """A stream of its own for one rollout."""
    return stream + jnp.stack([jnp.uint32(index) << 3, jnp.uint32(0)])
