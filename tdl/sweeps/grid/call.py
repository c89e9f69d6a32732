"""A user's function with values for its parameters, which a sweep varies in place of an agent."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tdl import fuse
from tdl.core import Array, Struct, Tree, checks, field
from tdl.core.messages import describe
from tdl.core.random import seed_key
from tdl.sweeps.grid.labels import LACKING, key_of


class Function:
    """A function, and how it is to be called.

    Attributes:
        first: The parameter that tells seeds apart.
        defaults: Of the other parameters, with LACKING for those that have none.
        static: The parameters that are not traced even if they are floats.
        opened: The parameters that an axis reaches into, as "agent.lam" does.
    """

    def __init__(self, function: Any, paths: Collection[str], static: Any) -> None:
        if not callable(function):
            raise TypeError(f"sweep_function takes a function, not {describe(function)}")
        self.call = _without_jit(function)
        inner = getattr(self.call, "func", self.call)
        self.name = getattr(inner, "__name__", type(inner).__name__)
        self.signature = inspect.signature(self.call)
        every = self.signature.parameters.values()
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        # A decorator may show only (*args, **kwargs).
        named[:0] = [p for p in list(every)[:1] if p.kind is p.VAR_POSITIONAL]
        if not named:
            raise TypeError(f"{self.name} must have a first parameter, which gets a random key")
        # A partial may have given the first few by keyword.
        given = getattr(self.call, "keywords", {})
        self.first = next((p.name for p in named if p.name not in given), named[0].name)
        if self.first in paths:
            raise ValueError(
                f"{self.first!r} is the first parameter of {self.name}, which follows seeds=, "
                "so it cannot be an axis"
            )
        self.defaults = {p.name: LACKING if p.default is p.empty else p.default for p in named}
        del self.defaults[self.first]
        if any(p.kind is p.VAR_KEYWORD for p in every):
            self.defaults = {path: LACKING for path in paths if "." not in path} | self.defaults
        names = [static] if isinstance(static, str) else static
        self.static = {checks.one_of(*self.defaults)("static", name) for name in names}
        self.opened = {path.partition(".")[0] for path in paths if "." in path}

    def traces(self, name: str, value: Any) -> bool:
        is_opened = name in self.opened and isinstance(value, Struct)
        return name not in self.static and (is_opened or isinstance(value, float | np.floating))


@dataclasses.dataclass(frozen=True)
class _Static:
    """A value that JAX can hash, whatever it is."""

    name: str
    key: tuple[type, Hashable]
    value: Any = dataclasses.field(compare=False)


class Call(Struct):
    """Its settings are the function's parameters, and its leaves are those that are traced."""

    function: Function = field(static=True)
    traced: dict[str, Any] = field(default_factory=dict)
    fixed: tuple[_Static, ...] = field(static=True, default=())

    def __post_init__(self) -> None:
        """A parameter may hold anything."""

    @property
    def given(self) -> dict[str, Any]:
        return self.traced | {x.name: x.value for x in self.fixed}

    def settings(self) -> dict[str, Any]:
        return self.function.defaults | self.given

    def replace(self, **changes: Any) -> Self:
        given = dict(sorted((self.given | changes).items()))
        traced = {
            name: given.pop(name)
            for name, x in list(given.items())
            if self.function.traces(name, x)
        }
        fixed = tuple(_Static(name, (type(x), key_of(x)), x) for name, x in given.items())
        return dataclasses.replace(self, traced=traced, fixed=fixed)

    def with_leaves(self, traced: dict[str, Any]) -> Self:
        return dataclasses.replace(self, traced=traced)

    def __call__(self, seed: Array) -> Tree:
        function, signature = self.function, self.function.signature
        # Weakly typed, as a Python float is, so that it widens no array of a narrower type.
        floats = {
            k: lax.full_like(0.0, x) for k, x in self.traced.items() if isinstance(x, jax.Array)
        }
        first = seed.astype(jnp.int32) if function.first == "seed" else seed_key(seed)
        given = {function.first: first} | self.given | floats
        positional = []
        for name, p in signature.parameters.items():
            if name not in given and p.default is p.empty and name in function.defaults:
                raise TypeError(f"{function.name} needs {name!r}: give it an axis, or a default")
            if p.kind is p.POSITIONAL_ONLY or (p.kind is p.VAR_POSITIONAL and name in given):
                positional.append(given.pop(name, p.default))
        bound = signature.bind(*positional, **given)
        try:
            return function.call(*bound.args, **bound.kwargs)
        except TypeError as error:
            if floats:
                error.add_note(
                    f"Floats on an axis are traced, here {', '.join(floats)}. One that Python "
                    f"must see goes in static=, as in static=[{next(iter(floats))!r}]."
                )
            raise


def _without_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """What `jax.jit` or `tdl.jit` was given. Its cache would hide edits, and trace sizes."""
    if inspect.ismethod(function) and _is_jitted(function.__func__):
        function = functools.partial(function.__func__, function.__self__)
    if isinstance(function, functools.partial):
        return functools.partial(_without_jit(function.func), *function.args, **function.keywords)
    return inspect.unwrap(function, stop=lambda f: not _is_jitted(f))


def _is_jitted(function: Any) -> bool:
    return type(function) in (type(jax.jit(id)), type(fuse.jit(id)))
