"""What the off-policy agents add to `ValueAgent`.

An agent's `policy` is the behaviour b, and its `target_policy` is π. The ratio takes b from the
step's `behaviour_prob`, so logged steps need no model of what chose them.
"""

from typing import Any, ClassVar

import numpy as np

from tdl.core import Array, Spec, Target, Transition, checks, field
from tdl.policies import Fixed, Policy
from tdl.rules import ValueAgent, ValueState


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

    def check_spec(self, spec: Spec) -> None:
        self._pi.check(spec)
        super().check_spec(spec)

    def target_probability(self, state: ValueState, step: Transition) -> Array:
        """π(A_t | S_t)."""
        q, action = self.predict(state, step.obs), step.need("action", self)
        return self._pi.probability(state.spec, step.obs, q, state.steps, action)

    def ratio(self, state: ValueState, step: Transition) -> Array:
        """ρ_t = π(A_t | S_t) / b(A_t | S_t)."""
        return self.target_probability(state, step) / step.need("behaviour_prob", self)


def _check_coverage(*policies: Policy) -> None:
    """Ratios cannot make up for an action that π takes and b never does."""
    pi, b = tables = [getattr(policy, "pi", None) for policy in policies]
    if not all(isinstance(x, np.ndarray) for x in tables):
        return
    if all(m == n for m, n in zip(pi.shape[::-1], b.shape[::-1], strict=False)):  # type: ignore[union-attr]
        for *state, action in np.argwhere((pi > 0) & (b == 0))[:1]:  # type: ignore[operator]
            where = f" in state {state[0]}" if state else ""
            raise ValueError(f"target_policy takes action {action}{where}, but policy never does")
