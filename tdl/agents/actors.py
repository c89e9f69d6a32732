"""Actors: policies that are learned directly, along the score g_t = ∇ ln π(A_t | S_t; θ)."""

from typing import Any, ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp

from tdl.core import (
    Agent,
    Array,
    Info,
    Scalar,
    Spec,
    Target,
    Transition,
    all_finite,
    checks,
    field,
)
from tdl.core.sums import Residual
from tdl.gradients import Dense, Gradient, add
from tdl.optimizers import Optimizer
from tdl.policies import Differentiable, Gaussian, Softmax
from tdl.rules import (
    Point,
    RuleState,
    ScalarOrFunction,
    ScalarOrSchedule,
    Weights,
    alpha_field,
    decay_factor,
    evaluate,
    flag_field,
    lam_field,
    optimizer_field,
    td_info,
    value_field,
)
from tdl.rules.agent import refuse_former_hooks
from tdl.values import Value


class ActorState(RuleState):
    """The state of an agent that learns a policy."""

    actor: Weights  # θ
    critic: Weights | None  # w
    steps: Array


State = TypeVar("State", bound=ActorState)


class Actor(Agent[State], Generic[State]):
    """An agent whose policy is a differentiable function of outputs h(obs; θ).

    `predict` gives v(obs) if the agent learns one, and otherwise h(obs).

    Attributes:
        alpha: The step size for θ, or a schedule.
        value: The function approximator for v, and for h unless `actor` is given. The two never
            share weights.
        actor: The function approximator for h.
        policy: How h gives π. None is `Softmax()`, or `Gaussian()` for continuous actions.
        optimizer: How an error and a direction change the weights.
    """

    alpha: ScalarOrSchedule = alpha_field(0.01)
    value: Value = value_field()
    actor: Value | None = value_field(None)
    policy: Differentiable | None = field(
        default=None,
        check=checks.optional(checks.instance(Differentiable, "tdl.Softmax() or tdl.Gaussian()")),
    )
    optimizer: Optimizer = optimizer_field()

    def __init_subclass__(cls, **options: Any) -> None:
        refuse_former_hooks(cls)
        super().__init_subclass__(**options)

    def predict(self, state: State, obs: Array) -> Array:
        return (state.critic or state.actor).read(Point(obs))

    def act(self, state: State, obs: Array, key: Array) -> Array:
        return self._policy(state.spec).sample(*self._situation(state, obs), key)

    def action_probability(self, state: State, obs: Array, action: Array) -> Array:
        return self._policy(state.spec).probability(*self._situation(state, obs), action)

    def probabilities(self, state: State, obs: Array) -> Array:
        """π(· | obs), of shape [actions]."""
        return self._policy(state.spec).probabilities(*self._situation(state, obs))

    def is_finite(self, state: State, obs: Array) -> Array:
        return all_finite((state.actor.w, state.critic and state.critic.w))

    def init_state(
        self,
        kind: type,
        key: Array,
        spec: Spec,
        critic: Optimizer | None,
        *,
        trace: bool = True,
        critic_alpha: Any = None,
        **own: Any,
    ) -> State:
        """The first state, of a `kind` with the further fields `own`. `critic` is v's optimiser."""
        policy, keys = self._policy(spec), jax.random.split(key)
        policy.check(spec)
        h, outputs = self.actor or self.value, policy.outputs(spec)
        theta = Weights.init(
            keys[0], spec, h, self.optimizer, outputs, trace=trace, alpha=self.alpha
        )
        w = critic and Weights.init(
            keys[1], spec, self.value, critic, trace=trace, alpha=critic_alpha
        )
        return kind(spec=spec, actor=theta, critic=w, steps=jnp.int32(0), **own)

    def _policy(self, spec: Spec) -> Differentiable:
        return self.policy or (Gaussian() if spec.continuous else Softmax())

    def _situation(self, state: State, obs: Array) -> tuple[Spec, Array, Array, Array]:
        return state.spec, obs, state.actor.read(Point(obs)), state.steps

    def objective(self, state: State, h: Array, action: Array, delta: Array) -> Array:
        """What the actor ascends, in proportion to the error δ: ln π(action)."""
        return self._policy(state.spec).log_probability(h, state.steps, action)

    def score(self, state: State, at: Point, delta: Array, scale: Any = 1) -> Gradient:
        """scale · ∇_θ of the objective, by way of h so that sparse features stay sparse."""
        actor = state.actor
        slope = jax.grad(self.objective, 1)(state, actor.read(Point(at.obs)), at.action, delta)
        return actor.function.pullback(actor.w, at.obs, scale * slope)

    def follow_trace(
        self, state: State, step: Transition, delta: Array, lam: Any, scale: Any = 1
    ) -> tuple[Weights, Array]:
        """z ← γλz + scale · g_t, then θ ← θ + α δ z. Also returns the step size used."""
        here = Point(step.obs, step.need("action", self))
        actor = state.actor.mark(self.score(state, here, delta, scale))
        actor, alpha = actor.step(self.optimizer, evaluate(self.alpha, state.steps), delta)
        return actor.decay(decay_factor(step, lam)), alpha


