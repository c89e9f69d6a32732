"""The backward view: TD(λ) and true online TD(λ)."""

from typing import Any, ClassVar

import jax.numpy as jnp

from tdl import traces
from tdl.agents.base import ValueAgent, ValueState, fade, lam_field, report, tick
from tdl.core import Array, Info, Scalar, Spec, Transition, checks, field
from tdl.rules.weights import Weights


class TDLambda(ValueAgent[ValueState]):
    """Semi-gradient TD(λ) (Sutton & Barto, 2018, section 12.2).

        δ_t = R_{t+1} + γ_{t+1} v(S_{t+1}) − v(S_t)
        z_t = γ_t λ_t z_{t−1} + ∇v(S_t)
        w ← w + α δ_t z_t

    Attributes:
        lam: λ, or a function of the observation.
        trace: "accumulating" or "replacing", and for action values "clearing". See `tdl.traces`.
    """

    lam: Scalar | Any = lam_field()
    trace: str = field(default="accumulating", static=True, check=checks.one_of(*traces.KINDS))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trace != "accumulating":
            self._need_linear(f"a {self.trace} trace is defined by the features that are active")
        if self.trace == "clearing" and not self.action_values:
            raise ValueError("a clearing trace clears other actions, so it needs action values")

    def init(self, key: Array, spec: Spec) -> ValueState:
        return ValueState(**self._init(key, spec, trace=True))

    def update(self, state: ValueState, step: Transition, key: Array) -> tuple[ValueState, Info]:
        delta, v = self._td_error(state, step)
        weights = self._cut(state, step)
        weights = weights.mark(weights.gradient(self._here(step)), traces.KINDS[self.trace])
        weights, alpha = weights.step(self.optimizer, self._alpha(state), delta)
        weights = weights.decay(self._fade(state, step))
        return state.replace(weights=weights, steps=tick(state.steps)), report(delta, v, alpha)

    def _cut(self, state: ValueState, step: Transition) -> Weights:
        """The weights, with as much of the trace as A_t lets through. On-policy that is all."""
        return state.weights

    def _fade(self, state: ValueState, step: Transition) -> Array:
        """The share of the trace that outlasts the step."""
        return fade(step, self.lam)


class TrueOnlineState(ValueState):
    trajectory: ClassVar[tuple[str, ...]] = ("v_old",)

    v_old: Array  # v(S_t) under the weights that the previous step began with


class TrueOnlineTD(ValueAgent[TrueOnlineState]):
    """True online TD(λ) (Sutton & Barto, 2018, section 12.5), for linear functions.

    It has the weights of the online λ-return algorithm after every step, at O(d) a step.

        z_t = γ_t λ_t z_{t−1} + α_t (1 − γ_t λ_t z_{t−1}ᵀx_t) x_t
        w ← w + (δ_t + V − V_old) z_t − α_t (V − V_old) x_t

    The book's trace is this one divided by α. This form stays exact when α follows a schedule.

    Attributes:
        lam: λ, or a function of the observation.
    """

    lam: Scalar | Any = lam_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need_linear("its dutch trace matches the λ-return only if gradients are constant")
        self._need_sgd()

    def init(self, key: Array, spec: Spec) -> TrueOnlineState:
        return TrueOnlineState(**self._init(key, spec, trace=True), v_old=jnp.zeros(()))

    def update(
        self, state: TrueOnlineState, step: Transition, key: Array
    ) -> tuple[TrueOnlineState, Info]:
        alpha, weights = self._alpha(state), state.weights
        delta, v = self._td_error(state, step)
        v_next = self._bootstrap(state, step)
        x = weights.gradient(self._here(step))
        weights = weights.mark(x, traces.dutch, alpha)
        weights, _ = weights.step(self.optimizer, alpha, state.v_old - v, along=x)
        weights, _ = weights.step(self.optimizer, 1, delta + v - state.v_old)
        weights = weights.decay(fade(step, self.lam))
        v_old = jnp.where(step.last, 0, v_next)
        state = state.replace(weights=weights, v_old=v_old, steps=tick(state.steps))
        return state, report(delta, v, alpha)
