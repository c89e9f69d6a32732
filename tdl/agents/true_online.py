"""True online TD(λ) and Sarsa(λ)."""

from typing import ClassVar

import jax.numpy as jnp

from tdl import traces
from tdl.core import Array, Info, Spec, Transition
from tdl.rules import (
    OnPairs,
    ScalarOrFunction,
    ValueAgent,
    ValueState,
    decay_factor,
    lam_field,
    td_info,
)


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

    lam: ScalarOrFunction = lam_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_linear("its dutch trace matches the λ-return only if gradients are constant")
        self.require_sgd()

    def init(self, key: Array, spec: Spec) -> TrueOnlineState:
        return self.init_state(TrueOnlineState, key, spec, v_old=jnp.zeros(()))

    def update(
        self, state: TrueOnlineState, step: Transition, key: Array
    ) -> tuple[TrueOnlineState, Info]:
        alpha, weights = self.step_size(state), state.weights
        delta, v = self.td_error(state, step)
        v_next = self.bootstrap(state, step)
        x = weights.gradient(self.here(step))
        weights = weights.mark(x, traces.dutch, alpha)
        weights, _ = weights.step(self.optimizer, alpha, state.v_old - v, along=x)
        weights, _ = weights.step(self.optimizer, 1, delta + v - state.v_old)
        weights = weights.decay(decay_factor(step, self.lam))
        v_old = jnp.where(step.last, 0, v_next)
        return state.advance(weights=weights, v_old=v_old), td_info(delta, v, alpha)


class TrueOnlineSarsa(OnPairs, TrueOnlineTD):
    """True online Sarsa(λ) (Sutton & Barto, 2018, section 12.7), for linear functions."""
