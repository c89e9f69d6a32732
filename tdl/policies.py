"""Policies: how action values, or an actor's preferences, become actions."""

import math
from typing import Any, ClassVar, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from tdl._jax.indexing import take
from tdl.core import Array, Scalar, Spec, Struct, Target, checks, field, random
from tdl.schedules import ScalarOrSchedule, evaluate, or_schedule


class Policy(Struct):
    """π(· | obs), which may depend on the action values there and on the steps taken so far."""

    uses_values: ClassVar[bool] = True

    @property
    def target(self) -> Target | None:
        """The values that an on-policy agent is scored against when it follows this policy."""
        return Target(optimal=True) if self.uses_values else Target(policy=self)

    def check(self, spec: Spec) -> None:
        """Raise if the policy cannot act in a task of this shape."""
        if spec.continuous:
            raise ValueError(f"{type(self).__name__} needs discrete actions, not continuous ones")

    def probabilities(self, spec: Spec, obs: Array, q: Array, steps: Array) -> Array:
        """π(· | obs), of shape [actions]. `q` is q(obs, ·)."""
        raise NotImplementedError(f"{type(self).__name__} gives no list of probabilities")

    def probability(self, spec: Spec, obs: Array, q: Array, steps: Array, action: Array) -> Array:
        """π(action | obs): a density, if actions are continuous."""
        return take(self.probabilities(spec, obs, q, steps), action)

    def sample(self, spec: Spec, obs: Array, q: Array, steps: Array, key: Array) -> Array:
        """Draw an action."""
        return random.pick(random.uniform(key), self.probabilities(spec, obs, q, steps))


def greedy(q: Array) -> Array:
    """Whether each action has the highest value. If the values are NaN, they all tie."""
    return ~(q < q.max())


class EpsilonGreedy(Policy):
    """With probability ε any action, and otherwise a greedy one. Ties break at random.

    Attributes:
        epsilon: ε, or a schedule.
    """

    epsilon: ScalarOrSchedule = field(
        default=0.1, kw_only=False, check=or_schedule(checks.fraction)
    )

    def probabilities(self, spec: Spec, obs: Array, q: Array, steps: Array) -> Array:
        epsilon, best = evaluate(self.epsilon, steps), greedy(q)
        return epsilon / spec.actions + jnp.where(best, (1 - epsilon) / best.sum(dtype=float), 0)


class Differentiable(Policy):
    """A policy that an actor can learn: a smooth function of the actor's outputs h."""

    def outputs(self, spec: Spec) -> tuple[int, ...]:
        """The shape of h."""
        raise NotImplementedError

    def log_probability(self, h: Array, steps: Array, action: Array) -> Array:
        """ln π(action)."""
        raise NotImplementedError

    def entropy(self, h: Array, steps: Array) -> Array:
        """−E[ln π(A)]."""
        raise NotImplementedError


class Softmax(Differentiable):
    """π(a) ∝ exp(h_a / τ), where h holds action values or preferences.

    Attributes:
        temperature: τ, or a schedule.
    """

    temperature: ScalarOrSchedule = field(
        default=1.0, kw_only=False, check=or_schedule(checks.positive)
    )

    def outputs(self, spec: Spec) -> tuple[int, ...]:
        return (spec.actions,)

    def probabilities(self, spec: Spec, obs: Array, q: Array, steps: Array) -> Array:
        return jax.nn.softmax(self._logits(q, steps))

    def log_probability(self, h: Array, steps: Array, action: Array) -> Array:
        chosen = jnp.arange(len(h)) == action
        return jnp.where(chosen, jax.nn.log_softmax(self._logits(h, steps)), 0).sum()

    def entropy(self, h: Array, steps: Array) -> Array:
        log_pi = jax.nn.log_softmax(self._logits(h, steps))
        return -jnp.sum(jnp.exp(log_pi) * log_pi)

    def _logits(self, h: Array, steps: Array) -> Array:
        return h / evaluate(self.temperature, steps)


class Gaussian(Differentiable):
    """Independent normal distributions over the D numbers of a continuous action.

    h has 2·D entries: μ = h[:D], and σ = min_std + softplus(h[D:]). Actions are not clipped, since
    the gradient of ln π must be taken at the action that was drawn: bounds are the task's to apply.

    Attributes:
        min_std: A floor on σ, which bounds the gradient as the policy grows sure.
    """

    min_std: Scalar = field(default=0.01, check=checks.non_negative)

    def check(self, spec: Spec) -> None:
        if not spec.continuous:
            raise ValueError("Gaussian needs continuous actions: for discrete ones, use Softmax")

    def outputs(self, spec: Spec) -> tuple[int, ...]:
        return (2 * math.prod(spec.action_shape or ()),)

    def moments(self, h: Array) -> tuple[Array, Array]:
        """μ and σ, each of shape [D]."""
        mean, spread = jnp.split(h, 2)
        return mean, self.min_std + jax.nn.softplus(spread)

    def probability(self, spec: Spec, obs: Array, q: Array, steps: Array, action: Array) -> Array:
        return jnp.exp(self.log_probability(q, steps, action))

    def sample(self, spec: Spec, obs: Array, q: Array, steps: Array, key: Array) -> Array:
        mean, std = self.moments(q)
        noise = jax.random.normal(key, mean.shape, jnp.float32)
        return jnp.reshape(mean + std * noise, spec.action_shape)

    def log_probability(self, h: Array, steps: Array, action: Array) -> Array:
        mean, std = self.moments(h)
        distance = (jnp.ravel(action) - mean) / std
        return -jnp.sum(distance**2 / 2 + jnp.log(std) + math.log(2 * math.pi) / 2)

    def entropy(self, h: Array, steps: Array) -> Array:
        return jnp.sum(jnp.log(self.moments(h)[1]) + math.log(2 * math.pi * math.e) / 2)


