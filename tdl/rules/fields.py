"""The fields that agents have in common, each with its check."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from tdl.core import Agent, checks, field
from tdl.optimizers import SGD, Optimizer
from tdl.policies import Policy
from tdl.schedules import Schedule, or_schedule
from tdl.values import Tabular, Value


def alpha_field(default: float = 0.1) -> Any:
    """A step size: a number, or a schedule."""
    return field(default=default, check=or_schedule(checks.non_negative))


def lam_field(default: float | None = 0.9) -> Any:
    """A λ: a number, or a function of the observation. It may be None if that is the default."""
    return field(default=default, check=_optional_lam if default is None else _lam)


def flag_field(default: bool) -> Any:
    """A static True or False."""
    return field(default=default, static=True, check=checks.flag)


def value_field(default: Value | None = Tabular()) -> Any:  # noqa: B008
    """A function approximator. It may be None if that is the default."""
    return _part(default, Value, "tdl.Linear(features) or tdl.Network(module)")


def policy_field(default: Policy) -> Any:
    """A policy."""
    return _part(default, Policy, f"tdl.{type(default).__name__}()")


def optimizer_field(default: Optimizer | None = SGD()) -> Any:  # noqa: B008
    """An optimiser. It may be None if that is the default."""
    return _part(default, Optimizer, "tdl.optimizers.Optax(optax.adam)")


def lams(agent: Agent[Any]) -> Iterator[tuple[str, Any]]:
    """The name and value of each `lam_field` of an agent, and of any agents inside it."""
    for declared in dataclasses.fields(agent):
        value = getattr(agent, declared.name)
        if isinstance(value, Agent):
            yield from lams(value)
        elif declared.metadata.get("check") in (_lam, _optional_lam):
            yield declared.name, value


def _part(default: Any, kind: type, example: str) -> Any:
    check = checks.instance(kind, example)
    return field(default=default, check=checks.optional(check) if default is None else check)


def _lam(name: str, value: Any) -> Any:
    if isinstance(value, Schedule):
        raise TypeError(f"{name} is a number or a function of the observation, and not a schedule")
    return checks.or_function(checks.fraction)(name, value)


_optional_lam = checks.optional(_lam)
