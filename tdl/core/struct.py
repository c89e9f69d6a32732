"""The pytree base of agents, environments and their parts."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias, dataclass_transform

import jax

from tdl.core import messages

Array: TypeAlias = jax.Array
Scalar: TypeAlias = float | jax.Array
"""A number that may be traced, and so swept within one compilation."""
Tree: TypeAlias = Any
"""Any pytree of arrays."""
Check: TypeAlias = Callable[[str, Any], Any]
"""Takes a field's name and value. Returns the value to store, or raises."""

AS_DEFINED: list[tuple[Mapping[str, Any], dict[str, Any]]] = []
"""The attributes that each of the library's own classes has now, and those that it began with."""


def field(*, static: bool = False, check: Check | None = None, **options: Any) -> Any:
    """Declare a field of a `Struct`.

    Args:
        static: The value is part of the program: it must be hashable, and a new one compiles anew.
        check: Validates the value at construction. See `tdl.core.checks`.
        **options: As for `dataclasses.field`.
    """
    return dataclasses.field(metadata={"static": static, "check": check}, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
@dataclasses.dataclass(frozen=True)
class Struct:
    """A frozen, keyword-only dataclass that is a pytree. Fields are traced unless static."""

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        if not getattr(cls, "_has_own_init", False):
            messages.check_arguments(cls, args, settings)
        return super().__new__(cls)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        messages.check_definition(cls)
        cls._has_own_init = "__init__" in vars(cls)  # type: ignore[attr-defined]
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        cls.__setattr__ = messages.refuse_assignment  # type: ignore[method-assign]
        fields = dataclasses.fields(cls)
        static = [f.name for f in fields if f.metadata.get("static")]
        traced = [f.name for f in fields if f.name not in static]

        keys = [jax.tree_util.GetAttrKey(name) for name in traced]

        def flatten(self: Struct) -> tuple[list[Any], tuple[Any, ...]]:
            value = self.__getattribute__
            return list(map(value, traced)), tuple(map(value, static))

        def flatten_with_keys(self: Struct) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            children, fixed = flatten(self)
            return list(zip(keys, children, strict=True)), fixed

        def unflatten(fixed: tuple[Any, ...], children: Any) -> Struct:
            # Skips __init__: JAX unflattens with tracers and placeholders, which no check accepts.
            self = object.__new__(cls)
            vars(self).update(zip(static + traced, (*fixed, *children), strict=True))
            return self

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        if cls.__module__.startswith("tdl."):
            AS_DEFINED.append((vars(cls), dict(vars(cls))))

    def __post_init__(self) -> None:
        for f in dataclasses.fields(self):
            if check := f.metadata.get("check"):
                self._derive(**{f.name: check(f.name, getattr(self, f.name))})
            elif f.init and not f.metadata.get("static"):
                messages.check_traceable(self, f.name, getattr(self, f.name))

    def _derive(self, **values: Any) -> None:
        """Set fields from `__post_init__`, before anyone else has seen the object."""
        vars(self).update(values)

    def settings(self) -> dict[str, Any]:
        """The values that `replace` can change, and so that a sweep's axis can name."""
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new object."""
        return dataclasses.replace(self, **changes)


@jax.tree_util.register_pytree_node_class
class Record(dict[str, Any]):
    """Named arrays: a dict that is a pytree, and whose entries are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"no {name!r} here; there is {', '.join(self) or 'nothing'}")
        return self[name]

    def tree_flatten(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [self[name] for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Any) -> Self:
        return cls(zip(names, values, strict=True))


def graft(state: Tree, donor: Tree, part: str) -> Tree:
    """`state`, with the fields that it declares as `part` taken from `donor`, at any depth.

    A state's class declares a part with a class attribute that lists field names:

    - `trajectory`: what belongs to the current trajectory, such as traces and buffers.
    - `real`: what only real experience may change, such as step counts and normalisers.

    If its other fields depend on those, it has a method `settled` that makes them independent.
    """

    def merge(mine: Any, theirs: Any) -> Any:
        names = declared(mine, part)
        if not names:
            return mine
        mine = mine.settled() if hasattr(mine, "settled") else mine
        structure: Any
        children, structure = jax.tree_util.tree_flatten_with_path(mine, lambda x: x is not mine)
        return structure.unflatten(
            other if path[0].name in names else graft(child, other, part)
            for (path, child), other in zip(children, structure.flatten_up_to(theirs), strict=True)
        )

    return jax.tree.map(merge, state, donor, is_leaf=lambda x: bool(declared(x, part)))


def declares(node: Any, part: str) -> bool:
    """Whether a state's class lists the fields of `part`, though there may be none."""
    listed = isinstance(getattr(type(node), part, None), str | list | tuple | set)
    return listed and part not in _field_names(node)


def declared(node: Any, part: str) -> tuple[str, ...]:
    """The fields that a state's class lists as `part`."""
    if not declares(node, part):
        return ()
    names = getattr(type(node), part)
    names = (names,) if isinstance(names, str) else tuple(names)
    for name in (name for name in names if name not in _field_names(node)):
        hint = messages.suggest(name, _field_names(node))
        raise ValueError(f"{type(node).__name__}.{part} lists {name!r}, which is no field; {hint}")
    return names


def _field_names(node: Any) -> Sequence[str]:
    if dataclasses.is_dataclass(node):
        return [f.name for f in dataclasses.fields(node)]
    return getattr(node, "_fields", None) or list(getattr(node, "__dict__", ()))