def _not_a_function(name: str, value: Any) -> NoReturn:
    raise TypeError(f"{name} must be a function (obs, key) -> action, not {value!r}")


class Fixed(Policy):
    """A policy that ignores what is learned. By default it is uniform, within any action bounds.

    Attributes:
        pi: The actions' probabilities: [actions], [states, actions], or a function of the
            observation that gives [actions].
        draw: In place of `pi`, a function (obs, key) -> action, discrete or continuous. Its
            probabilities are unknown, and so are its true values.
    """

    uses_values: ClassVar[bool] = False

    pi: Any = field(
        default=None, kw_only=False, check=checks.optional(checks.or_function(checks.distributions))
    )
    draw: Any = field(default=None, check=checks.optional(checks.or_function(_not_a_function)))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pi is not None and self.draw is not None:
            raise ValueError("a Fixed policy has pi= or draw=, not both")

    @property
    def target(self) -> Target | None:
        return super().target if self.draw is None else None

    def check(self, spec: Spec) -> None:
        if self.draw is not None:
            self._check_draw(spec)
        elif spec.continuous:
            if self.pi is not None or not np.isfinite(_action_bounds(spec)).all():
                raise ValueError(
                    "for continuous actions, Fixed() is uniform within finite bounds; "
                    "give any other policy as Fixed(draw=lambda obs, key: action)"
                )
        elif self.pi is not None:
            shape = jax.eval_shape(lambda: self.probabilities(spec, spec.blank_obs())).shape
            whole = shape if callable(self.pi) else self.pi.shape
            if shape != (spec.actions,) or whole[:-1] not in ((), (spec.states,)):
                raise ValueError(
                    f"the policy has shape {whole}, but the environment has "
                    f"{spec.states or 'continuous'} states and {spec.actions} actions"
                )

    def probabilities(self, spec: Spec, obs: Array, q: Any = None, steps: Any = None) -> Array:
        if self.draw is not None or spec.continuous:
            raise ValueError("the actions' probabilities are needed: give them as Fixed(pi)")
        if self.pi is None:
            return jnp.full(spec.actions, 1 / spec.actions)
        if callable(self.pi):
            return jnp.asarray(self.pi(obs), float)
        return take(self.pi, obs) if self.pi.ndim == 2 else jnp.asarray(self.pi)

    def sample(self, spec: Spec, obs: Array, q: Array, steps: Array, key: Array) -> Array:
        if self.draw is not None:
            blank = spec.blank_action()
            return jnp.asarray(self.draw(obs, key), blank.dtype).reshape(blank.shape)
        if not spec.continuous:
            return super().sample(spec, obs, q, steps, key)
        low, high = jnp.asarray(_action_bounds(spec))
        return jnp.reshape(low + (high - low) * random.uniform(key, low.shape), spec.action_shape)

    def table(self, spec: Spec) -> np.ndarray:
        """π(a | s) on the host, of shape [states, actions]."""
        assert spec.states is not None
        pi = 1 / spec.actions if self.pi is None else self.pi
        if callable(pi):
            rows = jax.vmap(lambda s: self.probabilities(spec, s))(jnp.arange(spec.states))
            pi = checks.distributions("the policy", rows)
        return np.broadcast_to(np.asarray(pi, float), (spec.states, spec.actions))

    def _check_draw(self, spec: Spec) -> None:
        action = jax.eval_shape(lambda: jnp.asarray(self.draw(spec.blank_obs(), jax.random.key(0))))
        shape = spec.action_shape or ()
        if action.size != math.prod(shape) or not (spec.continuous or action.dtype.kind in "biu"):
            wanted = f"an array of shape {shape}" if spec.continuous else "one integer"
            raise ValueError(f"draw must give {wanted}, not {action.dtype} of shape {action.shape}")


def _action_bounds(spec: Spec) -> np.ndarray:
    """The lowest and the highest action, flat."""
    return np.array(np.broadcast_arrays(spec.action_low or -np.inf, spec.action_high or np.inf))
