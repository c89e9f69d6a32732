"""The backward view: TD(λ), and the rules for action values that differ from it by a term."""

from typing import ClassVar

import jax.numpy as jnp

from tdl import traces
from tdl._jax.indexing import take
from tdl.core import Array, Info, Scalar, Target, Transition, checks, field
from tdl.policies import Policy, greedy
from tdl.rules import (
    OnPairs,
    Point,
    ScalarOrFunction,
    ValueAgent,
    ValueState,
    Weights,
    decay_factor,
    lam_field,
    td_info,
)


class TDLambda(ValueAgent[ValueState]):
    """Semi-gradient TD(λ) (Sutton & Barto, 2018, section 12.2).

        δ_t = R_{t+1} + γ_{t+1} v(S_{t+1}) − v(S_t)
        z_t = γ_t λ_t z_{t−1} + ∇v(S_t)
        w ← w + α δ_t z_t

    Attributes:
        lam: λ, or a function of the observation.
        trace: "accumulating" or "replacing", and for action values "clearing". See `tdl.traces`.
    """

    lam: ScalarOrFunction = lam_field()
    trace: str = field(default="accumulating", static=True, check=checks.one_of(*traces.KINDS))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trace != "accumulating":
            self.require_linear(f"a {self.trace} trace is defined by the features that are active")
        if self.trace == "clearing" and not self.action_values:
            raise ValueError("a clearing trace clears other actions, so it needs action values")

    def update(self, state: ValueState, step: Transition, key: Array) -> tuple[ValueState, Info]:
        delta, v = self.td_error(state, step)
        weights = self.marked(state, step)
        weights, alpha = weights.step(self.optimizer, self.step_size(state), delta)
        weights = weights.decay(self.decay_factor(state, step))
        return state.advance(weights=weights), td_info(delta, v, alpha)

    def marked(self, state: ValueState, step: Transition) -> Weights:
        """The weights with this step's trace: z ← c_t z + ∇v(S_t)."""
        weights = state.weights.decay(self.trace_coefficient(state, step))
        return weights.mark(weights.gradient(self.here(step)), traces.KINDS[self.trace])

    def trace_coefficient(self, state: ValueState, step: Transition) -> Scalar:
        """c_t, the share of the earlier trace that A_t lets through. On-policy it is 1."""
        return 1

    def decay_factor(self, state: ValueState, step: Transition) -> Array:
        """The share of the trace that outlasts the step."""
        return decay_factor(step, self.lam)


class SarsaLambda(OnPairs, TDLambda):
    """Sarsa(λ) (Sutton & Barto, 2018, section 12.7). λ = 0 is Sarsa.

        δ_t = R_{t+1} + γ_{t+1} q(S_{t+1}, A_{t+1}) − q(S_t, A_t)
        z_t = γ_t λ_t z_{t−1} + ∇q(S_t, A_t)
        w ← w + α δ_t z_t

    `trace` is "accumulating", "replacing", or "clearing", which also zeroes the other actions'.
    """


class ExpectedSarsaLambda(SarsaLambda):
    """On-policy Expected Sarsa(λ) (Sutton & Barto, 2018, section 12.9, with ρ = 1).

        δ_t = R_{t+1} + γ_{t+1} Σ_a π(a | S_{t+1}) q(S_{t+1}, a) − q(S_t, A_t)

    The trace is Sarsa(λ)'s.
    """

    needs_next_action: ClassVar[bool] = False

    def bootstrap(self, state: ValueState, step: Transition) -> Array:
        return self.expected_value(self.policy, state, step.next_obs)

    def expected_value(self, pi: Policy, state: ValueState, obs: Array) -> Array:
        """Σ_a π(a | obs) q(obs, a)."""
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

    def bootstrap(self, state: ValueState, step: Transition) -> Array:
        return self.predict(state, step.next_obs).max()

    def trace_coefficient(self, state: ValueState, step: Transition) -> Scalar:
        return self.is_greedy(state, self.here(step)) if self.cut == "watkins" else 1

    def decay_factor(self, state: ValueState, step: Transition) -> Array:
        if self.cut == "watkins":
            return super().decay_factor(state, step)
        judged = self.there(step) if self.cut == "ahead" else self.here(step)
        return super().decay_factor(state, step) * self.is_greedy(state, judged)

    def is_greedy(self, state: ValueState, at: Point) -> Array:
        """Whether the action has the highest value, or ties for it."""
        return take(greedy(self.predict(state, at.obs)), at.action)
