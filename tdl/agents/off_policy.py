"""Learning about a target policy π from the actions of a behaviour policy b."""

from typing import ClassVar

import jax.numpy as jnp

from tdl.agents.base import OffPolicy
from tdl.agents.td_lambda import ExpectedSarsaLambda, TDLambda
from tdl.core import Array, Info, Spec, Transition, all_finite, checks, field
from tdl.core.sums import Residual
from tdl.gradients import Dense, add
from tdl.rules import (
    ScalarOrFunction,
    ScalarOrSchedule,
    ValueState,
    Weights,
    alpha_field,
    decay_factor,
    evaluate,
    lam_field,
    td_info,
)


class OffPolicyTD(OffPolicy, TDLambda):
    """Off-policy semi-gradient TD(λ) (Sutton & Barto, 2018, section 12.9). It can diverge.

    z_t = ρ_t (γ_t λ_t z_{t−1} + ∇v(S_t))
    w ← w + α δ_t z_t
    """

    def marked(self, state: ValueState, step: Transition) -> Weights:
        return super().marked(state, step).decay(self.ratio(state, step))


class GTDState(ValueState):
    h: Array  # [features]; hᵀx estimates the expected error at x
    residual: Residual | None = None  # of h


class GTDLambda(OffPolicy):
    """GTD(λ) (Sutton & Barto, 2018, section 12.11), for linear functions.

    It descends the projected Bellman error, and so is stable off-policy.

        z_t = ρ_t (γ_t λ_t z_{t−1} + x_t)
        w ← w + α δ_t z_t − α γ_{t+1} (1 − λ_{t+1}) (z_tᵀh) x_{t+1}
        h ← h + β δ_t z_t − β (x_tᵀh) x_t

    A time limit cuts the return short, so there λ_{t+1} is 0.

    Attributes:
        lam: λ, or a function of the observation.
        correction_alpha: β, or a schedule.
    """

    weighs_both: ClassVar[bool] = False

    lam: ScalarOrFunction = lam_field()
    correction_alpha: ScalarOrSchedule = alpha_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_linear(
            "its correction assumes constant gradients; for a network, see QRCLambda"
        )
        self.require_sgd()

    def init(self, key: Array, spec: Spec) -> GTDState:
        state = self.init_state(GTDState, key, spec, h=None)
        h = jnp.zeros_like(state.weights.w)
        return state.replace(h=h, residual=Residual.of(h, self.correction_alpha))

    def update(self, state: GTDState, step: Transition, key: Array) -> tuple[GTDState, Info]:
        (delta, v), rho = self.td_error(state, step), self.ratio(state, step)
        alpha, beta = self.step_size(state), evaluate(self.correction_alpha, state.steps)
        gamma, gamma_lam = step.discount, decay_factor(step, self.lam)
        x, x_next = map(state.weights.gradient, (self.here(step), self.there(step)))

        weights = state.weights.mark(x).decay(rho)
        z = Dense(tree=weights.z)

        correction = (gamma_lam - gamma) * z.dot(state.h)  # −γ (1 − λ) zᵀh
        weights, _ = weights.step(self.optimizer, alpha, delta)
        weights, _ = weights.step(self.optimizer, alpha, correction, along=x_next)

        h, residual = add(state.h, state.residual, beta * delta, z)
        h, residual = add(h, residual, -beta * (rho if self.weighs_both else 1) * x.dot(state.h), x)

        state = state.advance(weights=weights.decay(gamma_lam), h=h, residual=residual)
        return state, td_info(delta, v, alpha)

    def is_finite(self, state: GTDState, obs: Array) -> Array:
        return all_finite((state.weights.w, state.h))


class TDC(GTDLambda):
    """TD with gradient correction (Sutton & Barto, 2018, section 11.7).

    It is `GTDLambda` at λ = 0, but with ρ on both terms of h's update. The mean is the same, and
    the noise dies away as xᵀh comes to match δ.

        h ← h + β ρ_t (δ_t − x_tᵀh) x_t
    """

    weighs_both: ClassVar[bool] = True

    lam: ScalarOrFunction = lam_field(0.0)


class EmphaticState(ValueState):
    trajectory: ClassVar[tuple[str, ...]] = ("followon",)

    followon: Array  # ρ_{t−1} γ_t F_{t−1}


class EmphaticTD(OffPolicy):
    """Emphatic TD(λ) (Sutton & Barto, 2018, section 12.11).

    It weighs each state by how much π would lead there from wherever b has been.

        F_t = ρ_{t−1} γ_t F_{t−1} + I_t
        M_t = λ_t I_t + (1 − λ_t) F_t
        z_t = ρ_t (γ_t λ_t z_{t−1} + M_t ∇v(S_t))
        w ← w + α δ_t z_t

    Attributes:
        lam: λ, or a function of the observation.
        interest: I, or a function of the observation.
    """

    lam: ScalarOrFunction = lam_field()
    interest: ScalarOrFunction = field(default=1.0, check=checks.or_function(checks.non_negative))

    def init(self, key: Array, spec: Spec) -> EmphaticState:
        return self.init_state(EmphaticState, key, spec, followon=jnp.zeros(()))

    def update(
        self, state: EmphaticState, step: Transition, key: Array
    ) -> tuple[EmphaticState, Info]:
        (delta, v), rho = self.td_error(state, step), self.ratio(state, step)
        lam, interest = evaluate(self.lam, step.obs), evaluate(self.interest, step.obs)
        followon = state.followon + interest
        emphasis = lam * interest + (1 - lam) * followon
        x = state.weights.gradient(self.here(step))
        weights = state.weights.mark(x, lambda z, x: x.add_to(z, emphasis)).decay(rho)
        weights, alpha = weights.step(self.optimizer, self.step_size(state), delta)
        weights = weights.decay(decay_factor(step, self.lam))
        state = state.advance(weights=weights, followon=rho * decay_factor(step, 1) * followon)
        return state, td_info(delta, v, alpha)


class OffPolicySarsaLambda(OffPolicy, ExpectedSarsaLambda):
    """Off-policy Expected Sarsa(λ) (Sutton & Barto, 2018, section 12.9), for which c_t = ρ_t.

    δ_t = R_{t+1} + γ_{t+1} Σ_a π(a | S_{t+1}) q(S_{t+1}, a) − q(S_t, A_t)
    z_t = γ_t λ_t c_t z_{t−1} + ∇q(S_t, A_t)
    w ← w + α δ_t z_t
    """

    def bootstrap(self, state: ValueState, step: Transition) -> Array:
        return self.expected_value(self._pi, state, step.next_obs)

    def trace_coefficient(self, state: ValueState, step: Transition) -> Array:
        return self.ratio(state, step)


class Retrace(OffPolicySarsaLambda):
    """Retrace(λ) (Munos et al., 2016): `OffPolicySarsaLambda` with c_t = min(1, ρ_t)."""

    def trace_coefficient(self, state: ValueState, step: Transition) -> Array:
        return jnp.minimum(1, self.ratio(state, step))


class TreeBackup(OffPolicySarsaLambda):
    """Tree Backup(λ) (Sutton & Barto, 2018, section 12.10), for which c_t = π(A_t | S_t).

    It is otherwise `OffPolicySarsaLambda`, and needs no `behaviour_prob`.
    """

    needs_behaviour_prob: ClassVar[bool] = False

    def trace_coefficient(self, state: ValueState, step: Transition) -> Array:
        return self.target_probability(state, step)
