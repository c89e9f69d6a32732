"""Action values. Each agent is a state-value agent's rule, applied to pairs (S, A).

With a `Fixed` policy they predict q_π. With one that follows the values, they improve it.
"""

from typing import Any, ClassVar

import jax.numpy as jnp

from tdl._jax.indexing import take
from tdl.agents.base import ValueState, policy_field
from tdl.agents.episodic import MonteCarlo
from tdl.agents.lambda_return import OfflineLambdaReturn, OnlineLambdaReturn
from tdl.agents.n_step import NStepTD
from tdl.agents.td_lambda import TDLambda, TrueOnlineTD
from tdl.core import Array, Struct, Target, Transition, checks, field
from tdl.policies import EpsilonGreedy, Policy, greedy
from tdl.rules.weights import Point, Weights


class OnPairs(Struct):
    """Turns a `ValueAgent`'s v(S_t) into q(S_t, A_t), and v(S_{t+1}) into q(S_{t+1}, A_{t+1})."""

    action_values: ClassVar[bool] = True
    needs_next_action: ClassVar[bool] = True

    policy: Policy = policy_field(EpsilonGreedy())


class SarsaLambda(OnPairs, TDLambda):
    """Sarsa(λ) (Sutton & Barto, 2018, section 12.7). λ = 0 is Sarsa.

        δ_t = R_{t+1} + γ_{t+1} q(S_{t+1}, A_{t+1}) − q(S_t, A_t)
        z_t = γ_t λ_t z_{t−1} + ∇q(S_t, A_t)
        w ← w + α δ_t z_t

    `trace` is "accumulating", "replacing", or "clearing", which also zeroes the other actions'.
    """


class TrueOnlineSarsa(OnPairs, TrueOnlineTD):
    """True online Sarsa(λ) (Sutton & Barto, 2018, section 12.7), for linear functions."""


class NStepSarsa(OnPairs, NStepTD):
    """n-step Sarsa (Sutton & Barto, 2018, sections 7.2 and 10.2)."""


class OfflineSarsaLambda(OnPairs, OfflineLambdaReturn):
    """The offline λ-return algorithm on action values (Sutton & Barto, 2018, equation 12.15)."""


class OnlineSarsaLambda(OnPairs, OnlineLambdaReturn):
    """The online λ-return algorithm on action values, whose weights `TrueOnlineSarsa` has."""


class MonteCarloControl(OnPairs, MonteCarlo):
    """Every-visit Monte Carlo on action values (Sutton & Barto, 2018, section 5.4)."""


class ExpectedSarsaLambda(SarsaLambda):
    """On-policy Expected Sarsa(λ) (Sutton & Barto, 2018, section 12.9, with ρ = 1).

        δ_t = R_{t+1} + γ_{t+1} Σ_a π(a | S_{t+1}) q(S_{t+1}, a) − q(S_t, A_t)

    The trace is Sarsa(λ)'s.
    """

    needs_next_action: ClassVar[bool] = False

    def _bootstrap(self, state: ValueState, step: Transition) -> Array:
        return self._expectation(self.policy, state, step.next_obs)

    def _expectation(self, pi: Policy, state: ValueState, obs: Array) -> Array:
        q = self.predict(state, obs)
        return jnp.sum(pi.probabilities(state.spec, obs, q, state.steps) * q)


class QLambda(SarsaLambda):
    """Watkins's Q(λ) (Sutton & Barto, 2018, section 12.10). λ = 0 is Q-learning.

        δ_t = R_{t+1} + γ_{t+1} max_a q(S_{t+1}, a) − q(S_t, A_t)
        z_t = γ_t λ_t z_{t−1} + ∇q(S_t, A_t) if A_t is greedy or tied, and otherwise ∇q(S_t, A_t)

    It estimates q_* whatever its policy, which only decides how it behaves.

    Attributes:
        cut: When exploring clears the trace. "watkins" is as above. "ahead" is the same, but with
            A_t chosen and judged before the previous update. "late" clears it only after the update
            on A_t, as the 2024 streaming code does, so that this error reaches earlier pairs.
    """

    cut: str = field(
        default="watkins", static=True, check=checks.one_of("watkins", "ahead", "late")
    )

    @property
    def needs_next_action(self) -> bool:  # type: ignore[override]
        return self.cut == "ahead"

    @property
    def target(self) -> Target:
        return Target(optimal=True)

    def _bootstrap(self, state: ValueState, step: Transition) -> Array:
        return self.predict(state, step.next_obs).max()

    def _cut(self, state: ValueState, step: Transition) -> Weights:
        return state.weights.decay(self._kept(state, step))

    def _kept(self, state: ValueState, step: Transition) -> Any:
        return self._is_greedy(state, self._here(step)) if self.cut == "watkins" else 1

    def _fade(self, state: ValueState, step: Transition) -> Array:
        if self.cut == "watkins":
            return super()._fade(state, step)
        judged = self._there(step) if self.cut == "ahead" else self._here(step)
        return super()._fade(state, step) * self._is_greedy(state, judged)

    def _is_greedy(self, state: ValueState, at: Point) -> Array:
        return take(greedy(self.predict(state, at.obs)), at.action)
