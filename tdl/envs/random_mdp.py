"""Finite MDPs that are drawn anew for each seed."""

import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from tdl._jax.indexing import take
from tdl.core import Array, Env, FiniteModel, Outcome, Scalar, Spec, checks, field, memory, random
from tdl.exact.chains import check_size
from tdl.features.subsets import subsets

UNDRAWN = "RandomMDP is a family of problems: draw one with tdl.problem(env, key)"


class RandomMDP(Env[Array]):
    """A family of MDPs. `tdl.problem(env, key)` is the member that a run with that key faces.

    Each state and action has its own successors, with probabilities uniform on the simplex, and a
    mean reward from N(0, 1). Episodes start anywhere, and every state can reach every other.

    Attributes:
        branching: How many successors each state and action has. None is all the states.
        termination: The probability that a step ends the episode. 0 makes a continuing task.
        reward_noise: The standard deviation of the Gaussian noise on each reward.
        time_limit: None is no limit for a continuing task, and otherwise a length that about 1
            episode in 10¹⁶ exceeds.
    """

    states: int = field(default=10, static=True, check=checks.count)
    actions: int = field(default=2, static=True, check=checks.count)
    branching: int | None = field(default=None, static=True, check=checks.optional(checks.count))
    termination: float = field(default=0.1, static=True, check=checks.fraction)
    reward_noise: Scalar = field(default=0.0, check=checks.non_negative)
    gamma: Scalar = field(default=0.9, check=checks.fraction)
    time_limit: int | None = field(default=None, static=True, check=checks.optional(checks.count))

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.branching or 0) > self.states:
            raise ValueError(f"branching is {self.branching}, but there are {self.states} states")
        size = 12 * self.states * self.actions * (self.branching or self.states)
        what = f"a RandomMDP of {self.states:,} states and {self.actions:,} actions"
        memory.require(size, what, "use fewer, or a smaller branching=")

    @property
    def spec(self) -> Spec:
        limit = math.ceil(min(37 / self.termination, 2**31 - 1)) if self.termination else None
        return Spec(
            states=self.states,
            actions=self.actions,
            branching=self.branching or self.states,
            time_limit=self.time_limit or limit,
        )

    def draw(self, key: Array) -> "DrawnMDP":
        successors, weights, rewards = _tables(key, self.states, self.actions, self.branching)
        return DrawnMDP(
            successors=successors,
            weights=weights,
            rewards=rewards,
            termination=self.termination,
            reward_noise=self.reward_noise,
            gamma=self.gamma,
            time_limit=self.spec.time_limit,
        )

    def reset(self, key: Array) -> NoReturn:
        raise ValueError(UNDRAWN)

    def model(self) -> NoReturn:
        raise ValueError(UNDRAWN)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _tables(key: Array, states: int, actions: int, branching: int | None) -> tuple[Any, ...]:
    keys, pairs, successors = jax.random.split(key, 3), (states, actions), None
    if branching not in (None, states):
        successors = subsets(keys[0], pairs, branching or states, states)
        # Turn action 0's set until it holds the next state, so that a ring joins all the states.
        turn = jnp.arange(1, states + 1, dtype=jnp.int32) - successors[:, 0, 0]
        successors = successors.at[:, 0].add(turn[:, None]) % states
    # Exponential weights give uniform probabilities. The offset keeps each above 0.
    weights = -jnp.log(random.uniform(keys[1], (*pairs, branching or states)) + 2.0**-24)
    return successors, weights, jax.random.normal(keys[2], pairs, jnp.float32)


class DrawnMDP(Env[Array]):
    """One member of a `RandomMDP` family, with K successors for each state and action."""

    successors: Array | None  # [S, A, K], or None if they are all the states in order
    weights: Array  # [S, A, K], in proportion to the probabilities
    rewards: Array  # [S, A]
    termination: float = field(static=True, check=checks.fraction)
    reward_noise: Scalar = field(check=checks.non_negative)
    time_limit: int | None = field(static=True, check=checks.optional(checks.count))

    @property
    def spec(self) -> Spec:
        states, actions, branching = self.weights.shape[-3:]
        return Spec(states=states, actions=actions, branching=branching, time_limit=self.time_limit)

    def reset(self, key: Array) -> tuple[Array, Array]:
        state = random.below(random.uniform(key), self.spec.states)
        return state, state

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        u = random.uniform(key, (3,))
        after = random.pick(u[0], take(self.weights, (state, action)))
        if self.successors is not None:
            after = take(self.successors, (state, action, after))
        # u is a multiple of 2⁻²³ in [0, 1), so this is symmetric and never reaches ±1.
        noise = math.sqrt(2) * jax.lax.erf_inv(2 * u[1] - 1 + 2.0**-23)
        reward = take(self.rewards, (state, action)).astype(float) + self.reward_noise * noise
        return after, Outcome(after, reward, terminal=u[2] < self.termination)

    def model(self) -> FiniteModel:
        check_size(self.spec)
        weights, states = np.asarray(self.weights, float), len(self.rewards)
        successors = np.arange(states) if self.successors is None else np.asarray(self.successors)
        return FiniteModel(
            successors=np.broadcast_to(successors, weights.shape),
            probabilities=(1 - self.termination) * weights / weights.sum(-1, keepdims=True),
            rewards=np.asarray(self.rewards, float),
            start=np.full(states, 1 / states),
            terminal=np.zeros(states, bool),
            gamma=float(self.gamma),
        )
