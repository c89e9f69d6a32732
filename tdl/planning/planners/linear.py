"""Linear Dyna (Sutton, Szepesvári, Geramifard & Bowling, 2008)."""

from typing import Any

import jax
import jax.numpy as jnp

from tdl._jax.indexing import row, take
from tdl.agents.actors import td_error
from tdl.core import (
    Agent,
    Array,
    Info,
    Spec,
    Target,
    Transition,
    all_finite,
    checks,
    field,
)
from tdl.core.random import below
from tdl.core.sums import Residual
from tdl.features import Basis
from tdl.gradients import Sparse, add
from tdl.planning.models.base import ModelState
from tdl.planning.models.linear import LinearModel, dot
from tdl.planning.planners.base import Planner, model_field, plan_in_chunks
from tdl.policies import Fixed, Policy
from tdl.rules import (
    Point,
    RuleState,
    ScalarOrSchedule,
    Weights,
    alpha_field,
    evaluate,
    policy_field,
    td_info,
)
from tdl.rules.weights import DenseWeights
from tdl.values import Linear, LinearFunction, Tabular


class LinearDynaState(RuleState):
    basis: Basis
    w: Array  # [features]
    model: ModelState  # over the features
    steps: Array  # real ones
    planning_updates: Array
    residual: Residual | None = None  # of w

    @property
    def weights(self) -> Weights:
        function = LinearFunction(outputs=(), basis=self.basis)
        return DenseWeights(
            function=function, w=self.w, z=None, optimizer_state=(), residual=self.residual
        )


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

    alpha: ScalarOrSchedule = alpha_field()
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
        return state.weights.read(Point(obs))

    def act(self, state: LinearDynaState, obs: Array, key: Array) -> Array:
        return self.policy.sample(state.spec, obs, self._look_ahead(state, obs), state.steps, key)

    def action_probability(self, state: LinearDynaState, obs: Array, action: Array) -> Array:
        q = self._look_ahead(state, obs)
        return self.policy.probability(state.spec, obs, q, state.steps, action)

    def update(self, state: LinearDynaState, step: Transition, key: Array) -> tuple[Any, Info]:
        alpha = evaluate(self.alpha, state.steps)
        delta, v = td_error(state.weights, step)
        x = state.weights.gradient(Point(step.obs))
        w, residual = add(state.w, state.residual, alpha * delta, x)
        state = state.replace(w=w, residual=residual)
        features = step.replace(
            obs=state.basis.dense(step.obs), next_obs=state.basis.dense(step.next_obs)
        )
        state, info = self._learn_and_plan(state, features, key, td_info(delta, v, alpha))
        return state.advance(), info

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
            target = jax.vmap(lambda f, b: take(b, j) + dot(row(f, j), w))(f, b).max()
            return add(w, residual, alpha, Sparse(index=(j,), values=target - take(w, j)))

        w, residual = plan_in_chunks(
            stream, steps, lambda u, _: below(u[0], len(state.w)), learn, (state.w, state.residual)
        )
        return state.replace(w=w, residual=residual), steps

    def _start_over(self, state: LinearDynaState, key: Array) -> LinearDynaState:
        fresh = self.init(key, state.spec)
        # The model needs the old features.
        return state.replace(w=fresh.w, residual=fresh.residual)

    def _look_ahead(self, state: LinearDynaState, obs: Array) -> Array:
        """q(obs, ·), by one step of the model."""
        f, b = state.model.dynamics.matrix, state.model.reward.matrix[..., 0]
        return dot(b + dot(f, state.w), state.basis.dense(obs))
