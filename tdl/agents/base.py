"""What the agents that learn values share.

Each rule is written over "the estimate at a point". Here a point is a state; for an agent with
`action_values` set it is a state and an action, which turns TD(λ) into Sarsa(λ).
"""

from typing import Any, ClassVar, Generic, TypeVar

import jax.numpy as jnp

from tdl.core import (
    Agent,
    Array,
    Record,
    Scalar,
    Spec,
    Struct,
    Target,
    Transition,
    all_finite,
    checks,
    field,
)
from tdl.optimizers import SGD, Optimizer
from tdl.policies import Fixed, Policy
from tdl.rules.weights import Point, Weights
from tdl.schedules import Schedule, evaluate, or_schedule
from tdl.values import Tabular, Value

VALUES = "tdl.Linear(features) or tdl.Network(module)"
OPTIMIZERS = "tdl.optimizers.Optax(optax.adam)"


def alpha_field(default: float = 0.1) -> Any:
    """The field for a step size: a number, or a function of the number of steps taken."""
    return field(default=default, check=or_schedule(checks.non_negative))


def lam_field(default: float = 0.9) -> Any:
    """The field for λ: a number, or a function of the observation."""
    return field(default=default, check=check_lam)


def check_lam(name: str, value: Any) -> Any:
    if isinstance(value, Schedule):
        raise TypeError(f"{name} is a number or a function of the observation, and not a schedule")
    return checks.or_function(checks.fraction)(name, value)


def flag_field(default: bool) -> Any:
    return field(default=default, static=True, check=checks.flag)


def value_field() -> Any:
    return field(default=Tabular(), check=checks.instance(Value, VALUES))


def policy_field(default: Policy) -> Any:
    return field(default=default, check=checks.instance(Policy, f"tdl.{type(default).__name__}()"))


def optimizer_field() -> Any:
    return field(default=SGD(), check=checks.instance(Optimizer, OPTIMIZERS))


class ValueState(Struct):
    """The state of an agent that learns values."""

    real: ClassVar[tuple[str, ...]] = ("steps",)

    spec: Spec = field(static=True)
    weights: Weights
    steps: Array  # real steps so far, for schedules


State = TypeVar("State", bound=ValueState)


class ValueAgent(Agent[State], Generic[State]):
    """An agent that learns v or q with one function approximator.

    Attributes:
        alpha: The step size α, or a schedule.
        value: The function approximator.
        policy: How the agent acts. State values are those of this policy.
        optimizer: How an error and a direction change the weights.
    """

    action_values: ClassVar[bool] = False

    alpha: Scalar | Any = alpha_field()
    value: Value = value_field()
    policy: Policy = policy_field(Fixed())
    optimizer: Optimizer = optimizer_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy.uses_values and not self.action_values:
            raise ValueError(
                f"{type(self).__name__} learns state values, so it cannot act by "
                f"{type(self.policy).__name__}: give it a Fixed policy, or learn action values"
            )

    def predict(self, state: State, obs: Array) -> Array:
        return state.weights.read(Point(obs))

    def act(self, state: State, obs: Array, key: Array) -> Array:
        return self.policy.sample(state.spec, obs, self.predict(state, obs), state.steps, key)

    def action_probability(self, state: State, obs: Array, action: Array) -> Array:
        q = self.predict(state, obs)
        return self.policy.probability(state.spec, obs, q, state.steps, action)

    def probabilities(self, state: State, obs: Array) -> Array:
        """π(· | obs), of shape [actions]."""
        return self.policy.probabilities(state.spec, obs, self.predict(state, obs), state.steps)

    @property
    def target(self) -> Target | None:
        return self.policy.target

    def is_finite(self, state: State, obs: Array) -> Array:
        return all_finite(state.weights.w)

    def _init(self, key: Array, spec: Spec, *, trace: bool) -> dict[str, Any]:
        """The fields of a `ValueState` before any learning."""
        if self.action_values and spec.continuous:
            raise ValueError(
                f"{type(self).__name__} needs discrete actions: for continuous ones, use an actor"
            )
        self.policy.check(spec)
        outputs = (spec.actions,) if self.action_values else ()
        weights = Weights.init(
            key, spec, self.value, self.optimizer, outputs, trace=trace, alpha=self.alpha
        )
        return {"spec": spec, "weights": weights, "steps": jnp.int32(0)}

    def _need_linear(self, reason: str) -> None:
        if not self.value.linear:
            raise ValueError(
                f"{type(self).__name__} needs a table or a linear function, not "
                f"{type(self.value).__name__}: {reason}"
            )

    def _need_sgd(self) -> None:
        if not isinstance(self.optimizer, SGD):
            raise ValueError(f"{type(self).__name__} is derived for plain SGD, and takes no other")

    def _alpha(self, state: State) -> Array:
        return evaluate(self.alpha, state.steps)

    def _blank_point(self, spec: Spec) -> Point:
        return Point(spec.blank_obs(), spec.blank_action() if self.action_values else None)

    def _here(self, step: Transition) -> Point:
        """S_t, or (S_t, A_t)."""
        return Point(step.obs, step.need("action", self) if self.action_values else None)

    def _there(self, step: Transition) -> Point:
        """S_{t+1}, or (S_{t+1}, A_{t+1})."""
        return Point(step.next_obs, step.need("next_action", self) if self.action_values else None)

    def _bootstrap(self, state: State, step: Transition) -> Array:
        """The value that stands in for the rest of the return."""
        return state.weights.read(self._there(step))

    def _td_error(self, state: State, step: Transition) -> tuple[Array, Array]:
        """δ_t = R_{t+1} + γ_{t+1} v(S_{t+1}) − v(S_t), and v(S_t)."""
        estimate = state.weights.read(self._here(step))
        return step.reward + step.discount * self._bootstrap(state, step) - estimate, estimate

    def _move(self, weights: Weights, alpha: Array, at: Point, target: Array) -> Weights:
        """w ← w + α (target − v) ∇v, the update of every forward view."""
        error = target - weights.read(at)
        return weights.step(self.optimizer, alpha, error, along=weights.gradient(at))[0]


def fade(step: Transition, lam: Any) -> Array:
    """What a trace decays by on reaching S_{t+1}: γ_{t+1} λ_{t+1}, or 0 as an episode ends."""
    return jnp.where(step.last, 0, step.discount * evaluate(lam, step.next_obs))


def tick(steps: Array) -> Array:
    """One more step. The count stops at its type's limit, so that no schedule starts again."""
    return steps + (steps < jnp.iinfo(steps.dtype).max)


def report(td_error: Array, prediction: Array, step_size: Array) -> Record:
    """The `info` of an update."""
    return Record(td_error=td_error, prediction=prediction, step_size=step_size)
