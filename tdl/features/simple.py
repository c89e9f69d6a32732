"""Features that read the observation directly, or look it up."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from tdl._jax.indexing import take
from tdl.core import Array, Spec, checks, field
from tdl.features.base import Active, Basis, Features, need_states


class Identity(Features):
    """An array observation itself, flattened. A discrete observation is one-hot."""

    def build(self, key: Array, spec: Spec) -> Basis:
        if spec.states is None:
            return Flat(size=math.prod(spec.obs_shape))
        return OneHot(size=spec.states)


class Aggregate(Features):
    """State aggregation (Sutton & Barto, 2018, section 9.3).

    State s of S belongs to group ⌊s · groups / S⌋, so the groups' sizes differ by at most 1.
    """

    groups: int = field(static=True, check=checks.count)

    def build(self, key: Array, spec: Spec) -> Basis:
        states = need_states(self, spec)
        if self.groups > states:
            raise ValueError(f"Aggregate has {self.groups} groups for only {states} states")
        return Groups(size=self.groups, states=states)


class Table(Features):
    """Given features: x(s) is row s of `matrix`, which has shape [states, features]."""

    matrix: Any = field(kw_only=False, check=checks.finite)

    def build(self, key: Array, spec: Spec) -> Basis:
        states, shape = need_states(self, spec), np.shape(self.matrix)
        if len(shape) != 2 or shape[0] != states:
            raise ValueError(f"Table needs a row for each of {states} states, not shape {shape}")
        return Rows(size=shape[1], matrix=jnp.asarray(self.matrix, float))


class Flat(Basis):
    def __call__(self, obs: Array) -> Array:
        return jnp.ravel(jnp.asarray(obs, float))


class OneHot(Basis):
    def __call__(self, obs: Array) -> Active:
        return Active(jnp.asarray(obs))


class Groups(Basis):
    states: int = field(static=True)

    def __call__(self, obs: Array) -> Active:
        # A table, because s · groups can overflow 32 bits.
        groups = np.arange(self.states, dtype=np.int64) * self.size // self.states
        return Active(take(jnp.asarray(groups, jnp.int32), obs))


class Rows(Basis):
    matrix: Array  # [states, size]

    def __call__(self, obs: Array) -> Array:
        return take(self.matrix, obs)
