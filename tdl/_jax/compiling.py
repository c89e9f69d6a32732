"""Compiled code that follows edits.

`jax.jit` traces a function once for each type of its arguments, so in a notebook it would go on
running a helper, a global or a method that has since been changed. Here a user's code is traced at
every call, and compiled again only if its program is new.
"""

import collections
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from tdl import fuse
from tdl._jax.authorship import is_stock
from tdl._jax.identity import identify
from tdl._jax.memo import after_this_call, jax_settings

T = TypeVar("T")

MOST_PROGRAMS = 64
_kept: collections.OrderedDict[Hashable, tuple[Any, Any]] = collections.OrderedDict()
_lock = threading.Lock()


def jit_current(function: Callable[..., T]) -> Callable[..., T]:
    """`tdl.jit`, for the code in its arguments as it is at each call, which may give `engine=`."""

    def jitted(engine: str) -> Any:
        from tdl._jax.extremes import keeping_nan  # It loads JAX's extension interface.

        return fuse.jit(keeping_nan(anew(function)), engine=engine)

    for_stock = functools.cache(jitted)

    @functools.wraps(function)
    def call(*args: Any, engine: str = "xla") -> T:
        if is_stock(args):
            return for_stock(engine)(*args)
        return current(lambda: jitted(engine), lambda f: f.trace(*args), (function, engine))(*args)

    return call


def anew(function: Callable[..., T]) -> Callable[..., T]:
    """A copy of `function`, for which JAX has no trace."""

    def copy(*args: Any) -> T:
        return function(*args)

    copy.__name__ = function.__name__
    return copy


def current(make: Callable[[], T], trace: Callable[[T], Any], purpose: Hashable) -> T:
    """What `make` gives, or an earlier one that traced to the same program and has compiled it."""
    identity, tables = identify(traced := trace(owner := make()))
    if _forget_conversions(tables):  # They may have been old ones.
        identity, tables = identify(traced := trace(owner := make()))
        after_this_call(lambda: _forget_conversions(tables))
    if not identity.reusable:
        return owner
    key = purpose, identity, traced.in_tree, traced.out_tree, jax_settings()
    with _lock:
        entry = _kept.pop(key, None)
        # A trace refers to the NumPy tables that it read, which may have changed in place since.
        if entry is None or identify(entry[1])[0] != identity:
            entry = owner, traced
        _kept[key] = entry
        if len(_kept) > MOST_PROGRAMS:
            _kept.popitem(last=False)
    return entry[0]


def _forget_conversions(constants: Sequence[Any]) -> bool:
    """Make JAX read these constants' NumPy arrays anew. Returns whether it would not have.

    JAX converts an array to 32 bits once, and hands out that copy for as long as any trace holds
    it, whatever becomes of the array. Only a weak reference's callback ends that entry.
    """
    copies = {id(x): x for x in constants if type(x).__name__ == "TypedNdArray"}.values()
    references = [r for x in copies for r in weakref.getweakrefs(x) if r.__callback__]
    for reference in references:
        reference.__callback__(reference)
    return bool(references)
