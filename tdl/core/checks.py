"""Checks for `field(check=...)`. Each takes one number or an array of them; tracers pass."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tdl.core.messages import describe
from tdl.core.messages import suggest as suggest
from tdl.core.struct import Check


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, whose value is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def numbers(wanted: str, valid: Callable[[Any], Any], kind: type = float) -> Check:
    """A check that every number is `valid`. `wanted` completes "x must be ..."."""

    def check(name: str, value: Any) -> Any:
        if type(value) in (int, float) and abs(value) < 2**53 and valid(value):
            return kind(value)  # The common case, which arrays would make ten times slower.
        if isinstance(value, jax.core.Tracer):
            return value
        array = np.asarray(value)
        if array.dtype.kind not in "iuf":
            raise TypeError(f"{name} must be {wanted}, not {value!r}")
        bad = array[~(np.isfinite(array) & valid(array))]
        if bad.size:
            raise ValueError(f"{name} must be {wanted}, not {bad[0]}")
        return array.astype(kind) if array.ndim else kind(array)

    return check


def whole(least: int) -> Check:
    """A check for whole numbers from `least` up, within 32 bits."""
    wanted = f"a whole number from {least} to 2**31 - 1"
    return numbers(wanted, lambda x: (x >= least) & (x < 2**31) & (x == np.floor(x)), int)


finite = numbers("a finite number", np.isfinite)
fraction = numbers("between 0 and 1", lambda x: (x >= 0) & (x <= 1))
non_negative = numbers("finite and at least 0", lambda x: x >= 0)
positive = numbers("finite and above 0", lambda x: x > 0)
count = whole(1)


def optional(check: Check) -> Check:
    """Also accept None."""
    return lambda name, value: None if value is None else check(name, value)


def or_function(check: Check) -> Check:
    """Also accept a function. One that is not a pytree already becomes one with no leaves."""

    def either(name: str, value: Any) -> Any:
        if not callable(value):
            return check(name, value)
        return jax.tree_util.Partial(value) if jax.tree_util.all_leaves([value]) else value

    return either


def one_of(*choices: Any) -> Check:
    """A check that the value is among `choices`."""

    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"{name} cannot be {value!r}; {suggest(value, choices)}")
        return value

    return check


flag = one_of(False, True)


def instance(kind: type, example: str) -> Check:
    """A check that the value is a `kind`, such as `example`."""

    def check(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            uncalled = isinstance(value, type) and issubclass(value, kind)
            fix = f": add brackets, as in {value.__name__}()" if uncalled else ""
            raise TypeError(f"{name} must be something like {example}, not {describe(value)}{fix}")
        return value

    return check


def distributions(name: str, value: Any) -> Any:
    """A check that the last axis holds probabilities that sum to 1."""
    if is_traced(value):
        return jax.numpy.asarray(value)
    array = np.asarray(fraction(name, value))
    sums = array.sum(-1, keepdims=True)
    bad = np.argwhere(abs(sums - 1) > 1e-5)  # Room for rows that were written in float32.
    if bad.size:
        row = bad[0][:-1].tolist() or ""
        raise ValueError(f"{name}{row} must sum to 1, not {sums[tuple(bad[0])]:.6g}")
    return np.where(abs(sums - 1) > 1e-12, array / sums, array)  # A second check changes nothing.
