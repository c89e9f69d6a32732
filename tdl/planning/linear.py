"""A linear expectation model, and linear Dyna (Sutton, Szepesvári, Geramifard & Bowling, 2008)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tdl._jax.buffers import row, with_row
from tdl.agents.base import alpha_field, policy_field, report, tick
from tdl.core import (
    Agent,
    Array,
    Info,
    Outcome,
    Scalar,
    Spec,
    Struct,
    Target,
    Transition,
    Tree,
    all_finite,
    checks,
    field,
)
from tdl.core.random import below
from tdl.core.sums import Residual
from tdl.features import Basis
from tdl.gradients import Dense, Sparse, add, take
from tdl.planning.base import Planner, model_field, plan_in_chunks
from tdl.planning.models import Model, ModelState, distance, errors
from tdl.policies import Fixed, Policy
from tdl.schedules import evaluate
from tdl.values import Linear, LinearFunction, Tabular


def _dot(x: Array, y: Array) -> Array:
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
        y, (reward,) = (_dot(x, row(fit.matrix, a)) for fit in (state.dynamics, state.reward))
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
        guess = _dot(x, matrix)
        if self.alpha is None:
            px = _dot(inverse, x)
            scale = 1 + _dot(x, px)
            gain, inverse = px / scale, inverse - jnp.outer(px, px) / scale
        else:
            gain = self.alpha * x
        return with_row(fits, action, Fit(matrix + jnp.outer(gain, y - guess), inverse)), guess


class LinearDynaState(Struct):
    spec: Spec = field(static=True)
    basis: Basis
    w: Array  # [features]
    model: ModelState  # over the features
    steps: Array  # real ones
    planning_updates: Array
    residual: Residual | None = None  # of w


class LinearDyna(Planner, Agent[LinearDynaState]):
    """Linear Dyna: v(s) = wᵀx(s), by TD(0) on real steps and by planning on single features.

        real:      w ← w + α (R + γ wᵀx′ − wᵀx) x
        planning:  w_j ← w_j + α (max_a (b_a + F_aᵀw)_j − w_j), for a random feature j

    With a `Fixed` policy there is one model, of that policy, and planning leads to
    w = (I − Fᵀ)⁻¹b. If the model is least squares, that is the LSTD solution. With any other
    policy there is a model for each action, and the agent acts on q(s, a) = (b_a + F_aᵀw)ᵀx(s).

    Attributes:
        alpha: The step size α, or a schedule.
        value: The features, and the first weights.
    """

    alpha: Scalar | Any = alpha_field()
    value: Linear = field(default=Tabular(), check=checks.instance(Linear, "tdl.Linear(features)"))
    policy: Policy = policy_field(Fixed())
    model: LinearModel = model_field(LinearModel(), LinearModel)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model.reward is not None or self.model.terminal is not None:
            raise ValueError(
                "LinearDyna plans on single features, which no reward= or terminal= can judge: "
                "replace b in state.model.reward instead"
            )

    def init(self, key: Array, spec: Spec) -> LinearDynaState:
        self.policy.check(spec)
        function, w = self.value.build(key, spec, ())
        assert isinstance(function, LinearFunction)
        actions, zero = spec.actions if self.policy.uses_values else 1, jnp.int32(0)
        model = self._init_model(key, Spec(obs_shape=w.shape, actions=actions))
        return LinearDynaState(
            spec=spec,
            basis=function.basis,
            w=w,
            model=model.replace(memory=None),  # Planning recalls nothing.
            steps=zero,
            planning_updates=zero,
            residual=Residual.of(w, self.alpha),
        )

    def predict(self, state: LinearDynaState, obs: Array) -> Array:
        return _dot(state.basis.dense(obs), state.w)

    def act(self, state: LinearDynaState, obs: Array, key: Array) -> Array:
        return self.policy.sample(state.spec, obs, self._look_ahead(state, obs), state.steps, key)

    def action_probability(self, state: LinearDynaState, obs: Array, action: Array) -> Array:
        q = self._look_ahead(state, obs)
        return self.policy.probability(state.spec, obs, q, state.steps, action)

    def update(self, state: LinearDynaState, step: Transition, key: Array) -> tuple[Any, Info]:
        alpha = evaluate(self.alpha, state.steps)
        x, x_next = state.basis.dense(step.obs), state.basis.dense(step.next_obs)
        v = _dot(x, state.w)
        delta = step.reward + step.discount * _dot(x_next, state.w) - v
        w, residual = add(state.w, state.residual, alpha * delta, Dense(tree=x))
        state = state.replace(w=w, residual=residual)
        features = step.replace(obs=x, next_obs=x_next)
        state, info = self._learn_and_plan(state, features, key, report(delta, v, alpha))
        return state.replace(steps=tick(state.steps)), info

    @property
    def target(self) -> Target | None:
        return self.policy.target

    def is_finite(self, state: LinearDynaState, obs: Array) -> Array:
        return all_finite(state.w)

    def _plan(self, state: LinearDynaState, stream: Array, steps: Array) -> tuple[Any, Array]:
        alpha = evaluate(self.alpha, state.steps)
        f, b = state.model.dynamics.matrix, state.model.reward.matrix[..., 0]

        def learn(j: Array, learned: tuple[Array, Any]) -> tuple[Array, Any]:
            w, residual = learned
            target = jax.vmap(lambda f, b: take(b, j) + _dot(row(f, j), w))(f, b).max()
            return add(w, residual, alpha, Sparse(index=(j,), values=target - take(w, j)))

        w, residual = plan_in_chunks(
            stream, steps, lambda u, _: below(u[0], len(state.w)), learn, (state.w, state.residual)
        )
        return state.replace(w=w, residual=residual), steps

    def _start_over(self, state: LinearDynaState, key: Array) -> LinearDynaState:
        fresh = self.init(key, state.spec)
        return state.replace(
            w=fresh.w, residual=fresh.residual
        )  # The model needs the old features.

    def _look_ahead(self, state: LinearDynaState, obs: Array) -> Array:
        """q(obs, ·), by one step of the model."""
        f, b = state.model.dynamics.matrix, state.model.reward.matrix[..., 0]
        return _dot(b + _dot(f, state.w), state.basis.dense(obs))
