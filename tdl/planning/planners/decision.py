"""Planning at decision time: each action is chosen by looking ahead in the model."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tdl._jax.indexing import row
from tdl.agents.recurrent import Recurrent
from tdl.agents.wrappers import Wrapper, has_layer
from tdl.core import (
    Agent,
    Array,
    Info,
    Scalar,
    Spec,
    Transition,
    Tree,
    all_finite,
    checks,
    field,
)
from tdl.core.random import below, key_at, seed_key, uniform
from tdl.planning.models.base import Model, ModelState
from tdl.planning.models.counts import Counts
from tdl.planning.models.network import NetworkModel
from tdl.planning.planners.base import effort, model_field
from tdl.planning.rollouts import unroll
from tdl.planning.streams import ACT, LEARN, SAMPLE, stream_of, substream
from tdl.policies import EpsilonGreedy, Fixed, Policy
from tdl.rules import RuleState, policy_field

PARTICLES = 8


class NoCritic(Agent[None]):
    """v = 0."""

    def init(self, key: Array, spec: Spec) -> None:
        return None

    def predict(self, state: None, obs: Array) -> Array:
        return jnp.zeros(())

    def update(self, state: None, step: Transition, key: Array) -> tuple[None, Info]:
        return None, {}


class DecisionState(RuleState):
    wraps: ClassVar[str] = "critic"
    real: ClassVar[tuple[str, ...]] = ("model", "steps")

    model: ModelState
    critic: Tree
    steps: Array  # real ones
    planning_updates: Array  # always 0: this planning changes nothing that lasts


class DecisionPlanner(Wrapper[DecisionState]):
    """An agent that learns a model, and searches in it for each action. `_decide` is the search.

    `info` also has `imagined_steps`, the model's steps behind one decision.

    Attributes:
        model: The kind of model.
        horizon: H, how many steps ahead an action's value looks.
        particles: How many samples stand for an expectation. None is 1 for a deterministic model,
            and otherwise 8.
        critic: An agent that learns v from the real steps, or q for v = max_a q. None is v = 0.
        warmup: So many real steps are taken at random first.
    """

    model: Model = model_field(Counts())
    horizon: int | Array = field(default=20, check=checks.count)
    particles: int | None = field(default=None, static=True, check=checks.optional(checks.count))
    critic: Agent[Any] | None = field(
        default=None, check=checks.optional(checks.instance(Agent, "tdl.QLambda()"))
    )
    warmup: int | Array = field(default=0, check=checks.whole(0))

    # The critic learns as a wrapped agent does. But the search acts, and keeps its settings apart.
    if TYPE_CHECKING:
        agent: Agent[Any] = field(init=False)
    else:
        agent: ClassVar = property(lambda self: self.critic or NoCritic())
    acts: ClassVar[Any] = True
    target: ClassVar[Any] = None
    action_probability, probabilities = Agent.action_probability, Agent.probabilities
    settings, replace = Agent.settings, Agent.replace

    def __post_init__(self) -> None:
        super().__post_init__()
        if has_layer(self.agent, Recurrent):
            raise ValueError("a search values states, so its critic cannot have a memory")
        if self.agent.needs_behaviour_prob:
            raise ValueError("the critic needs its actions' probabilities, which a search lacks")
        if not self.agent.predicts_values:
            raise ValueError(
                f"a critic must learn values, and {type(self.critic).__name__} does not"
            )

    def init(self, key: Array, spec: Spec) -> DecisionState:
        model = self.model.init(key_at(stream_of(key, self), LEARN), spec)
        critic, zero = self.agent.init(key, spec), jnp.int32(0)
        return DecisionState(
            spec=spec, model=model, critic=critic, steps=zero, planning_updates=zero
        )

    def act(self, state: DecisionState, obs: Array, key: Array) -> Array:
        return lax.cond(
            state.steps < self.warmup,
            lambda: Fixed().sample(state.spec, obs, jnp.zeros(()), state.steps, key),
            lambda: self._decide(state, obs, key),
        )

    def observe(self, state: DecisionState, step: Transition, key: Array) -> tuple[Any, Info]:
        critic, info = self.agent.observe(state.critic, step, key)
        model, errors = self.model.update(state.model, step, key_at(stream_of(key, self), LEARN))
        searched = jnp.int32(self._imagined_steps(state.spec))
        imagined = jnp.where(state.steps < self.warmup, 0, searched)
        info = effort({**info, "imagined_steps": imagined}, errors, 0)
        return state.advance(model=model, critic=critic), info

    def is_finite(self, state: DecisionState, obs: Array) -> Array:
        finite = self.model.is_finite(state.model) & all_finite(self.predict(state, obs))
        return finite & super().is_finite(state, obs)

    def _decide(self, state: DecisionState, obs: Array, key: Array) -> Array:
        raise NotImplementedError

    def _imagined_steps(self, spec: Spec) -> Any:
        raise NotImplementedError

    def _particles(self, spec: Spec) -> int:
        return self.particles or (1 if self.model.is_deterministic(spec) else PARTICLES)


class DiscretePlanner(DecisionPlanner):
    """A search whose `_q` gives the value of each action. `predict` fixes its random numbers.

    Attributes:
        policy: How the agent acts on q.
    """

    policy: Policy = policy_field(EpsilonGreedy())

    def init(self, key: Array, spec: Spec) -> DecisionState:
        if spec.continuous:
            raise ValueError(
                f"{type(self).__name__} needs discrete actions: "
                "for continuous ones, use CrossEntropy"
            )
        self.policy.check(spec)
        return super().init(key, spec)

    def predict(self, state: DecisionState, obs: Array) -> Array:
        return self._q(state, obs, seed_key(jnp.uint32(0)))

    def _decide(self, state: DecisionState, obs: Array, key: Array) -> Array:
        return self.policy.sample(state.spec, obs, self._q(state, obs, key), state.steps, key)

    def _q(self, state: DecisionState, obs: Array, key: Array) -> Array:
        raise NotImplementedError


class SequencePlanner(DecisionPlanner):
    """Model-predictive control: score sequences of actions, and take the best one's first.

        score = Σ_{t<H} γ^t R_{t+1} + γ^H v(S_H), in the model

    A score is the mean of `particles` rollouts. Every sequence meets the same random numbers, so
    that none wins by luck.

    Attributes:
        candidates: How many sequences are scored at once.
    """

    candidates: int = field(default=64, static=True, check=checks.count)

    @property
    def _rounds(self) -> Any:
        return 1

    def _imagined_steps(self, spec: Spec) -> Any:
        return self.candidates * self._particles(spec) * self._rounds * self.horizon

    def _scores(
        self, state: DecisionState, obs: Array, actions: Callable[[Array], Array], stream: Array
    ) -> Array:
        """The score of each candidate, where actions(t) holds all their actions at step t."""
        start = jnp.asarray(obs, state.spec.blank_obs().dtype)
        starts, ones = (
            jnp.broadcast_to(start, (self.candidates, *start.shape)),
            jnp.ones(self.candidates),
        )

        def add(t: Array, step: Transition, x: Tree) -> tuple[Transition, Tree]:
            total, weight = x
            total += jnp.where(weight > 0, weight * step.reward, 0)
            return step, (total, weight * step.discount)

        def particle(index: Array) -> Array:
            def choose(t: Array, obs: Array, _: Tree) -> tuple[Array, Array]:
                return actions(t), key_at(substream(stream, index), SAMPLE, t)

            first = 0 * ones, ones
            final, (total, weight) = unroll(
                self.model, state.model, choose, add, starts, first, lambda t, _: t < self.horizon
            )
            values = jax.vmap(lambda obs: jnp.max(self.agent.predict(state.critic, obs)))(final)
            return total + jnp.where(weight > 0, weight * values, 0)

        particles = self._particles(state.spec)
        return lax.map(particle, jnp.arange(particles)).mean(0)


class Shooting(DiscretePlanner, SequencePlanner):
    """Random shooting, for discrete actions.

    The candidates share out the first actions and go on at random. q(obs, a) is the best score of
    those that begin with a. `predict` gives it, under fixed random numbers.

    Attributes:
        hold: Each action of a sequence lasts this many steps, which helps where there is inertia.
    """

    hold: int | Array = field(default=1, check=checks.count)

    def init(self, key: Array, spec: Spec) -> DecisionState:
        state = super().init(key, spec)
        if self.candidates < spec.actions:
            raise ValueError(
                f"{self.candidates} candidates cannot try {spec.actions} first actions"
            )
        return state

    def _q(self, state: DecisionState, obs: Array, key: Array) -> Array:
        stream, choices = stream_of(key, self), state.spec.actions
        firsts = jnp.arange(self.candidates, dtype=jnp.int32) % choices

        def actions(t: Array) -> Array:
            u = uniform(key_at(stream, ACT, t // self.hold), firsts.shape)
            return jnp.where(t < self.hold, firsts, below(u, choices))

        scores = self._scores(state, obs, actions, stream)
        return jnp.where(firsts == jnp.arange(choices)[:, None], scores, -jnp.inf).max(1)


class CrossEntropy(SequencePlanner):
    """The cross-entropy method, for continuous actions within finite bounds.

    Candidates come from a Gaussian, which is refitted to the best of them `iterations` times. The
    agent takes its mean's first action. `predict` gives the mean score of the last elites, under
    fixed random numbers.

    Attributes:
        elites: How many of the best candidates each fit uses.
        segments: A sequence has this many actions, each held for an equal share of the horizon.
        noise: The standard deviation of the noise on a real action, as a share of its range.
    """

    model: Model = model_field(NetworkModel())
    iterations: int | Array = field(default=3, check=checks.count)
    elites: int | Array = field(default=8, check=checks.count)
    segments: int = field(default=5, static=True, check=checks.count)
    noise: Scalar = field(default=0.0, check=checks.non_negative)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not checks.is_traced(self.elites) and np.max(self.elites) > self.candidates:
            raise ValueError(f"elites must be at most the {self.candidates} candidates")

    def init(self, key: Array, spec: Spec) -> DecisionState:
        if not spec.continuous:
            raise ValueError(
                "CrossEntropy needs continuous actions: for discrete ones, use Shooting"
            )
        if not np.isfinite([*(spec.action_low or [np.inf]), *(spec.action_high or [np.inf])]).all():
            raise ValueError("CrossEntropy needs finite action_low and action_high in the spec")
        return super().init(key, spec)

    def predict(self, state: DecisionState, obs: Array) -> Array:
        return self._search(state, obs, seed_key(jnp.uint32(0)))[1]

    @property
    def _rounds(self) -> Any:
        return self.iterations

    def _decide(self, state: DecisionState, obs: Array, key: Array) -> Array:
        low, high = _bounds(state.spec)
        noise = self.noise * (high - low) * jax.random.normal(key, low.shape, jnp.float32)
        return jnp.clip(self._search(state, obs, key)[0] + noise, low, high)

    def _search(self, state: DecisionState, obs: Array, key: Array) -> tuple[Array, Array]:
        """The first action of the plan found, and its elites' mean score."""
        stream, (low, high) = stream_of(key, self), _bounds(state.spec)
        shape, order = (self.segments, self.candidates, *low.shape), jnp.arange(self.candidates)

        def refit(i: Array, fit: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            noise = jax.random.normal(key_at(stream, ACT, i), shape, jnp.float32)
            plans = jnp.clip(fit[0] + fit[1] * noise, low, high)
            scores = self._scores(
                state, obs, lambda t: row(plans, t * self.segments // self.horizon), stream
            )
            # Ranks by comparison, so that `elites` can be traced. NaN ranks last.
            x = jnp.where(jnp.isnan(scores), -jnp.inf, scores)
            beaten = (x > x[:, None]) | ((x == x[:, None]) & (order < order[:, None]))
            elite = beaten.sum(1) < self.elites
            among: Any = {"axis": 1, "keepdims": True, "where": elite.reshape(-1, *[1] * low.ndim)}
            score = jnp.where(all_finite(scores), scores.mean(where=elite), jnp.nan)
            return plans.mean(**among), plans.std(**among), score

        ones = jnp.ones((self.segments, 1, *low.shape))
        first = ones * (low + high) / 2, ones * (high - low) / 2, jnp.zeros(())
        mean, _, score = lax.fori_loop(jnp.int32(0), jnp.int32(self.iterations), refit, first)
        return mean[0, 0], score


def _bounds(spec: Spec) -> Array:
    """The lowest and the highest action."""
    bounds = jnp.asarray([spec.action_low, spec.action_high], float)
    return bounds.reshape(2, *(spec.action_shape or ()))
