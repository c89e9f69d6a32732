"""How a result's settings are laid out.

An *axis* is a dimension, or a coordinate along one, as the paths of a list of settings are. A
*cell* is one point of all the dimensions but seeds and time, numbered in their order.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from tdl.core import checks
from tdl.sweeps.programs.variables import TIME as TIME


def time_of(values: xr.Dataset | xr.DataArray) -> str | None:
    """The dimension that runs along each run, if there is one."""
    return next((name for name in TIME if name in values.dims), None)


def is_task(axis: Any) -> bool:
    return str(axis).partition(".")[0] == "env"


def is_case(axis: Any) -> bool:
    """Whether an axis tells apart what is compared, the agents and tasks, rather than settings."""
    return axis == "agent" or is_task(axis)


def dimensions(values: xr.DataArray) -> list[str]:
    """The dimensions of the cells."""
    return [str(d) for d in values.dims if d not in ("seed", time_of(values))]


def ties(values: xr.DataArray) -> dict[str, list[str]]:
    """The coordinates that follow from other axes, by a tie or by tuning, and their sources."""
    tied = {str(n): x.attrs.get("tied_to") for n, x in values.coords.items()}
    return {name: json.loads(sources) for name, sources in tied.items() if sources}


def paths(values: xr.DataArray, dim: str) -> list[str]:
    """The coordinates that tell apart the rows of a list of settings."""
    along = [str(n) for n, x in values.coords.items() if x.dims == (dim,) and n != dim]
    free = [name for name in along if name not in ties(values) or is_task(name)]
    if free == along or not (free or "paths" in values[dim].attrs):
        return free
    # What one agent ties, another may list.
    rows = set(zip(*(levels(values[name].values)[1] for name in free), strict=True))
    return free if len(rows) == values.sizes[dim] else along


def axes(values: xr.DataArray) -> list[str]:
    return [name for d in dimensions(values) for name in (d, *paths(values, d))]


def cases(values: xr.DataArray) -> list[str]:
    """The axes that tell apart agents and tasks, with the dimensions that a task is tied to."""
    tied = [values[name].dims for name in ties(values) if is_task(name) and values[name].ndim > 1]
    return [a for a in axes(values) if is_case(a) or any(a in dims for dims in tied)]


def named(values: xr.DataArray, names: str | Iterable[str], argument: str) -> list[str]:
    """The axes that a user's argument names. A tie stands for the one axis that it follows."""
    known, tied, found = axes(values), ties(values), []
    for name in [names] if isinstance(names, str) else names:
        sources = [a for a in tied.get(name, ()) if a in known and not is_case(a)]
        if len(sources) > 1:
            raise ValueError(f"{name} is tied to {' and '.join(sources)}: name one of those")
        found += sources
        if name in known or not sources:
            found.append(checks.one_of(*known)(argument, name))
    return found


def cells(values: xr.DataArray) -> xr.DataArray:
    """Each cell's number, with the coordinates of the cells."""
    dims = dimensions(values)
    shape = [values.sizes[d] for d in dims]
    coords = {n: x.variable for n, x in values.coords.items() if set(x.dims) <= set(dims)}
    return xr.DataArray(np.arange(int(np.prod(shape))).reshape(shape), coords, dims)


def column(values: xr.DataArray, name: str) -> np.ndarray:
    """An axis's value in each cell."""
    sizes = {d: values.sizes[d] for d in dimensions(values)}
    return values[name].variable.set_dims(sizes).values.ravel()


def lacks(values: xr.DataArray, name: str) -> np.ndarray:
    """Whether each cell's agent, or its task, lacks an axis."""
    missing = is_missing(column(values, name)) & (name not in values.dims)
    if "env" in values.coords and (envs := values[name].attrs.get("lacked_by_envs")):
        return missing | np.isin(column(values, "env"), json.loads(envs))
    if "agent" not in values.coords or is_case(name):
        return missing
    return missing | np.isin(column(values, "agent"), _lacked_by(values, name))


def _lacked_by(values: xr.DataArray, name: str) -> list[str]:
    if "lacked_by" in values[name].attrs:
        return json.loads(values[name].attrs["lacked_by"])
    values = values if values.agent.ndim else values.expand_dims("agent")
    if not {"agent", name} <= {*values.dims} or values.sizes[name] == 1:
        return []
    # Version 0.2.0 left no sign but that an agent's results, which do vary, repeat exactly.
    found = []
    for agent in values.transpose("agent", name, ...):
        x = agent.values
        if (x[0] < x[1]).any() or (x[0] > x[1]).any():
            continue
        x = x.reshape(len(x), -1)
        x = x[:, (~np.isnan(x)).sum(0) > 1]
        least, most = np.fmin.reduce(x), np.fmax.reduce(x)
        if (least == most).all() and (least != least[:1]).any():
            found.append(agent.agent.item())
    return found


def repeats(values: xr.DataArray, along: Sequence[str]) -> np.ndarray:
    """Whether each cell copies an earlier one, since its agent lacks a dimension in `along`."""
    dims = dimensions(values)
    found = np.zeros([values.sizes[d] for d in dims], bool)
    places: Any = np.indices(found.shape, sparse=True)
    for dim, place in zip(dims, places, strict=True):
        if dim in along:
            found |= lacks(values, dim).reshape(found.shape) & (place > 0)
    return found.ravel()


def distinct_tasks(values: xr.DataArray) -> xr.DataArray:
    """The data with NaN for the copies of a task along an `env.*` axis that it lacks."""
    index, copies = cells(values), repeats(values, cases(values))
    return values.where(index.copy(data=~copies.reshape(index.shape))) if copies.any() else values


def levels(x: np.ndarray, sort: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and which of them each entry is.

    They come in order of first appearance or, with `sort` and if they are numbers, rising.
    """
    keys = np.array([str(value) for value in x]) if x.dtype == object else x
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    if sort and x.dtype.kind in "iuf":
        return x[first], codes
    return x[np.sort(first)], first.argsort().argsort()[codes]


def is_missing(x: np.ndarray) -> np.ndarray:
    """Where a path has no value: NaN, or empty text."""
    if x.dtype == object:
        return np.array([isinstance(v, str | float) and (v == "" or v != v) for v in x], bool)
    return x == "" if x.dtype.kind == "U" else x != x
