"""A linear expectation model."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from tdl._jax.indexing import row, with_row
from tdl.core import (
    Array,
    Info,
    Outcome,
    Scalar,
    Spec,
    Transition,
    Tree,
    all_finite,
    checks,
    field,
)
from tdl.planning.models.base import Model, ModelState, distance, errors


def dot(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision="highest")


class Fit(NamedTuple):
    """A linear regression y ≈ xᵀ·matrix for each action."""

    matrix: Array  # [actions, inputs, outputs]
    inverse: Array | None  # [actions, inputs, inputs]: (ridge·I + Σ x xᵀ)⁻¹, for least squares


class LinearModel(Model):
    """F_a x ≈ E[γ x′ | x, a] and b_aᵀx ≈ E[R | x, a], where x is an array observation.

    `LinearDyna` shows it features in place of observations. A continuous action is appended to x.
    It predicts no ends: the chance of one shrinks the expected x′ towards 0. `model_error` is the
    RMS error of γ x′.

    Attributes:
        alpha: The step size in F ← F + α (γ x′ − F x) xᵀ. None is exact least squares, updated in
            O(d²) a step by the Sherman–Morrison formula.
        ridge: The weight of the penalty on ‖F‖² and ‖b‖² in least squares.
    """

    alpha: Scalar | None = field(default=None, check=checks.optional(checks.non_negative))
    ridge: Scalar = field(default=1e-3, check=checks.positive)

    def is_deterministic(self, spec: Spec) -> bool:
        return True

    def blank(self, key: Array, spec: Spec) -> tuple[Fit, Fit]:
        if spec.states is not None:
            raise ValueError(
                "LinearModel predicts vectors, not states: use it in tdl.planning.LinearDyna, "
                "which gives it features, or use a table model such as Counts()"
            )
        size = math.prod(spec.obs_shape)
        inputs = size + (math.prod(spec.action_shape or ()) if spec.continuous else 0)
        inverse = jnp.broadcast_to(jnp.eye(inputs) / self.ridge, (spec.actions, inputs, inputs))

        def fit(outputs: int) -> Fit:
            matrix = jnp.zeros((spec.actions, inputs, outputs))
            return Fit(matrix, inverse if self.alpha is None else None)

        return fit(size), fit(1)

    def learn(self, state: ModelState, step: Transition, key: Array) -> tuple[Tree, Tree, Info]:
        a, x = self._inputs(state.spec, step.obs, step.action)
        y = jnp.where(step.discount == 0, 0, step.discount * step.next_obs.ravel())
        dynamics, guess = self._regress(state.dynamics, a, x, y)
        reward, (r,) = self._regress(state.reward, a, x, step.reward)
        return dynamics, reward, errors(distance(state.spec, guess, y), r, step)

    def draw(self, state: ModelState, obs: Array, action: Array, key: Array) -> Outcome:
        a, x = self._inputs(state.spec, obs, action)
        y, (reward,) = (dot(x, row(fit.matrix, a)) for fit in (state.dynamics, state.reward))
        next_obs = y / jnp.where(state.gamma > 0, state.gamma, 1)
        return Outcome(next_obs.reshape(state.spec.obs_shape), reward)

    def is_finite(self, state: ModelState) -> Array:
        return all_finite((state.dynamics.matrix, state.reward.matrix))

    def _inputs(self, spec: Spec, obs: Array, action: Array) -> tuple[Any, Array]:
        if spec.continuous:
            return 0, jnp.concatenate([jnp.ravel(obs), jnp.ravel(action)])
        return action, jnp.ravel(obs)

    def _regress(self, fits: Fit, action: Any, x: Array, y: Array) -> tuple[Fit, Array]:
        """The regressions after one example, and what was predicted for it."""
        matrix, inverse = row(fits, action)
        guess = dot(x, matrix)
        if self.alpha is None:
            px = dot(inverse, x)
            scale = 1 + dot(x, px)
            gain, inverse = px / scale, inverse - jnp.outer(px, px) / scale
        else:
            gain = self.alpha * x
        return with_row(fits, action, Fit(matrix + jnp.outer(gain, y - guess), inverse)), guess
