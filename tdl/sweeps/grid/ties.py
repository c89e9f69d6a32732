"""Settings that are computed from others, such as α = c / tilings."""

import functools
import graphlib
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tdl.core import Struct, checks
from tdl.sweeps.grid.axes import column
from tdl.sweeps.grid.call import Call
from tdl.sweeps.grid.labels import LACKING, key_of, unnamed
from tdl.sweeps.grid.paths import AGENT, ENV, Setup, paths_in
from tdl.sweeps.grid.search import check_count


class Tied:
    """A setting that is `function` of others. Among axes, a bare function means the same.

    Args:
        names: What to call it on: axes by path, or by the end of it, or else fields by path. By
            default they are the names of its parameters that have no default.
    """

    def __init__(self, function: Callable[..., Any], *names: str) -> None:
        if not callable(function) or not all(isinstance(name, str) for name in names):
            raise TypeError("Tied takes a function and then paths, as in Tied(divide, 'c', 'n')")
        self.function, self.names, self.by_keyword = function, names, False
        if not names:
            given = inspect.signature(function).parameters.values()
            needed = [p for p in given if p.default is p.empty and "VAR" not in p.kind.name]
            self.names = tuple(p.name for p in needed)
            self.by_keyword = not any(p.kind is p.POSITIONAL_ONLY for p in needed)

    def __call__(self, *values: Any) -> Any:
        plain = map(unnamed, values)
        if self.by_keyword:
            return self.function(**dict(zip(self.names, plain, strict=True)))
        return self.function(*plain)


class Tie(NamedTuple):
    path: str
    rule: Tied
    agent: str | None = None  # the one agent that it is for
    noted: bool = False  # whether results show it even if it sets nothing


class Computed(NamedTuple):
    """A tie's values over a grid."""

    values: np.ndarray  # with size 1 along the dimensions that are not among `axes`
    axes: tuple[int, ...]
    sources: tuple[str, ...]  # the paths that it is computed from


def split(axes: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tied]]:
    """The axes that list their values, and those that are tied."""
    tied = {
        path: x if isinstance(x, Tied) else Tied(x)
        for path, x in axes.items()
        if isinstance(x, Tied | functools.partial) or inspect.isroutine(x)
    }
    return {name: x for name, x in axes.items() if name not in tied}, tied


def source(name: str, paths: Collection[str]) -> tuple[str, list[str]]:
    """The axis that a tie's argument comes from, and the fields that lead from its value there."""
    if name in paths:
        return name, []
    if len(ends := [path for path in paths if path.endswith(f".{name}")]) > 1:
        raise ValueError(f"{name!r} could be {' or '.join(ends)}: give tdl.Tied the whole path")
    if ends:
        return ends[0], []
    fields = name.split(".")
    for cut in range(len(fields) - 1, 0, -1):
        if (above := ".".join(fields[:cut])) in paths:
            return above, fields[cut:]
    return (ENV, fields[1:]) if fields[0] == "env" else (AGENT, fields[name == "agent" :])


def sources(ties: Iterable[Tie], paths: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """What each tie is computed from, with every tie after those that it needs."""
    rules = {tie.path: tie.rule for tie in ties}
    known = {*paths, *rules}
    graph = {path: tuple(source(n, known)[0] for n in rule.names) for path, rule in rules.items()}
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        raise ValueError(
            f"{' is tied to '.join(error.args[1][::-1])}: give the free axis another name"
        ) from None
    return {path: graph[path] for path in order if path in graph}


def needed(paths: Iterable[str], graph: Mapping[str, Iterable[str]]) -> set[str]:
    """These paths, and all that they are computed from."""
    found = set(paths)
    for path in reversed(list(graph)):
        if path in found:
            found.update(graph[path])
    return found


def evaluate(
    ties: Collection[Tie], setup: Setup, columns: Mapping[str, Computed], rank: int
) -> dict[str, Computed]:
    """Each tie over the grid of the axes' `columns`.

    A value that cannot be computed is the error, which matters only where the tie sets something.
    """
    is_call = isinstance(setup.agent, Call)  # Then `agent` and `env` are parameters like others.
    given = {AGENT: setup.agent, ENV: setup.agent if is_call else setup.env}
    known = {p: Computed(np.full((1,) * rank, x, object), (), ()) for p, x in given.items()}
    known |= columns
    by_path = {tie.path: tie for tie in ties}
    paths = [*columns, *by_path]
    choices = [path for path in (*paths, *paths_in(setup)) if path not in given]
    for path, origins in sources(ties, columns).items():
        tie = by_path[path]
        fields = [
            name.split(".") if is_call and origin in given else source(name, paths)[1]
            for name, origin in zip(tie.rule.names, origins, strict=True)
        ]
        shape = np.broadcast_shapes((1,) * rank, *(known[p].values.shape for p in origins))
        check_count(math.prod(shape), f"the tied {path!r}")
        lists = [np.broadcast_to(known[p].values, shape).ravel().tolist() for p in origins]
        results: dict[Hashable, Any] = {}  # So that like arguments give the very same object.
        keys = [tuple(map(key_of, row)) for row in zip(*lists, strict=True)] or [()]
        for i, key in enumerate(keys):
            if key not in results:
                arguments = [_field(xs[i], below) for xs, below in zip(lists, fields, strict=True)]
                results[key] = _call(tie, arguments, choices)
        axes = {a for p in origins for a in known[p].axes} | (set() if tie.agent is None else {0})
        values = column(path, [results[key] for key in keys]).reshape(shape)
        known[path] = Computed(values, tuple(sorted(axes)), origins)
    return {path: x for path, x in known.items() if path in by_path}


def _field(value: Any, fields: list[str]) -> Any:
    for name in fields:
        value = unnamed(value)
        value = value.settings().get(name, LACKING) if isinstance(value, Struct) else LACKING
    return value


def _call(tie: Tie, arguments: list[Any], choices: list[str]) -> Any:
    for name, x in zip(tie.rule.names, arguments, strict=True):
        if isinstance(x, Exception):
            return x
        if x is LACKING:
            hint = checks.suggest(name, choices)
            return ValueError(
                f"{tie.path!r} is tied to {name!r}, which is no axis, nor a field of every agent "
                f"that has {tie.path!r}, nor a parameter with a default; {hint}. A function that "
                "is itself a value goes in a list"
            )
    try:
        return tie.rule(*arguments)
    except Exception as error:
        given = ", ".join(f"{n}={x}" for n, x in zip(tie.rule.names, arguments, strict=True))
        fault = ValueError(f"the tied {tie.path!r} fails at {given}: {error!r}")
        fault.__cause__ = error
        return fault
