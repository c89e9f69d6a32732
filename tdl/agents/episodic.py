"""What the agents that store whole episodes share, and the simplest of them: Monte Carlo."""

from collections.abc import Callable
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax.numpy as jnp

from tdl._jax.buffers import Buffer, repeat, scan_back
from tdl.core import Array, Info, Spec, Transition, checks, field
from tdl.rules import OnPairs, Point, ValueAgent, ValueState, Weights, td_info

DEFAULT_CAPACITY = 10_000


class Visit(NamedTuple):
    """Step t of an episode."""

    here: Point  # S_t
    reward: Array  # R_{t+1}
    discount: Array  # γ_{t+1}
    there: Point  # S_{t+1}


class EpisodicState(ValueState):
    trajectory: ClassVar[tuple[str, ...]] = ("episode",)

    episode: Buffer  # of Visit


State = TypeVar("State", bound=EpisodicState)


class EpisodicAgent(ValueAgent[State], Generic[State]):
    """An agent that stores the current episode.

    An episode longer than `capacity` raises where that can be seen, and under `jit` makes the
    estimates NaN: no step is dropped silently.

    Attributes:
        capacity: The most steps in an episode. None is the spec's time limit, or else 10,000.
    """

    needs_episode_ends: ClassVar[bool] = True

    capacity: int | None = field(default=None, static=True, check=checks.optional(checks.count))

    def init(self, key: Array, spec: Spec) -> State:
        return self.init_state(EpisodicState, key, spec, trace=False, episode=self._no_visits(spec))

    def _no_visits(self, spec: Spec) -> Buffer:
        point, zero = self.blank_point(spec), jnp.zeros(())
        return Buffer.empty(episode_capacity(self.capacity, spec), Visit(point, zero, zero, point))

    def observe(self, state: State, step: Transition, key: Array) -> tuple[State, Info]:
        info = td_info(*self.td_error(state, step), self.step_size(state))
        visit = Visit(self.here(step), step.reward, step.discount, self.there(step))
        return state.advance(episode=state.episode.push(visit)), info

    def owes_episode_work(self, state: State) -> Array:
        return state.episode.length > 0

    def _sweep_forward(
        self, state: State, weights: Weights, target: Callable[[Array, Weights], Array]
    ) -> Weights:
        """For t = 0..T−1 in turn, w ← w + α (target(t, w) − v(S_t)) ∇v(S_t)."""
        episode = state.episode
        alpha = self.step_size(state) * episode.poison

        def update(t: Array, weights: Weights) -> Weights:
            return self.move(weights, alpha, episode[t].here, target(t, weights))

        return repeat(0, episode.length, update, weights)


class MonteCarlo(EpisodicAgent[EpisodicState]):
    """Every-visit gradient Monte Carlo (Sutton & Barto, 2018, section 9.3).

        G_t = R_{t+1} + γ_{t+1} G_{t+1}
        w ← w + α (G_t − v(S_t)) ∇v(S_t), for t = 0..T−1 once the episode has ended

    If a time limit ended it, G_T is v(S_T) under the latest weights.
    """

    def end_episode(self, state: EpisodicState) -> EpisodicState:
        episode = state.episode
        returns, final = returns_to_go(episode), episode[episode.length - 1].there

        def target(t: Array, weights: Weights) -> Array:
            rewards, discount = returns(t)
            return rewards + discount * weights.read(final)

        weights = self._sweep_forward(state, state.weights, target)
        return state.replace(weights=weights, episode=episode.cleared())


class MonteCarloControl(OnPairs, MonteCarlo):
    """Every-visit Monte Carlo on action values (Sutton & Barto, 2018, section 5.4)."""


def returns_to_go(episode: Buffer) -> Callable[[Array], tuple[Array, Array]]:
    """t ↦ (r, d), where G_t = r + d · G_T, for a buffer of `Visit`s."""

    def back(t: Array, later: tuple[Array, Array]) -> tuple[Array, Array]:
        visit, (rewards, discount) = episode[t], later
        return visit.reward + visit.discount * rewards, visit.discount * discount

    return scan_back(episode.length, episode.capacity, back, (jnp.zeros(()), jnp.ones(())))


def episode_capacity(capacity: int | None, spec: Spec) -> int:
    """How many steps an episode's buffer holds, given the user's `capacity`."""
    if capacity is not None and spec.time_limit is not None and capacity < spec.time_limit:
        raise ValueError(f"capacity={capacity} is less than the time limit of {spec.time_limit}")
    return capacity or spec.time_limit or DEFAULT_CAPACITY
