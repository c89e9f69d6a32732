"""The forward view: the offline and the online λ-return algorithms."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from tdl import returns
from tdl._jax.buffers import Buffer, repeat, scan_back
from tdl.agents.episodic import EpisodicAgent, EpisodicState, Visit
from tdl.core import Array, Info, Spec, Transition
from tdl.rules import OnPairs, ScalarOrFunction, Weights, evaluate, lam_field

BLOCK = 4
"""Steps between the stored tails of a linear λ-return. It trades memory for time."""


def back_up(visit: Visit, lam: Any, v_next: Array, g_next: Array) -> Array:
    """G_t^λ, from step t, v(S_{t+1}) and G_{t+1}^λ."""
    return returns.back_up(
        visit.reward, visit.discount, evaluate(lam, visit.there.obs), v_next, g_next
    )


class OfflineLambdaReturn(EpisodicAgent[EpisodicState]):
    """The offline λ-return algorithm (Sutton & Barto, 2018, section 12.1).

        w ← w + α (G_t^λ − v(S_t)) ∇v(S_t), for t = 0..T−1 once the episode has ended

    Each G_t^λ uses the weights as already updated, which is what gives the book's Figure 12.3.
    That costs O(T·d) an episode for tables and linear functions, and O(T²·d) for others.

    Attributes:
        lam: λ, or a function of the observation.
    """

    lam: ScalarOrFunction = lam_field()

    def end_episode(self, state: EpisodicState) -> EpisodicState:
        episode = state.episode
        tail = self._linear_tail(state) if self.value.linear else self._final_tail(state)

        def target(t: Array, weights: Weights) -> Array:
            horizon, g = tail(t, weights)

            def back(i: Array, g: Array) -> Array:
                visit = episode[horizon - 1 - i]
                return back_up(visit, self.lam, weights.read(visit.there), g)

            return repeat(0, horizon - t, back, g)

        weights = self._sweep_forward(state, state.weights, target)
        return state.replace(weights=weights, episode=episode.cleared())

    def _final_tail(self, state: EpisodicState) -> Callable[..., tuple[Array, Array]]:
        """(t, w) ↦ (T, G_T^λ), where G_T^λ = v(S_T)."""
        length = state.episode.length
        return lambda t, weights: (length, weights.read(state.episode[length - 1].there))

    def _linear_tail(self, state: EpisodicState) -> Callable[..., tuple[Array, Array]]:
        """(t, w) ↦ (h, G_h^λ), where h is the end of t's block.

        G_h^λ = b_h + u_hᵀw is affine in w, and b and u do not depend on w, so one backward pass
        serves all the updates:

            b_t = R_{t+1} + γλ b_{t+1},  u_t = γ (1 − λ) x_{t+1} + γλ u_{t+1},  b_T = 0,  u_T = x_T
        """
        episode, weights = state.episode, state.weights

        def end_of(block: Array) -> Array:
            return jnp.minimum((block + 1) * BLOCK, episode.length)

        def back_one_block(block: Array, later: tuple[Array, Array]) -> tuple[Array, Array]:
            first, stop = end_of(block), end_of(block + 1)

            def back(i: Array, later: tuple[Array, Array]) -> tuple[Array, Array]:
                visit, (b, u) = episode[stop - 1 - i], later
                keep = visit.discount * evaluate(self.lam, visit.there.obs)
                u = weights.gradient(visit.there).add_to(keep * u, visit.discount - keep)
                return visit.reward + keep * b, u

            return repeat(0, stop - first, back, later)

        final = weights.gradient(episode[episode.length - 1].there).dense(weights.w)
        last_block, most = (episode.length - 1) // BLOCK, episode.capacity // BLOCK
        tails = scan_back(last_block, most, back_one_block, (jnp.zeros(()), final))

        def tail(t: Array, weights: Weights) -> tuple[Array, Array]:
            b, u = tails(t // BLOCK)
            return end_of(t // BLOCK), b + jnp.sum(u * weights.w)

        return tail


class OnlineLambdaState(EpisodicState):
    trajectory: ClassVar[tuple[str, ...]] = ("episode", "bootstraps", "first")

    bootstraps: Buffer  # v(S_{k+1}) under the weights that horizon k ended with
    first: Weights  # the weights that the episode began with


class OnlineLambdaReturn(EpisodicAgent[OnlineLambdaState]):
    """The online λ-return algorithm (Sutton & Barto, 2018, section 12.4).

    At each horizon h it returns to the episode's first weights, and redoes every update so far:

        w ← w + α (G_{t:h}^λ − v(S_t)) ∇v(S_t), for t = 0..h−1

    That costs O(T²) updates an episode. For linear functions `TrueOnlineTD` gives the same weights.

    Attributes:
        lam: λ, or a function of the observation.
    """

    lam: ScalarOrFunction = lam_field()

    def init(self, key: Array, spec: Spec) -> OnlineLambdaState:
        state = super().init(key, spec)
        bootstraps = Buffer.empty(state.episode.capacity, jnp.zeros(()))
        return OnlineLambdaState(**state.settings(), bootstraps=bootstraps, first=state.weights)

    def observe(
        self, state: OnlineLambdaState, step: Transition, key: Array
    ) -> tuple[OnlineLambdaState, Info]:
        begins = state.episode.length == 0
        first = jax.tree.map(lambda x, y: jnp.where(begins, x, y), state.weights, state.first)
        v_next = self.bootstrap(state, step)
        bootstraps = state.bootstraps.push(v_next)
        state, info = super().observe(state, step, key)
        episode = state.episode

        def back(t: Array, g_next: Array) -> Array:
            return back_up(episode[t], self.lam, bootstraps[t], g_next)

        targets = scan_back(episode.length, episode.capacity, back, v_next)
        weights = self._sweep_forward(state, first, lambda t, _: targets(t))
        return state.replace(weights=weights, bootstraps=bootstraps, first=first), info

    def end_episode(self, state: OnlineLambdaState) -> OnlineLambdaState:
        return state.replace(episode=state.episode.cleared(), bootstraps=state.bootstraps.cleared())


class OfflineSarsaLambda(OnPairs, OfflineLambdaReturn):
    """The offline λ-return algorithm on action values (Sutton & Barto, 2018, equation 12.15)."""


class OnlineSarsaLambda(OnPairs, OnlineLambdaReturn):
    """The online λ-return algorithm on action values, whose weights `TrueOnlineSarsa` has."""
