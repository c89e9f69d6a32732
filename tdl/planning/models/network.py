"""A model made of neural networks, trained from a replay buffer."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from tdl._jax.indexing import row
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
    random,
)
from tdl.gradients import Dense
from tdl.networks import MLP, Network, architecture
from tdl.optimizers import Optax, Optimizer
from tdl.planning.models.base import DEFAULT_MEMORY, Model, ModelState, distance, ends, errors
from tdl.planning.models.memory import Replay
from tdl.rules import Point, Weights, optimizer_field, tick

SMOOTH = MLP((32, 32), normalize=False, activation=jax.nn.silu)
FURTHEST = 10
"""Inputs are clipped to this many standard deviations, which early on are barely known."""


class MovingMoments(NamedTuple):
    """A mean and variance that forget at a given rate, unlike those of `Normalized`."""

    mean: Array
    variance: Array

    def add(self, x: Array, rate: Array) -> "MovingMoments":
        gap = x - self.mean
        return MovingMoments(self.mean + rate * gap, (1 - rate) * (self.variance + rate * gap**2))

    def standardize(self, x: Array) -> Array:
        return (x - self.mean) * lax.rsqrt(self.variance + 1e-16)

    def restore(self, x: Array) -> Array:
        return self.mean + jnp.sqrt(self.variance) * x


class Ensemble(NamedTuple):
    """One part of a `NetworkModel`."""

    members: Weights  # [ensemble, ...]
    inputs: MovingMoments  # of the observation
    targets: MovingMoments  # of the observation's change, or of the reward
    examples: Array


class NetworkModel(Model):
    """Networks from (obs, action) to the next observation and the end, and to the reward.

    An array observation's change is fitted by least squares, so its noise is not modelled. The next
    state of a finite task, and the end, are fitted as probabilities and sampled. Inputs and targets
    are standardized as they come. Predictions and actions are clipped to the spec's bounds.
    `model_error` is the RMS error of the ensemble's mean, or for states as in `TableModel`.

    Attributes:
        network: Anything that `tdl.Network` takes. It maps the flat observation followed by the
            action, each one-hot if discrete, to as many outputs as the former has, plus one.
        reward_network: Likewise, with one output.
        ensemble: How many copies to train, each from its own weights and batches. A sample uses
            one at random.
        alpha, optimizer: The step size, and Adam by default.
        updates: Gradient steps after each real step.
        batch: Stored steps in each.
        capacity: Training and planning draw on this many of the latest real steps. Each later
            step overwrites the oldest.
    """

    network: Any = field(default=SMOOTH, static=True, check=architecture)
    reward_network: Any = field(default=SMOOTH, static=True, check=architecture)
    ensemble: int = field(default=1, static=True, check=checks.count)
    alpha: Scalar = field(default=0.003, check=checks.non_negative)
    optimizer: Optimizer = optimizer_field(Optax(optax.adam))
    updates: int | Array = field(default=4, check=checks.whole(0))
    batch: int = field(default=32, static=True, check=checks.count)
    capacity: int = field(default=DEFAULT_MEMORY, static=True, check=checks.count)

    def is_deterministic(self, spec: Spec) -> bool:
        return self.ensemble == 1 and spec.states is None

    def blank(self, key: Array, spec: Spec) -> tuple[Ensemble, Ensemble]:
        size = spec.states or math.prod(spec.obs_shape)
        inputs = Spec(obs_shape=(size + len(_encode_action(spec, spec.blank_action())),))

        def part(key: Array, network: Any, outputs: int, targets: int) -> Ensemble:
            def member(key: Array) -> Weights:
                value = Network(network)
                return Weights.init(key, inputs, value, self.optimizer, (outputs,), trace=False)

            scales = (MovingMoments(jnp.zeros(n), jnp.zeros(n)) for n in (size, targets))
            members = jax.vmap(member)(jax.random.split(key, self.ensemble))
            return Ensemble(members, next(scales), next(scales), jnp.int32(0))

        first, second = jax.random.split(key)
        return part(first, self.network, size + 1, size), part(second, self.reward_network, 1, 1)

    def blank_memory(self, spec: Spec) -> Replay:
        return Replay.empty(spec, self.capacity)

    def learn(self, state: ModelState, step: Transition, key: Array) -> tuple[Tree, Tree, Info]:
        spec, info = state.spec, self._errors(state, step)
        dynamics = self._rescaled(spec, state.dynamics, step.obs, _change(step))
        reward = self._rescaled(spec, state.reward, step.obs, step.reward)

        def dynamics_loss(y: Array, step: Transition) -> Array:
            end = optax.sigmoid_binary_cross_entropy(y[-1], ends(step))
            if spec.states is not None:
                return end + optax.softmax_cross_entropy_with_integer_labels(y[:-1], step.next_obs)
            return end + jnp.mean((y[:-1] - dynamics.targets.standardize(_change(step))) ** 2)

        def reward_loss(y: Array, step: Transition) -> Array:
            return jnp.mean((y - reward.targets.standardize(step.reward)) ** 2)

        def train(i: Array, parts: tuple[Ensemble, Ensemble]) -> tuple[Ensemble, Ensemble]:
            u = random.uniform(jax.random.fold_in(key, i), (self.ensemble, self.batch))
            batches = jax.vmap(jax.vmap(state.memory.pick))(u)
            return (
                self._descend(spec, parts[0], dynamics_loss, batches),
                self._descend(spec, parts[1], reward_loss, batches),
            )

        updates = jnp.where(state.memory.length > 0, jnp.int32(self.updates), 0)
        trained = lax.fori_loop(jnp.int32(0), updates, train, (dynamics, reward))
        return trained[0], trained[1], info

    def draw(self, state: ModelState, obs: Array, action: Array, key: Array) -> Outcome:
        u = random.uniform(key, (3,))
        member = random.below(u[0], self.ensemble) if self.ensemble > 1 else 0
        next_obs, reward, end = self._predict(state, obs, action, member)
        if state.spec.states is not None:
            next_obs = random.pick(u[1], next_obs)
        return Outcome(next_obs, reward, terminal=u[2] < end)

    def is_finite(self, state: ModelState) -> Array:
        return all_finite((state.dynamics.members.w, state.reward.members.w))

    def _predict(
        self, state: ModelState, obs: Array, action: Array, member: Any
    ) -> tuple[Array, Array, Array]:
        """The next observation or each state's probability, the reward, and the chance to end."""
        spec = state.spec
        y, r = (
            row(part.members, member).read(Point(_encode(spec, part, obs, action)))
            for part in (state.dynamics, state.reward)
        )
        if spec.states is None:
            next_obs = jnp.ravel(obs) + state.dynamics.targets.restore(y[:-1])
            next_obs = _clip(next_obs, spec.low, spec.high).reshape(spec.obs_shape)
        else:
            next_obs = jax.nn.softmax(y[:-1])
        return next_obs, state.reward.targets.restore(r)[0], jax.nn.sigmoid(y[-1])

    def _errors(self, state: ModelState, step: Transition) -> Info:
        each = jax.vmap(lambda member: self._predict(state, step.obs, step.action, member))
        guess, reward, _ = (x.mean(0) for x in each(jnp.arange(self.ensemble)))
        if state.spec.states is not None:
            return errors(1 - row(guess, step.next_obs), reward, step)
        return errors(distance(state.spec, guess, step.next_obs), reward, step)

    def _rescaled(self, spec: Spec, part: Ensemble, obs: Array, target: Array) -> Ensemble:
        """The part with one more example in its scales, which look about as far back as replay."""
        examples = tick(part.examples)
        rate = 1 / jnp.minimum(examples, self.capacity).astype(float)
        inputs, targets = part.inputs.add(obs.ravel(), rate), part.targets.add(target, rate)
        return Ensemble(part.members, inputs, targets, examples)

    def _descend(
        self, spec: Spec, part: Ensemble, loss: Callable[..., Array], batches: Transition
    ) -> Ensemble:
        """One gradient step for each member, on its own batch."""

        def descend(member: Weights, batch: Transition) -> Weights:
            def one(w: Tree, step: Transition) -> Array:
                return loss(member.function(w, _encode(spec, part, step.obs, step.action)), step)

            slope = jax.grad(lambda w: jax.vmap(one, (None, 0))(w, batch).mean())(member.w)
            return member.step(self.optimizer, self.alpha, -jnp.ones(()), Dense(tree=slope))[0]

        return part._replace(members=jax.vmap(descend)(part.members, batches))


def _change(step: Transition) -> Array:
    return jnp.ravel(step.next_obs - step.obs).astype(float)


def _encode(spec: Spec, part: Ensemble, obs: Array, action: Array) -> Array:
    if spec.states is None:
        x = jnp.clip(part.inputs.standardize(jnp.ravel(obs)), -FURTHEST, FURTHEST)
    else:
        x = jax.nn.one_hot(obs, spec.states)
    return jnp.concatenate([x, _encode_action(spec, action)])


def _encode_action(spec: Spec, action: Array) -> Array:
    if spec.continuous:
        return _clip(jnp.ravel(action), spec.action_low, spec.action_high)
    return jax.nn.one_hot(action, spec.actions)


def _clip(x: Array, *bounds: Any) -> Array:
    return jnp.clip(x, *(bound and jnp.asarray(bound, float) for bound in bounds))
