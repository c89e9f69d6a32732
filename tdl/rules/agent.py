"""The base of the agents that learn values.

Each rule is written over "the estimate at a point". A point is a state, or with `OnPairs` a state
and an action, which turns TD(λ) into Sarsa(λ).
"""

from typing import Any, ClassVar, Generic, Self, TypeVar

import jax.numpy as jnp

from tdl.core import Agent, Array, Record, Spec, Struct, Target, Transition, all_finite, field
from tdl.optimizers import SGD, Optimizer
from tdl.policies import EpsilonGreedy, Fixed, Policy
from tdl.rules.fields import alpha_field, optimizer_field, policy_field, value_field
from tdl.rules.weights import Point, Weights
from tdl.schedules import ScalarOrFunction, ScalarOrSchedule, evaluate
from tdl.values import Value

FORMER_HOOKS = {"_cut": "trace_coefficient", "_fade": "decay_factor"} | {
    f"_{hook}": hook
    for hook in ("bootstrap", "td_error", "ratio", "objective", "score", "follow_trace")
}


def refuse_former_hooks(cls: type) -> None:
    """A subclass that defined a hook by its former name would silently learn as its parent does."""
    for name, hook in FORMER_HOOKS.items():
        if name in vars(cls) and hasattr(cls, hook):
            raise TypeError(f"{cls.__name__}.{name} is never called: the hook is {hook}")


class RuleState(Struct):
    """A state whose field `steps` counts the real steps so far, for schedules."""

    real: ClassVar[tuple[str, ...]] = ("steps",)

    spec: Spec = field(static=True)

    def advance(self, **changes: Any) -> Self:
        """The state one real step later, with some fields changed."""
        return self.replace(steps=tick(self.steps), **changes)  # type: ignore[attr-defined]


class ValueState(RuleState):
    """The state of a `ValueAgent`. A subclass lists any traces that it adds in `trajectory`."""

    weights: Weights
    steps: Array


State = TypeVar("State", bound=ValueState)


class ValueAgent(Agent[State], Generic[State]):
    """An agent that learns v or q with one function approximator. A subclass defines `update`.

    Attributes:
        alpha: The step size α, or a schedule.
        value: The function approximator.
        policy: How the agent acts. State values are those of this policy.
        optimizer: How an error and a direction change the weights.
    """

    action_values: ClassVar[bool] = False

    alpha: ScalarOrSchedule = alpha_field()
    value: Value = value_field()
    policy: Policy = policy_field(Fixed())
    optimizer: Optimizer = optimizer_field()

    def __init_subclass__(cls, **options: Any) -> None:
        refuse_former_hooks(cls)
        super().__init_subclass__(**options)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy.uses_values and not self.action_values:
            raise ValueError(
                f"{type(self).__name__} learns state values, so it cannot act by "
                f"{type(self.policy).__name__}: give it a Fixed policy, or learn action values"
            )

    def init(self, key: Array, spec: Spec) -> State:
        return self.init_state(ValueState, key, spec)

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

    def init_state(
        self, kind: type, key: Array, spec: Spec, *, trace: bool = True, **own: Any
    ) -> State:
        """The first state, of a `kind` of `ValueState` whose further fields are `own`."""
        self.check_spec(spec)
        weights = self.init_weights(key, spec, trace=trace)
        return kind(spec=spec, weights=weights, steps=jnp.int32(0), **own)

    def init_weights(self, key: Array, spec: Spec, *, trace: bool = True) -> Weights:
        """The first weights of `value`. With the same key, they have the same features."""
        outputs = (spec.actions,) if self.action_values else ()
        return Weights.init(
            key, spec, self.value, self.optimizer, outputs, trace=trace, alpha=self.alpha
        )

    def check_spec(self, spec: Spec) -> None:
        """Raise if the agent does not fit a task of this shape."""
        if self.action_values and spec.continuous:
            raise ValueError(
                f"{type(self).__name__} needs discrete actions: for continuous ones, use an actor"
            )
        self.policy.check(spec)

    def require_linear(self, reason: str) -> None:
        """For `__post_init__`: raise unless `value` is a table or a linear function."""
        if not self.value.linear:
            raise ValueError(
                f"{type(self).__name__} needs a table or a linear function, not "
                f"{type(self.value).__name__}: {reason}"
            )

    def require_sgd(self) -> None:
        """For `__post_init__`: raise unless `optimizer` is plain SGD."""
        if not isinstance(self.optimizer, SGD):
            raise ValueError(f"{type(self).__name__} is derived for plain SGD, and takes no other")

    def step_size(self, state: State) -> Array:
        """α_t."""
        return evaluate(self.alpha, state.steps)

    def blank_point(self, spec: Spec) -> Point:
        """Zeros of a point's shapes and types."""
        return Point(spec.blank_obs(), spec.blank_action() if self.action_values else None)

    def here(self, step: Transition) -> Point:
        """S_t, or (S_t, A_t)."""
        return Point(step.obs, step.need("action", self) if self.action_values else None)

    def there(self, step: Transition) -> Point:
        """S_{t+1}, or (S_{t+1}, A_{t+1})."""
        return Point(step.next_obs, step.need("next_action", self) if self.action_values else None)

    def bootstrap(self, state: State, step: Transition) -> Array:
        """The value that stands in for the rest of the return: v(S_{t+1})."""
        return state.weights.read(self.there(step))

    def td_target(self, state: State, step: Transition) -> Array:
        """R_{t+1} + γ_{t+1} · bootstrap."""
        return step.reward + step.discount * self.bootstrap(state, step)

    def td_error(self, state: State, step: Transition) -> tuple[Array, Array]:
        """δ_t = td_target − v(S_t), and v(S_t)."""
        estimate = state.weights.read(self.here(step))
        return self.td_target(state, step) - estimate, estimate

    def move(self, weights: Weights, alpha: Array, at: Point, target: Array) -> Weights:
        """w ← w + α (target − v) ∇v, the update of every rule without a trace."""
        error = target - weights.read(at)
        return weights.step(self.optimizer, alpha, error, along=weights.gradient(at))[0]


class OnPairs(Struct):
    """Turns a `ValueAgent`'s v(S_t) into q(S_t, A_t), and v(S_{t+1}) into q(S_{t+1}, A_{t+1}).

    With a `Fixed` policy the agent predicts q_π. With one that follows the values, it improves it.
    """

    action_values: ClassVar[bool] = True
    needs_next_action: ClassVar[bool] = True

    policy: Policy = policy_field(EpsilonGreedy())


def decay_factor(step: Transition, lam: ScalarOrFunction) -> Array:
    """What a trace decays by on reaching S_{t+1}: γ_{t+1} λ_{t+1}, or 0 as an episode ends."""
    return jnp.where(step.last, 0, step.discount * evaluate(lam, step.next_obs))


def td_info(td_error: Array, prediction: Array, step_size: Array) -> Record:
    """The `info` of an update."""
    return Record(td_error=td_error, prediction=prediction, step_size=step_size)


def tick(steps: Array) -> Array:
    """One more step. The count stops at its type's limit, so that no schedule starts again."""
    return steps + (steps < jnp.iinfo(steps.dtype).max)
