"""The coordinates that come from agents' own axes and from ties, and which axes go unused."""

import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tdl.sweeps.axes import Dimension, objects, shown
from tdl.sweeps.labels import Named, label
from tdl.sweeps.paths import AGENT, ENV, OWN, is_of_env
from tdl.sweeps.ties import LACKING, Computed

Coordinate = tuple[tuple[str, ...], np.ndarray, dict[str, str]]
"""Dimensions, values and attributes, as xarray takes them."""


class Finding(NamedTuple):
    """What building a variant showed. A directory keeps it, since loading runs no code."""

    rows: Sequence[np.ndarray]
    tied: Mapping[str, Computed]
    unused: Sequence[str] | None  # None if version 0.2.0 stored the variant

    def record(self) -> dict[str, Any]:
        """In JSON's types, without the rows."""
        tied = {
            path: x._asdict()
            | {"values": list(map(_plain, x.values.ravel().tolist())), "shape": x.values.shape}
            for path, x in self.tied.items()
        }
        return json.loads(json.dumps({"tied": tied, "unused": self.unused}))

    @classmethod
    def of(cls, rows: Sequence[np.ndarray], record: Mapping[str, Any]) -> "Finding":
        tied = {}
        for path, x in record.get("tied", {}).items():
            values = objects([LACKING if value == [] else value for value in x["values"]])
            tied[path] = Computed(values.reshape(x["shape"]), tuple(x["axes"]), tuple(x["sources"]))
        return cls(rows, tied, record.get("unused"))

    def difference(self, record: Mapping[str, Any]) -> str | None:
        """How its ties differ from a stored variant's, beyond rounding."""
        old, new = record.get("tied", {}), self.record()["tied"]
        for path in sorted(old.keys() | new.keys()):
            if path not in old or path not in new or old[path]["shape"] != new[path]["shape"]:
                return f"{path} is tied in another way"
            for x, y in zip(old[path]["values"], new[path]["values"], strict=True):
                floats = isinstance(x, float) and isinstance(y, float)
                if x != y and not (floats and np.isclose(x, y, 1e-12, 0, equal_nan=True)):
                    return f"the tied {path} is {x!r} there, and {y!r} here"
        return None


def coordinates(dims: Sequence[Dimension], findings: Sequence[Finding]) -> dict[str, Any]:
    """Each dimension's labels, a coordinate for each path along it, and one for each tie."""
    found: dict[str, Any] = {dim.name: dim.coordinates for dim in dims}
    own: dict[str, np.ndarray] = {}
    for dim in dims:
        if OWN in dim.columns:
            paths = list(dict.fromkeys(path for row in dim.columns[OWN] for path in row))
            own = {p: objects([row.get(p, LACKING) for row in dim.columns[OWN]]) for p in paths}
            found[dim.name] = dim.name, dim.coordinates, {"paths": json.dumps(paths)}
            found["agent"] = dim.name, shown(dim.columns[AGENT])
            found |= {path: _padded((dim.name,), x, {}) for path, x in own.items()}
        elif not dim.columns.keys() & {dim.name, AGENT, ENV}:
            found |= {path: (dim.name, shown(values)) for path, values in dim.columns.items()}
    for path in dict.fromkeys(path for finding in findings for path in finding.tied):
        found[path] = _tied(path, dims, findings, own.get(path))
    for name, attrs in _lacked(dims, findings).items():
        given = found[name] if isinstance(found[name], tuple) else (name, found[name])
        found[name] = *given[:2], dict(*given[2:]) | attrs
    return found


def value_in(coordinate: Any) -> Any:
    """The value that a padded coordinate has in one cell, in its own type, or LACKING."""
    x = coordinate.item()
    if isinstance(x, str | float) and (x == "" or x != x):
        return LACKING
    return {"int": int, "bool": bool}.get(coordinate.attrs.get("type"), lambda x: x)(x)


def _tied(
    path: str, dims: Sequence[Dimension], findings: Sequence[Finding], listed: np.ndarray | None
) -> Coordinate:
    """A tie's coordinate. Other agents may have `listed` their values of the same path."""
    parts = [(finding.rows, finding.tied[path]) for finding in findings if path in finding.tied]
    axes = sorted({axis for _, x in parts for axis in x.axes})
    sizes = [len(dim.coordinates) if axis in axes else 1 for axis, dim in enumerate(dims)]
    table = np.full(sizes, LACKING, object)
    if listed is not None:
        table[...] = listed.reshape(-1, *[1] * (len(dims) - 1))
    for rows, x in parts:
        places = np.ix_(*(r if axis in axes else [0] for axis, r in enumerate(rows)))
        table[*places, ...] = x.values
    names = {AGENT: "agent", ENV: "env"}
    sources = list(dict.fromkeys(names.get(p, p) for _, x in parts for p in x.sources))
    table = table.reshape([sizes[axis] for axis in axes])
    return _padded(tuple(dims[axis].name for axis in axes), table, {"tied_to": json.dumps(sources)})


def _padded(names: tuple[str, ...], table: np.ndarray, attrs: dict[str, str]) -> Coordinate:
    """Gaps become NaN among numbers, and otherwise empty text."""
    items = [x.name if isinstance(x, Named) else x for x in table.flat]
    present = [x for x in items if x is not LACKING]
    numeric = all(isinstance(x, numbers.Real) for x in present)
    items = [(np.nan if numeric else "") if x is LACKING else x for x in items]
    plain = numeric or all(isinstance(x, str) for x in present)
    if len(present) < len(items) and (kinds := set(map(type, present))) in ({int}, {bool}):
        attrs = attrs | {"type": kinds.pop().__name__}
    return names, (np.array(items) if plain else objects(items)).reshape(table.shape), attrs


def _lacked(dims: Sequence[Dimension], findings: Sequence[Finding]) -> dict[str, dict[str, str]]:
    """For each axis that changes nothing for some agents or tasks, their names as attributes."""
    attrs: dict[str, dict[str, str]] = {}
    if any(f.unused is None for f in findings) or not any(f.unused for f in findings):
        return attrs
    axes = {path: {path} for dim in dims for path in dim.columns}
    axes |= {dim.name: set(dim.columns) for dim in dims}
    for axis, dim in enumerate(dims):
        if list(dim.columns) not in ([AGENT], [ENV]):
            continue
        unused: dict[str, set[str]] = {}
        for finding in findings:
            for name in dim.coordinates[finding.rows[axis]].tolist():
                now = set(finding.unused or ())
                unused[name] = unused.get(name, now) & now
        key = "lacked_by" if AGENT in dim.columns else "lacked_by_envs"
        for name, paths in axes.items():
            lacking = [x for x in dim.coordinates.tolist() if paths <= unused.get(x, set())]
            if lacking and (AGENT in dim.columns or all(map(is_of_env, paths))):
                attrs.setdefault(name, {})[key] = json.dumps(lacking)
    return attrs


def _plain(value: Any) -> Any:
    if value is LACKING:
        return []
    return value if value is None or isinstance(value, str | int | float) else label(value)
