"""Experiments and variants in JSON's types."""

import collections
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tdl.sweeps.grid.axes import Dimension, dimension, objects
from tdl.sweeps.grid.experiment import Experiment, Reduction
from tdl.sweeps.grid.labels import LACKING, Named, label, unnamed
from tdl.sweeps.grid.paths import AGENT, OWN
from tdl.sweeps.grid.ranges import Numbers, as_array
from tdl.sweeps.grid.ties import Computed
from tdl.sweeps.grid.variants import Variant
from tdl.sweeps.results import upgrade

Row: TypeAlias = tuple[Hashable, ...]
"""A dimension's value for each of its paths. An object stands as a tuple of its label."""


def experiment_of(call: Mapping[str, Any]) -> Experiment:
    """All that a store had been asked for by this call. Objects appear as their labels."""
    given, dims = call["configuration"], []
    for (name, paths), rows in zip(given["axes"], rows_in(call["grid"]), strict=True):
        columns = columns_of(paths, rows, lambda _, key: Named(key[0], None))
        dims.append(dimension(name, columns))
    return Experiment(
        setup=None,
        dims=dims,
        seeds=seeds_of(call["grid"]),
        horizon=upgrade.horizon_of(given, call["format_version"]),
        reduction=Reduction.of(given["reduce"]),
    )


def ties_of(variant: Variant) -> dict[str, Any]:
    """What building a variant showed, which `variant_of` cannot work out again."""
    tied = {
        path: x._asdict()
        | {"values": list(map(_plain, x.values.ravel().tolist())), "shape": x.values.shape}
        for path, x in variant.tied.items()
    }
    return json.loads(json.dumps({"tied": tied, "unused": variant.unused}))


def variant_of(rows: Sequence[np.ndarray], record: Mapping[str, Any]) -> Variant:
    tied = {}
    for path, x in record.get("tied", {}).items():
        values = objects([LACKING if value == [] else value for value in x["values"]])
        tied[path] = Computed(values.reshape(x["shape"]), tuple(x["axes"]), tuple(x["sources"]))
    return Variant(rows, tied, record.get("unused"))


def tie_difference(record: Mapping[str, Any], variant: Variant) -> str | None:
    """How a variant's ties differ from a stored one's, beyond rounding."""
    old, new = record.get("tied", {}), ties_of(variant)["tied"]
    for path in sorted(old.keys() | new.keys()):
        if path not in old or path not in new or old[path]["shape"] != new[path]["shape"]:
            return f"{path} is tied in another way"
        for x, y in zip(old[path]["values"], new[path]["values"], strict=True):
            floats = isinstance(x, float) and isinstance(y, float)
            if x != y and not (floats and np.isclose(x, y, 1e-12, 0, equal_nan=True)):
                return f"the tied {path} is {x!r} there, and {y!r} here"
    return None


class Finder:
    """Finds where stored rows and seeds lie in a grid."""

    def __init__(self, record: Mapping[str, Any]) -> None:
        self.rows = [{row: i for i, row in enumerate(rows)} for rows in rows_in(record)]
        seeds = seeds_of(record)
        self.order = seeds.argsort()
        self.seeds = seeds[self.order]

    def places(self, record: Mapping[str, Any]) -> list[np.ndarray]:
        """For each of a record's rows and seeds, its place in the grid, or −1."""
        pairs = zip(self.rows, rows_in(record), strict=True)
        places = [np.array([index.get(row, -1) for row in rows]) for index, rows in pairs]
        seeds = seeds_of(record)
        at = self.seeds.searchsorted(seeds).clip(max=len(self.seeds) - 1)
        return [*places, np.where(self.seeds[at] == seeds, self.order[at], -1)]


def rows_of(dim: Dimension) -> list[Row]:
    if OWN not in dim.columns:
        keys = [map(_Keys(), column.tolist()) for column in dim.columns.values()]
        return list(zip(*keys, strict=True))
    # Paths go with their values, so that a sweep can gain an agent with other axes.
    keys_of: dict[tuple[str, str], _Keys] = collections.defaultdict(_Keys)
    return [
        ((agent.name,), tuple((path, keys_of[agent.name, path](x)) for path, x in own.items()))
        for agent, own in zip(dim.columns[AGENT], dim.columns[OWN], strict=True)
    ]


class _Keys:
    """Different objects with the same label, such as two lambdas, are numbered in order."""

    def __init__(self) -> None:
        self.seen: dict[str, dict[int, int]] = {}

    def __call__(self, value: Any) -> Hashable:
        if value is None or isinstance(value, str | int | float):
            return value
        alike = self.seen.setdefault(text := label(value), {})
        number = alike.setdefault(id(unnamed(value)), len(alike))
        return (f"{text} #{number}" if number else text,)


def columns_of(
    paths: Sequence[str], rows: Sequence[Row], find: Callable[[Hashable, Any], Any]
) -> dict[str, list[Any]]:
    """Undoes `rows_of`. An object is `find(place, key)`, as `objects_in` would give it."""

    def value(place: Hashable, key: Any) -> Any:
        return find(place, key) if isinstance(key, tuple) else key

    if OWN not in paths:
        return {path: [value(path, row[i]) for row in rows] for i, path in enumerate(paths)}
    pairs: Any = rows
    return {
        AGENT: [find(AGENT, agent) for agent, _ in pairs],
        OWN: [{path: value((agent, path), key) for path, key in own} for agent, own in pairs],
    }


def objects_in(dim: Dimension, rows: Sequence[Any]) -> dict[tuple[Hashable, Any], Any]:
    """A dimension's objects, by their places and their keys in its `rows`."""
    found: dict[tuple[Hashable, Any], Any] = {}
    for i, (path, column) in enumerate(dim.columns.items()):
        for row, x in zip(rows, column, strict=True):
            if path == OWN:
                found |= {((row[0], p), k): x[p] for p, k in row[i] if isinstance(k, tuple)}
            elif isinstance(row[i], tuple):
                found[path, row[i]] = x
    return found


def record_of(rows: Sequence[Sequence[Row]], seeds: Numbers) -> dict[str, Any]:
    """A grid in JSON's types. The seeds become ranges, as [start, stop]."""
    seeds = as_array(seeds)
    breaks = np.flatnonzero(np.diff(seeds) != 1)
    ranges = np.c_[seeds[np.r_[0, breaks + 1]], seeds[np.r_[breaks, -1]] + 1]
    return {"rows": json.loads(json.dumps(rows)), "seeds": ranges.tolist()}


def rows_in(record: Mapping[str, Any]) -> list[list[Row]]:
    def hashable(items: list[Any]) -> Row:
        return tuple(hashable(x) if isinstance(x, list) else x for x in items)

    return [list(map(hashable, rows)) for rows in record["rows"]]


def seeds_of(record: Mapping[str, Any]) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in record["seeds"]])


def _plain(value: Any) -> Any:
    if value is LACKING:
        return []
    return value if value is None or isinstance(value, str | int | float) else label(value)
