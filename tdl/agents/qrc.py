"""QRC(λ): Q(λ) with a learned gradient correction."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from tdl.agents.td_lambda import QLambda
from tdl.core import Array, Info, Scalar, Spec, Transition, all_finite, checks, field
from tdl.core.sums import Residual
from tdl.gradients import Dense, weighted_sum
from tdl.rules import (
    Point,
    ScalarOrSchedule,
    ValueState,
    Weights,
    alpha_field,
    evaluate,
    td_info,
)


class QRCState(ValueState):
    trajectory: ClassVar[tuple[str, ...]] = ("z_h",)

    correction: Weights  # θ
    z_h: Array  # already decayed


class QRCLambda(QLambda):
    """QRC(λ) (Elelimy et al., 2025). A second function h(s, a; θ), like q, estimates the error.

        z_w ← γλ z_w + ∇q,    z_θ ← γλ z_θ + ∇h,    z_h ← γλ z_h + h
        w ← w + α (δ z_w − h ∇q − z_h ∇δ)
        θ ← θ + α_h (δ z_θ − h ∇h − β θ)

    δ is Q(λ)'s, and ∇δ includes its bootstrap. `cut` applies to all three traces. The optimiser is
    given each bracket as its direction, with an error of 1.

    Attributes:
        correction_alpha: α_h, or a schedule.
        beta: β, which pulls θ towards 0. With 0 this is QC(λ).
    """

    correction_alpha: ScalarOrSchedule = alpha_field(0.01)
    beta: Scalar = field(default=1.0, check=checks.non_negative)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("accumulating")("QRCLambda's trace", self.trace)

    def init(self, key: Array, spec: Spec) -> QRCState:
        state: Any = self.init_state(
            QRCState, key, spec, trace=False, correction=None, z_h=jnp.zeros(())
        )
        # A linear h has q's features, whereas a network has first weights of its own.
        h = self.init_weights(
            key if self.value.linear else jax.random.fold_in(key, 1), spec, trace=False
        )
        # Every update touches all the weights, so the traces are plain arrays, never lazy ones.
        zeros = jax.tree.map(jnp.zeros_like, h.w)
        residual = Residual.of(h.w, self.correction_alpha)
        h = h.replace(w=zeros if self.value.linear else h.w, z=zeros, residual=residual)
        return state.replace(weights=state.weights.replace(z=zeros), correction=h)

    def update(self, state: QRCState, step: Transition, key: Array) -> tuple[QRCState, Info]:  # type: ignore[override]
        (delta, q), here = self.td_error(state, step), self.here(step)
        best = Point(step.next_obs, self.predict(state, step.next_obs).argmax())
        w, theta = state.weights, state.correction
        h, grad_h = theta.read(here), theta.gradient(here)
        grad_q, grad_q_next = w.gradient(here), w.gradient(best)

        c = self.trace_coefficient(state, step)
        w, theta = w.decay(c).mark(grad_q), theta.decay(c).mark(grad_h)
        z_w, z_theta, z_h = Dense(tree=w.z), Dense(tree=theta.z), c * state.z_h + h

        # With ∇δ = γ ∇q′ − ∇q, the terms in ∇q are gathered.
        dw = weighted_sum((delta, z_w), (z_h - h, grad_q), (-z_h * step.discount, grad_q_next))
        dtheta = weighted_sum((delta, z_theta), (-self.beta, Dense(tree=theta.w)), (-h, grad_h))
        one, alpha_h = jnp.ones(()), evaluate(self.correction_alpha, state.steps)
        w, alpha = w.step(self.optimizer, self.step_size(state), one, along=dw)
        theta, _ = theta.step(self.optimizer, alpha_h, one, along=dtheta)

        decay = self.decay_factor(state, step)
        state = state.advance(
            weights=w.decay(decay), correction=theta.decay(decay), z_h=decay * z_h
        )
        return state, td_info(delta, q, alpha)

    def is_finite(self, state: QRCState, obs: Array) -> Array:  # type: ignore[override]
        return all_finite((state.weights.w, state.correction.w))
