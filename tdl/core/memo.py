"""Remembering what the host has worked out from pytrees."""

import functools
import hashlib
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from tdl.core.struct import Tree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

MOST_ENTRIES, MOST_BYTES = 256, 2**26


def remembered(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, with its latest results kept by its arguments' values. Results are read-only."""
    kept: dict[Hashable, tuple[Result, int]] = {}  # the least recently used first
    lock = threading.Lock()

    @functools.wraps(function)
    def cached(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        key = _fingerprint((args, options)), jax.enable_x64.value
        with lock:
            entry = kept.pop(key, None)
        if entry is None:
            result = jax.tree.map(_frozen, function(*args, **options))
            entry = result, sum(x.nbytes for x in jax.tree.leaves(result))
        with lock:
            kept[key] = entry
            while len(kept) > MOST_ENTRIES or sum(size for _, size in kept.values()) > MOST_BYTES:
                del kept[next(iter(kept))]
        return entry[0]

    return cached


def remembered_by_shapes(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, for one that looks only at the structure, shapes and types of its arguments."""

    @functools.lru_cache(MOST_ENTRIES)
    def slot(*key: Hashable) -> list[Result]:
        return []

    @functools.wraps(function)
    def cached(*args: Any) -> Result:
        leaves, structure = jax.tree.flatten(args)
        if not (kept := slot(structure, _nothing.trace().jaxpr, *map(_type, leaves))):
            kept.append(function(*args))
        return kept[0]

    return cached


@jax.jit
def _nothing() -> None:
    """Its trace is a new object once JAX's settings change, or its caches are cleared."""


def _type(x: Any) -> Any:
    return getattr(x, "shape", ()), getattr(x, "dtype", type(x))


def _fingerprint(tree: Tree) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    arrays = (np.asarray(x, order="C") for x in leaves)
    return structure, *((x.dtype, x.shape, hashlib.sha256(x.data).digest()) for x in arrays)


def _frozen(x: Any) -> np.ndarray:
    array = np.array(x)
    array.flags.writeable = False
    return array
