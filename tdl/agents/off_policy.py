"""Learning about a target policy π from the actions of a behaviour policy b.

An agent's `policy` is b, and its `target_policy` is π. The ratio ρ_t = π(A_t | S_t) / b(A_t | S_t)
takes b from the step's `behaviour_prob`, so logged steps need no model of what chose them.
"""

from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from tdl import traces
from tdl.agents.base import ValueAgent, ValueState, alpha_field, fade, lam_field, report, tick
from tdl.agents.control import ExpectedSarsaLambda
from tdl.agents.td_lambda import TDLambda
from tdl.core import Array, Info, Scalar, Spec, Target, Transition, all_finite, checks, field
from tdl.core.sums import Residual
from tdl.gradients import Dense, add
from tdl.policies import Fixed, Policy
from tdl.rules.weights import Weights
from tdl.schedules import evaluate


class OffPolicy(ValueAgent[Any]):
    """Gives a `ValueAgent` a second policy, whose values it learns.

    Attributes:
        target_policy: π. None is `policy`, which for logged steps need not be what chose them.
    """

    needs_behaviour_prob: ClassVar[bool] = True

    target_policy: Policy | None = field(
        default=None, check=checks.optional(checks.instance(Policy, "tdl.Fixed(probabilities)"))
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.action_values:
            if self._pi.uses_values:
                raise ValueError(
                    f"{type(self).__name__} learns state values, so its target_policy must be Fixed"
                )
            _check_coverage(self._pi, self.policy)

    @property
    def target(self) -> Target | None:
        target = self._pi.target
        known = isinstance(self.policy, Fixed) and self.policy.draw is None
        return target.replace(behaviour=self.policy) if target and known else target

    @property
    def _pi(self) -> Policy:
        return self.target_policy or self.policy

    def _init(self, key: Array, spec: Spec, *, trace: bool) -> dict[str, Any]:
        self._pi.check(spec)
        return super()._init(key, spec, trace=trace)

    def _target_probability(self, state: ValueState, step: Transition) -> Array:
        """π(A_t | S_t)."""
        q, action = self.predict(state, step.obs), step.need("action", self)
        return self._pi.probability(state.spec, step.obs, q, state.steps, action)

    def _ratio(self, state: ValueState, step: Transition) -> Array:
        """ρ_t."""
        return self._target_probability(state, step) / step.need("behaviour_prob", self)


def _check_coverage(*policies: Policy) -> None:
    """Ratios cannot make up for an action that π takes and b never does."""
    pi, b = tables = [getattr(policy, "pi", None) for policy in policies]
    if not all(isinstance(x, np.ndarray) for x in tables):
        return
    if all(m == n for m, n in zip(pi.shape[::-1], b.shape[::-1], strict=False)):  # type: ignore[union-attr]
        for *state, action in np.argwhere((pi > 0) & (b == 0))[:1]:  # type: ignore[operator]
            where = f" in state {state[0]}" if state else ""
            raise ValueError(f"target_policy takes action {action}{where}, but policy never does")


class OffPolicyTD(OffPolicy, TDLambda):
    """Off-policy semi-gradient TD(λ) (Sutton & Barto, 2018, section 12.9). It can diverge.

    z_t = ρ_t (γ_t λ_t z_{t−1} + ∇v(S_t))
    w ← w + α δ_t z_t
    """

    def update(self, state: ValueState, step: Transition, key: Array) -> tuple[ValueState, Info]:
        (delta, v), weights = self._td_error(state, step), state.weights
        weights = weights.mark(weights.gradient(self._here(step)), traces.KINDS[self.trace])
        weights = weights.decay(self._ratio(state, step))
        weights, alpha = weights.step(self.optimizer, self._alpha(state), delta)
        weights = weights.decay(fade(step, self.lam))
        return state.replace(weights=weights, steps=tick(state.steps)), report(delta, v, alpha)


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

    lam: Scalar | Any = lam_field()
    correction_alpha: Scalar | Any = alpha_field()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need_linear("its correction assumes constant gradients; for a network, see QRCLambda")
        self._need_sgd()

    def init(self, key: Array, spec: Spec) -> GTDState:
        fields = self._init(key, spec, trace=True)
        h = jnp.zeros_like(fields["weights"].w)
        return GTDState(**fields, h=h, residual=Residual.of(h, self.correction_alpha))

    def update(self, state: GTDState, step: Transition, key: Array) -> tuple[GTDState, Info]:
        (delta, v), rho = self._td_error(state, step), self._ratio(state, step)
        weights, h = state.weights, state.h
        alpha, beta = self._alpha(state), evaluate(self.correction_alpha, state.steps)
        x, x_next = weights.gradient(self._here(step)), weights.gradient(self._there(step))
        weights = weights.mark(x).decay(rho)
        z, decay = Dense(tree=weights.z), fade(step, self.lam)
        weights, _ = weights.step(self.optimizer, alpha, delta)
        weights, _ = weights.step(self.optimizer, alpha, (decay - step.discount) * z.dot(h), x_next)
        halfway = add(h, state.residual, beta * delta, z)
        h, residual = add(*halfway, -beta * (rho if self.weighs_both else 1) * x.dot(h), x)
        state = state.replace(weights=weights.decay(decay), h=h, residual=residual)
        return state.replace(steps=tick(state.steps)), report(delta, v, alpha)

    def is_finite(self, state: GTDState, obs: Array) -> Array:
        return all_finite((state.weights.w, state.h))


class TDC(GTDLambda):
    """TD with gradient correction (Sutton & Barto, 2018, section 11.7).

    It is `GTDLambda` at λ = 0, but with ρ on both terms of h's update. The mean is the same, and
    the noise dies away as xᵀh comes to match δ.

        h ← h + β ρ_t (δ_t − x_tᵀh) x_t
    """

    weighs_both: ClassVar[bool] = True

    lam: Scalar | Any = lam_field(0.0)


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

    lam: Scalar | Any = lam_field()
    interest: Scalar | Any = field(default=1.0, check=checks.or_function(checks.non_negative))

    def init(self, key: Array, spec: Spec) -> EmphaticState:
        return EmphaticState(**self._init(key, spec, trace=True), followon=jnp.zeros(()))

    def update(
        self, state: EmphaticState, step: Transition, key: Array
    ) -> tuple[EmphaticState, Info]:
        (delta, v), rho = self._td_error(state, step), self._ratio(state, step)
        lam, interest = evaluate(self.lam, step.obs), evaluate(self.interest, step.obs)
        followon = state.followon + interest
        emphasis = lam * interest + (1 - lam) * followon
        x = state.weights.gradient(self._here(step))
        weights = state.weights.mark(x, lambda z, x: x.add_to(z, emphasis)).decay(rho)
        weights, alpha = weights.step(self.optimizer, self._alpha(state), delta)
        return state.replace(
            weights=weights.decay(fade(step, self.lam)),
            followon=rho * fade(step, 1) * followon,
            steps=tick(state.steps),
        ), report(delta, v, alpha)


class OffPolicySarsaLambda(OffPolicy, ExpectedSarsaLambda):
    """Off-policy Expected Sarsa(λ) (Sutton & Barto, 2018, section 12.9), for which c_t = ρ_t.

    δ_t = R_{t+1} + γ_{t+1} Σ_a π(a | S_{t+1}) q(S_{t+1}, a) − q(S_t, A_t)
    z_t = γ_t λ_t c_t z_{t−1} + ∇q(S_t, A_t)
    w ← w + α δ_t z_t
    """

    def _bootstrap(self, state: ValueState, step: Transition) -> Array:
        return self._expectation(self._pi, state, step.next_obs)

    def _cut(self, state: ValueState, step: Transition) -> Weights:
        return state.weights.decay(self._ratio(state, step))


class Retrace(OffPolicySarsaLambda):
    """Retrace(λ) (Munos et al., 2016): `OffPolicySarsaLambda` with c_t = min(1, ρ_t)."""

    def _cut(self, state: ValueState, step: Transition) -> Weights:
        return state.weights.decay(jnp.minimum(1, self._ratio(state, step)))


class TreeBackup(OffPolicySarsaLambda):
    """Tree Backup(λ) (Sutton & Barto, 2018, section 12.10), for which c_t = π(A_t | S_t).

    It is otherwise `OffPolicySarsaLambda`, and needs no `behaviour_prob`.
    """

    needs_behaviour_prob: ClassVar[bool] = False

    def _cut(self, state: ValueState, step: Transition) -> Weights:
        return state.weights.decay(self._target_probability(state, step))
