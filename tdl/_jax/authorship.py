"""Whether a pytree involves a user's code, which may change between two calls.

The answer decides only whether work is done again, and any doubt counts as a user's code.
"""

import dataclasses
import functools
import inspect
import sys
from typing import Any

import jax
import numpy as np

from tdl.core.struct import AS_DEFINED, Tree

LIBRARIES = ("builtins", "tdl", "jax", "jaxlib", "optax", "gymnax")


def is_stock(tree: Tree) -> bool:
    """Whether every class and function in `tree` is a library's own, with no method replaced."""
    return has_stock_types(tree) and not is_patched()


def has_stock_types(tree: Tree) -> bool:
    return _is_stock_structure(jax.tree.structure(tree))


@functools.lru_cache(256)
def _is_stock_structure(structure: Any) -> bool:
    kind, static = structure.node_data() or (type(None), None)
    return _is_fixed((kind, static)) and all(map(_is_stock_structure, structure.children()))


def _is_fixed(x: Any) -> bool:
    if x is None or type(x) in (bool, int, float, str) or isinstance(x, np.dtype):
        return True
    if isinstance(x, tuple | list):
        return all(map(_is_fixed, x))
    if hasattr(x, "__qualname__"):
        return x is type(None) or _is_published(x)
    if dataclasses.is_dataclass(x):
        return _is_published(type(x)) and _is_fixed(list(vars(x).values()))
    return _is_published(type(x)) and getattr(x, "stock", False) is True


def _is_published(x: Any) -> bool:
    """Whether a library's module has `x` under its name. A closure could hold anything."""
    module = getattr(x, "__module__", None) or ""
    found = getattr(sys.modules.get(module), x.__qualname__, None)
    return module.partition(".")[0] in LIBRARIES and found is x and not inspect.ismethod(x)


def is_patched() -> bool:
    """Whether any of the library's classes has had an attribute replaced."""
    changed = (pair for pair in AS_DEFINED if pair[0] != pair[1])
    # Pickling a class leaves this note on it.
    return any(
        now[k] is not old.get(k) for now, old in changed for k in now if k != "__slotnames__"
    )
