"""QRC(λ): Q(λ) with a learned gradient correction."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from tdl.agents.base import ValueState, alpha_field, report, tick
from tdl.agents.control import QLambda
from tdl.core import Array, Info, Scalar, Spec, Transition, all_finite, checks, field
from tdl.core.sums import Residual
from tdl.gradients import Dense
from tdl.rules.weights import Point, Weights
from tdl.schedules import evaluate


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

    correction_alpha: Scalar | Any = alpha_field(0.01)
    beta: Scalar = field(default=1.0, check=checks.non_negative)

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("accumulating")("QRCLambda's trace", self.trace)

    def init(self, key: Array, spec: Spec) -> QRCState:
        fields = self._init(key, spec, trace=False)
        # A linear h has q's features, whereas a network has first weights of its own.
        own = key if self.value.linear else jax.random.fold_in(key, 1)
        h = self._init(own, spec, trace=False)["weights"]
        if self.value.linear:
            h = h.replace(w=jnp.zeros_like(h.w))
        h = h.replace(residual=Residual.of(h.w, self.correction_alpha))
        # Every update touches all the weights, so the traces are plain arrays, never lazy ones.
        z = jax.tree.map(jnp.zeros_like, h.w)
        fields["weights"] = fields["weights"].replace(z=z)
        return QRCState(**fields, correction=h.replace(z=z), z_h=jnp.zeros(()))

    def update(self, state: QRCState, step: Transition, key: Array) -> tuple[QRCState, Info]:  # type: ignore[override]
        delta, q = self._td_error(state, step)
        here, kept = self._here(step), self._kept(state, step)
        main, second = state.weights, state.correction
        best = Point(step.next_obs, self.predict(state, step.next_obs).argmax())
        h, grad_q, grad_h = second.read(here), main.gradient(here), second.gradient(here)
        main, second = main.decay(kept).mark(grad_q), second.decay(kept).mark(grad_h)
        z_h = kept * state.z_h + h

        dw = grad_q.add_to(jax.tree.map(lambda z: delta * z, main.z), z_h - h)
        dw = main.gradient(best).add_to(dw, -z_h * step.discount)
        dtheta = jax.tree.map(lambda z, theta: delta * z - self.beta * theta, second.z, second.w)
        dtheta = grad_h.add_to(dtheta, -h)
        one, alpha_h = jnp.ones(()), evaluate(self.correction_alpha, state.steps)
        main, alpha = main.step(self.optimizer, self._alpha(state), one, Dense(tree=dw))
        second, _ = second.step(self.optimizer, alpha_h, one, Dense(tree=dtheta))

        decay = self._fade(state, step)
        return state.replace(
            weights=main.decay(decay),
            correction=second.decay(decay),
            z_h=decay * z_h,
            steps=tick(state.steps),
        ), report(delta, q, alpha)

    def is_finite(self, state: QRCState, obs: Array) -> Array:  # type: ignore[override]
        return all_finite((state.weights.w, state.correction.w))
