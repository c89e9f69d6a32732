"""A dataset's coordinates: of the axes, agents' own axes, ties, seeds and time."""

import json
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tdl.loop import Horizon
from tdl.sweeps.grid.axes import Dimension, objects, shown
from tdl.sweeps.grid.experiment import Experiment
from tdl.sweeps.grid.labels import LACKING, Named
from tdl.sweeps.grid.paths import AGENT, ENV, OWN, is_of_env
from tdl.sweeps.grid.ranges import as_array
from tdl.sweeps.grid.variants import Variant

Coordinate = tuple[tuple[str, ...], np.ndarray, dict[str, str]]
"""Dimensions, values and attributes, as xarray takes them."""


def coordinates(experiment: Experiment, variants: Sequence[Variant] = ()) -> dict[str, Any]:
    """The dataset's coordinates, in the form that xarray takes."""
    found, horizon = _of_settings(experiment.dims, variants), experiment.horizon
    if not experiment.reduction.seed:
        found["seed"] = as_array(experiment.seeds)
    if horizon and not experiment.reduction.time:
        # A row is labelled by the episodes or steps done at its end.
        ends = np.arange(1, horizon.rows + 1) * horizon.every
        found[time_of(horizon)] = ends.clip(max=horizon.steps or ends[-1])
    return found


def time_of(horizon: Horizon) -> str:
    return "episode" if horizon.episodes else "step"


def _of_settings(dims: Sequence[Dimension], variants: Sequence[Variant]) -> dict[str, Any]:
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
    for path in dict.fromkeys(path for variant in variants for path in variant.tied):
        found[path] = _tied(path, dims, variants, own.get(path))
    for name, attrs in _lacked(dims, variants).items():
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
    path: str, dims: Sequence[Dimension], variants: Sequence[Variant], listed: np.ndarray | None
) -> Coordinate:
    """A tie's coordinate. Other agents may have `listed` their values of the same path."""
    parts = [(variant.rows, variant.tied[path]) for variant in variants if path in variant.tied]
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


def _lacked(dims: Sequence[Dimension], variants: Sequence[Variant]) -> dict[str, dict[str, str]]:
    """For each axis that changes nothing for some agents or tasks, their names as attributes."""
    attrs: dict[str, dict[str, str]] = {}
    if any(x.unused is None for x in variants) or not any(x.unused for x in variants):
        return attrs
    axes = {path: {path} for dim in dims for path in dim.columns}
    axes |= {dim.name: set(dim.columns) for dim in dims}
    for axis, dim in enumerate(dims):
        if list(dim.columns) not in ([AGENT], [ENV]):
            continue
        unused: dict[str, set[str]] = {}
        for variant in variants:
            for name in dim.coordinates[variant.rows[axis]].tolist():
                now = set(variant.unused or ())
                unused[name] = unused.get(name, now) & now
        key = "lacked_by" if AGENT in dim.columns else "lacked_by_envs"
        for name, paths in axes.items():
            lacking = [x for x in dim.coordinates.tolist() if paths <= unused.get(x, set())]
            if lacking and (AGENT in dim.columns or all(map(is_of_env, paths))):
                attrs.setdefault(name, {})[key] = json.dumps(lacking)
    return attrs
