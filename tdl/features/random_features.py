"""Features that are drawn anew for each seed."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from tdl._jax.indexing import take
from tdl.core import Array, Scalar, Spec, checks, field, random
from tdl.features.base import Active, Basis, Features
from tdl.features.simple import Rows
from tdl.features.subsets import subsets


class Random(Features):
    """`size` random features. Without `active`, a feature vector's expected squared length is 1.

    - A discrete state's features are drawn from N(0, 1 / size), or are binary, given `active`.
    - An array s has random Fourier features, √(2 / size) cos(ωᵀs + b), so that x(s)ᵀx(s′) tends to
      the Gaussian kernel exp(−‖s − s′‖² / (2 · length_scale²)).

    Attributes:
        active: Each state has exactly this many ones. Two states may draw the same ones.
        length_scale: One number, or one for each input. It is a share of the input's range where
            the spec bounds that, and otherwise is in the input's own units.
    """

    size: int = field(static=True, kw_only=False, check=checks.count)
    active: int | None = field(default=None, static=True, check=checks.optional(checks.count))
    length_scale: Scalar = field(default=0.25, check=checks.positive)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.active or 0) > self.size:
            raise ValueError(f"active is {self.active}, but there are only {self.size} features")

    def build(self, key: Array, spec: Spec) -> Basis:
        if spec.states is None:
            return self._waves(key, spec)
        if self.active is not None:
            return Ones(size=self.size, places=subsets(key, (spec.states,), self.active, self.size))
        matrix = _normal(key, (spec.states, self.size)) / math.sqrt(self.size)
        return Rows(size=self.size, matrix=matrix)

    def _waves(self, key: Array, spec: Spec) -> Basis:
        inputs, scale = math.prod(spec.obs_shape), jnp.ravel(jnp.asarray(self.length_scale))
        if self.active is not None:
            raise ValueError("Random(active=) needs discrete observations: for arrays, use Tiles")
        if scale.size not in (1, inputs):
            raise ValueError(f"length_scale has {scale.size} numbers, for {inputs} inputs")
        width = np.subtract(spec.high or np.inf, spec.low or -np.inf)
        width = np.where((width > 0) & (width < 1e38), width, 1)
        keys = jax.random.split(key)
        return Waves(
            size=self.size,
            frequencies=_normal(keys[0], (self.size, inputs)) / (scale * width),
            phases=2 * np.pi * random.uniform(keys[1], (self.size,)).astype(float),
        )


def _normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Drawn in float32, so that a seed has the same features whether or not float64 is on."""
    return jax.random.normal(key, shape, jnp.float32).astype(float)


class Ones(Basis):
    places: Array  # [states, active]

    def __call__(self, obs: Array) -> Active:
        return Active(take(self.places, obs))


class Waves(Basis):
    frequencies: Array  # [size, inputs]
    phases: Array  # [size]

    def __call__(self, obs: Array) -> Array:
        angles = jnp.dot(self.frequencies, jnp.ravel(jnp.asarray(obs, float)), precision="highest")
        return math.sqrt(2 / self.size) * jnp.cos(angles + self.phases)