def td_error(critic: Weights | None, step: Transition) -> tuple[Array, Array]:
    """δ_t = R_{t+1} + γ_{t+1} v(S_{t+1}) − v(S_t), and v(S_t)."""
    v = state_value(critic, step.obs)
    return step.reward + step.discount * state_value(critic, step.next_obs) - v, v


def state_value(critic: Weights | None, obs: Array) -> Array:
    return jnp.zeros(()) if critic is None else critic.read(Point(obs))


class TracePolicyState(ActorState):
    mean_reward: Array  # b
    residual: Residual | None = None  # of b


class TracePolicyGradient(Actor[TracePolicyState]):
    """Policy gradient by the actor's trace: no value function, and no waiting.

        z_t = γ_t λ_t z_{t−1} + ∇ ln π(A_t | S_t)
        θ ← θ + α (R_{t+1} − b) z_t

    With λ = 1, b = 0 and θ held fixed, an episode's updates sum to those of REINFORCE without γ^t.

    Attributes:
        lam: λ, or a function of the observation. Below 1 it trades variance for bias.
        baseline: Whether b is a running mean of the rewards, rather than 0. That suits continuing
            tasks. Where the policy decides an episode's length, it changes what is maximised.
        baseline_alpha: β in b ← b + β (R_{t+1} − b), or a schedule.
    """

    lam: ScalarOrFunction = lam_field(1.0)
    baseline: bool = flag_field(False)
    baseline_alpha: ScalarOrSchedule = alpha_field(0.01)

    @property
    def predicts_values(self) -> bool:
        return False

    def init(self, key: Array, spec: Spec) -> TracePolicyState:
        b = jnp.zeros(())
        residual = Residual.of(b, self.baseline_alpha) if self.baseline else None
        return self.init_state(TracePolicyState, key, spec, None, mean_reward=b, residual=residual)

    def update(
        self, state: TracePolicyState, step: Transition, key: Array
    ) -> tuple[TracePolicyState, Info]:
        b = state.mean_reward
        delta = step.reward - b
        actor, alpha = self.follow_trace(state, step, delta, self.lam)
        if self.baseline:
            beta = evaluate(self.baseline_alpha, state.steps)
            mean_reward, residual = add(b, state.residual, beta, Dense(tree=delta))
            state = state.replace(mean_reward=mean_reward, residual=residual)
        return state.advance(actor=actor), td_info(delta, b, alpha)


class ActorCriticState(ActorState):
    trajectory: ClassVar[tuple[str, ...]] = ("discount",)

    critic: Weights
    discount: Array  # γ^t


class ActorCritic(Actor[ActorCriticState]):
    """Actor–critic with eligibility traces (Sutton & Barto, 2018, section 13.5).

        δ_t = R_{t+1} + γ_{t+1} v(S_{t+1}) − v(S_t)
        z^w ← γ_t λ^w z^w + ∇v(S_t),              w ← w + α^w δ_t z^w
        z^θ ← γ_t λ^θ z^θ + ∇ ln π(A_t | S_t),    θ ← θ + α^θ δ_t z^θ

    Attributes:
        lam: λ^θ, or a function of the observation.
        critic_alpha: α^w, or a schedule.
        critic_lam: λ^w. None is `lam`.
        critic_optimizer: None is one like `optimizer`, with a state of its own.
        entropy: τ, which adds τ sign(δ) ∇H(π(· | S_t)) to the actor's trace. None leaves it out.
        discounted: Whether step t's score is weighted by γ^t, as in the book. The gradient of the
            start's value needs that, but it leaves little to learn from late in an episode.
    """

    lam: ScalarOrFunction = lam_field()
    critic_alpha: ScalarOrSchedule = alpha_field(0.1)
    critic_lam: ScalarOrFunction | None = lam_field(None)
    critic_optimizer: Optimizer | None = optimizer_field(None)
    entropy: Scalar | None = field(default=None, check=checks.optional(checks.non_negative))
    discounted: bool = flag_field(False)

    @property
    def target(self) -> Target:
        return Target(optimal=True)

    def init(self, key: Array, spec: Spec) -> ActorCriticState:
        critic = self.critic_optimizer or self.optimizer
        return self.init_state(
            ActorCriticState,
            key,
            spec,
            critic,
            critic_alpha=self.critic_alpha,
            discount=jnp.ones(()),
        )

    def update(
        self, state: ActorCriticState, step: Transition, key: Array
    ) -> tuple[ActorCriticState, Info]:
        delta, v = td_error(state.critic, step)
        critic = state.critic.mark(state.critic.gradient(Point(step.obs)))
        critic, _ = critic.step(
            self.critic_optimizer or self.optimizer, evaluate(self.critic_alpha, state.steps), delta
        )
        critic = critic.decay(
            decay_factor(step, self.lam if self.critic_lam is None else self.critic_lam)
        )
        actor, alpha = self.follow_trace(state, step, delta, self.lam, state.discount)
        if self.discounted:
            state = state.replace(discount=jnp.where(step.last, 1, state.discount * step.discount))
        return state.advance(actor=actor, critic=critic), td_info(delta, v, alpha)

    def objective(self, state: ActorCriticState, h: Array, action: Array, delta: Array) -> Array:
        log_pi = super().objective(state, h, action, delta)
        if self.entropy is None:
            return log_pi
        bonus = self._policy(state.spec).entropy(h, state.steps)
        return log_pi + self.entropy * jnp.sign(delta) * bonus
