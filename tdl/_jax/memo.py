"""Remembering what the host has worked out from pytrees, for as long as it must stay true."""

import contextlib
import contextvars
import functools
import hashlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from tdl._jax.authorship import is_stock
from tdl.core.struct import Tree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_ENTRIES, MOST_BYTES = 256, 2**26

_this_call: contextvars.ContextVar[dict[Hashable, Any]] = contextvars.ContextVar("this_call")


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """A span in which users' code counts as unchanged, so that it is traced once."""
    with contextlib.ExitStack() as stack:
        stack.callback(_this_call.reset, _this_call.set({after_this_call: stack}))
        yield


def after_this_call(action: Callable[[], object]) -> None:
    """Do something at the end of `one_call`, or outside one at once."""
    if stack := _this_call.get({}).get(after_this_call):
        stack.callback(action)
    else:
        action()


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, with its latest results kept by its arguments' values. Results are read-only.

    Nothing is kept for arguments that involve a user's code.
    """
    kept: dict[Hashable, tuple[Result, int]] = {}  # the least recently used first
    lock = threading.Lock()

    @functools.wraps(function)
    def cached(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not is_stock((args, options)):
            return function(*args, **options)
        key = _fingerprint((args, options)), jax.enable_x64.value
        with lock:
            entry = kept.pop(key, None)
        is_new = entry is None
        if entry is None:
            result = jax.tree.map(_frozen, function(*args, **options))
            entry = result, sum(x.nbytes for x in jax.tree.leaves(result))
        with lock:
            kept[key] = entry
            while is_new and (len(kept) > MOST_ENTRIES or _size(kept.values()) > MOST_BYTES):
                del kept[next(iter(kept))]
        return entry[0]

    return cached


def remembered_by_shapes(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, for one that looks only at the structure, shapes and types of its arguments.

    What involves a user's code is kept only within `one_call`.
    """

    @functools.lru_cache(MOST_ENTRIES)
    def slot(key: Hashable) -> list[Result]:
        return []

    @functools.wraps(function)
    def cached(*args: Any) -> Result:
        leaves, structure = jax.tree.flatten(args)
        key = function, structure, jax_settings(), *map(_type, leaves)
        kept = slot(key) if is_stock(args) else _this_call.get({}).setdefault(key, [])
        if not kept:
            kept.append(function(*args))
        return kept[0]

    return cached


def jax_settings() -> Hashable:
    """An object that is replaced once JAX's settings change, or its caches are cleared."""
    return _nothing.trace().jaxpr


@jax.jit
def _nothing() -> None:
    pass


def _size(entries: Iterable[tuple[Any, int]]) -> int:
    return sum(size for _, size in entries)


def _type(x: Any) -> Any:
    return getattr(x, "shape", ()), getattr(x, "dtype", type(x))


def _fingerprint(tree: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *(repr(x) if type(x) in (int, float) else _digest(x) for x in leaves)


def _digest(x: Any) -> Hashable:
    x = np.asarray(x, order="C")
    return x.dtype, x.shape, hashlib.sha256(x.data).digest()


def _frozen(x: Any) -> np.ndarray:
    array = np.array(x)
    array.flags.writeable = False
    return array
