"""Remembering what the host has worked out from pytrees, for as long as it must stay true."""

import contextlib
import contextvars
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from tdl._jax.authorship import has_stock_types, is_patched
from tdl.core.struct import Tree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_ENTRIES, MOST_BYTES = 256, 2**26
MOST_PROGRAMS = 64
"""How many traced and compiled programs stay in memory. Even a small one takes megabytes."""

_clock = itertools.count(1)
_this_call: contextvars.ContextVar[dict[Hashable, Any]] = contextvars.ContextVar("this_call")


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """A span in which users' code counts as unchanged, so that it is traced once."""
    with contextlib.ExitStack() as stack:
        token = _this_call.set({after_this_call: stack, _clock: next(_clock)})
        stack.callback(_this_call.reset, token)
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
        if not _is_stock((args, options)):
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

    What involves a user's code is kept only within `one_call`. Of the rest, the latest
    `MOST_PROGRAMS` results are kept, or as many as one call uses.
    """
    kept: dict[Hashable, _Slot] = {}
    lock = threading.Lock()

    def find(key: Hashable, began: int) -> _Slot:
        with lock:
            if (slot := kept.get(key)) is None:
                by_age = sorted(kept.items(), key=lambda item: item[1].used)
                for old, x in by_age[: max(len(kept) + 1 - MOST_PROGRAMS, 0)]:
                    if x.used < began:
                        del kept[old]
                slot = kept[key] = _Slot()
            slot.used = next(_clock)
            return slot

    @functools.wraps(function)
    def cached(*args: Any) -> Result:
        leaves, structure = jax.tree.flatten(args)
        key, call = (function, structure, jax_settings(), *map(_type, leaves)), _this_call.get({})
        if _is_stock(args):
            slot = find(key, call.get(_clock) or next(_clock))
        else:
            slot = call.setdefault(key, _Slot())
        if not slot.result:
            slot.result.append(function(*args))
        return slot.result[0]

    return cached


def _is_stock(tree: Tree) -> bool:
    """`authorship.is_stock`, which within `one_call` looks over the library's classes once."""
    call = _this_call.get({})
    if is_patched not in call:
        call[is_patched] = is_patched()
    return has_stock_types(tree) and not call[is_patched]


class _Slot:
    def __init__(self) -> None:
        self.result: list[Any] = []
        self.used = 0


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
