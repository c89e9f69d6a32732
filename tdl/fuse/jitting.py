"""`tdl.jit`: `jax.jit`, with the function compiled to one kernel."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tdl.fuse import jaxprs
from tdl.fuse.choice import ENGINES, NO_CALL, NO_LOOP, Choice
from tdl.fuse.ir.graph import Unsupported
from tdl.fuse.lowering import CHOICES
from tdl.fuse.primitive import fused_p


def jit(
    function: Callable[..., Any] | None = None, /, *, engine: str = "auto", **options: Any
) -> Any:
    """`jax.jit`, with the function and all its loops compiled to one kernel on a CPU.

    Under `jax.vmap` it is still one kernel, which spreads the runs over SIMD lanes and all cores.
    Results agree with JAX's to rounding.

    Args:
        function: Any function that `jax.jit` takes. Without it, this returns a decorator.
        engine: "auto" takes a kernel where there can be one and it should win, and otherwise XLA.
            "fused" raises `Unsupported` instead, and "xla" is `jax.jit`. See `explain`.
        **options: Those of `jax.jit`, such as `static_argnames` and `donate_argnums`.
    """
    _check_engine(engine)
    if function is None:
        return functools.partial(jit, engine=engine, **options)
    return _Jitted(jax.jit(fused(function, engine=engine), **options), function)


class _Jitted:
    """What `jax.jit` returns, except that Ctrl-C comes out of it as `KeyboardInterrupt`."""

    # Not in `__dict__`, which JAX's transformations copy to the functions that they return.
    __slots__ = ("__dict__", "__weakref__", "_jitted")

    def __init__(self, jitted: Any, function: Callable[..., Any]) -> None:
        self._jitted = jitted
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._jitted(*args, **kwargs)
        except Exception:
            # A stopped kernel fails. Python raises the signal's exception at the next call.
            (lambda: None)()
            raise

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._jitted, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return _Jitted, (self._jitted, self.__wrapped__)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted.lower(*args, **kwargs)


def fused(function: Callable[..., Any], *, engine: str = "auto") -> Callable[..., Any]:
    """`function` as one operation, for use under `jax.jit`. It is traced at every call."""
    _check_engine(engine)
    if not callable(function):
        raise TypeError(f"expected a function, not {function!r}")
    if engine == "xla":
        return function

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if jax.config.values["jax_disable_jit"]:
            return function(*args, **kwargs)
        structures = []

        def flat() -> list[Any]:
            leaves, structure = jax.tree.flatten(function(*args, **kwargs))
            structures.append(structure)
            return leaves

        # Traced arguments are closed over like any other tracer, so static ones need no handling.
        jaxpr, operands = jaxprs.trace(flat)
        return jax.tree.unflatten(structures[0], _bind(jaxpr, operands, engine))

    return call


def _bind(jaxpr: Any, operands: Sequence[Any], engine: str) -> Sequence[Any]:
    if reason := _declined(jaxpr, engine):
        if engine == "fused":
            raise Unsupported(reason)
        return jaxprs.as_function(jaxpr)(*operands)
    # An operand that is returned as it came need not be copied by the kernel.
    known = dict(zip(map(id, jaxpr.invars), operands, strict=True))
    if new := {id(x): x for x in jaxpr.outvars if id(x) not in known}:
        cell = jaxpr.replace(outvars=list(new.values()))
        plain = jaxprs.as_function(cell)
        results = fused_p.bind(*operands, jaxpr=cell, grid=(), plain=plain, engine=engine)
        known.update(zip(new, results, strict=True))
    return [known[id(x)] for x in jaxpr.outvars]


def _declined(jaxpr: Any, engine: str) -> str:
    """Why a function is ordinary JAX, as far as its trace tells."""
    if jaxpr.effects:
        effects = ", ".join(sorted({type(effect).__name__ for effect in jaxpr.effects}))
        return f"the fused engine cannot run side effects or collectives: {effects}"
    return NO_LOOP if engine == "auto" and not jaxprs.has_loop(jaxpr) else ""


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Choice]:
    """Which engine runs each `tdl.jit` function within `function(*args, **kwargs)`, and why.

    `function` may be one itself, or a transformation or a caller of some. Nothing is run, so an
    array may be given as a `jax.ShapeDtypeStruct`.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    kinds = jax.Array, np.ndarray, jax.ShapeDtypeStruct
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, kinds)}

    def call(arrays: dict[int, Any]) -> Any:
        merged = [arrays.get(i, x) for i, x in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(structure, merged)
        return function(*args, **kwargs)

    traced, token = jax.jit(call).trace(arrays), CHOICES.set([])
    try:
        traced.lower()
        choices = CHOICES.get()
    finally:
        CHOICES.reset(token)
    return choices or [Choice("xla", _declined(traced.jaxpr.jaxpr, "auto") or NO_CALL)]


def _check_engine(engine: str) -> None:
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, not {engine!r}")
