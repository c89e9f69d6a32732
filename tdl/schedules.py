"""Numbers that change with the count t of real steps, for an agent's α or a policy's ε.

A schedule's own numbers can be swept, as "alpha.start" or "policy.epsilon.end". Any other function
of t serves too, such as one of optax's schedules, but is neither checked nor open to sweeps.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp

from tdl.core import Array, Scalar, Struct, checks, field
from tdl.core.struct import Check

ScalarOrSchedule: TypeAlias = Scalar | Callable[[Array], Scalar]
"""A number, or a function of the count of real steps."""
ScalarOrFunction: TypeAlias = Scalar | Callable[[Array], Scalar]
"""A number, or a function of the observation."""


class Schedule(Struct):
    """A number that goes from `start` towards `end`. Subclasses define `remaining`."""

    start: Scalar = field(check=checks.finite)
    end: Scalar = field(default=0.0, check=checks.finite)

    def __call__(self, t: Any) -> Array:
        share = self.remaining(jnp.asarray(t, float))
        return share * self.start + (1 - share) * self.end

    def remaining(self, t: Array) -> Array:
        """The share of the way that is left after t steps: 1 at first, and never below 0."""
        raise NotImplementedError


class Linear(Schedule):
    """A straight line that reaches `end` after `steps` steps, and stays there."""

    steps: Scalar = field(check=checks.positive)

    def remaining(self, t: Array) -> Array:
        return jnp.maximum(1 - t / self.steps, 0)


class Exponential(Schedule):
    """end + (start − end) · 2^(−t / half_life)."""

    half_life: Scalar = field(check=checks.positive)

    def remaining(self, t: Array) -> Array:
        return jnp.exp2(-t / self.half_life)


class Harmonic(Schedule):
    """end + (start − end) / (1 + t / steps)^power.

    With `end` = 0 and ½ < `power` ≤ 1, it meets the Robbins–Monro conditions on a step size.
    """

    steps: Scalar = field(check=checks.positive)
    power: Scalar = field(default=1.0, check=checks.positive)

    def remaining(self, t: Array) -> Array:
        return (1 + t / self.steps) ** -self.power


def or_schedule(check: Check) -> Check:
    """A field's check that also accepts a schedule whose ends pass it, or another function."""

    def either(name: str, value: Any) -> Any:
        if isinstance(value, Schedule):
            check(f"{name}.start", value.start)
            check(f"{name}.end", value.end)
        return checks.or_function(check)(name, value)

    return either


def evaluate(setting: ScalarOrSchedule | ScalarOrFunction, argument: Array) -> Array:
    """A setting that is either a number or a function of `argument`."""
    value = jnp.asarray(setting(argument) if callable(setting) else setting, float)
    if value.ndim:  # It would broadcast against the weights or the actions, and seem to work.
        raise ValueError(
            f"α, λ, ε and τ must each be one number, or a function that gives one, not shape "
            f"{value.shape}: for a λ by state use lambda obs: table[obs], and to try several "
            "values use tdl.sweep"
        )
    return value
