"""How a result's settings are laid out.

An *axis* is a dimension, or a coordinate along one, as the paths of a list of settings are. A
*cell* is one point of all the dimensions but seeds and time, numbered in their order.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from tdl.core import checks
from tdl.sweeps.labels import distinct, label

TIME = ("episode", "step")
MEMBER = "_member"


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


def paths(values: xr.DataArray, dim: str) -> list[str]:
    """The coordinates along a dimension, other than its own and those that tuning chose."""
    along = {n: x for n, x in values.coords.items() if x.dims == (dim,) and n != dim}
    return [str(name) for name, x in along.items() if "tuned" not in x.attrs]


def axes(values: xr.DataArray) -> list[str]:
    return [name for d in dimensions(values) for name in (d, *paths(values, d))]


def named(values: xr.DataArray, names: str | Iterable[str], argument: str) -> list[str]:
    """The axes that a user's argument names."""
    check = checks.one_of(*axes(values))
    return [check(argument, name) for name in ([names] if isinstance(names, str) else names)]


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
    """Whether each cell's agent lacks an axis."""
    missing = _missing(column(values, name)) & (name not in values.dims)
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


def groups(values: xr.DataArray, over: Sequence[str]) -> xr.DataArray:
    """The cells that differ only in the axes `over`: [other axes..., MEMBER], padded with −1.

    A list of settings is split by its other paths, or, if it is itself among `over`, by agent and
    task. Those paths become dimensions if they form a grid, and otherwise stay a shorter list.
    """
    index, inner = cells(values), []
    for dim in dimensions(values):
        along = paths(values, dim)
        if not {dim, *along} & set(over):
            continue
        keys = [p for p in along if p not in over and (dim not in over or is_case(p))]
        keys = [p for p in keys if is_case(p) or not _missing(values[p].values).all()]
        index = index.drop_vars([n for n, x in index.coords.items() if dim in x.dims])
        index = index.rename({dim: f"_{dim}"})
        inner.append(f"_{dim}")
        if keys:
            places = _split(dim, {p: values[p].values for p in keys})
            index = index.isel({f"_{dim}": places.clip(0)}).where(places >= 0, -1)
    order = [name for name in axes(values) if name in index.dims]
    index = index.transpose(*order, *inner)
    shape = index.shape[: len(order)]
    return xr.DataArray(index.values.reshape(*shape, -1), index.coords, [*order, MEMBER])


def parts(values: xr.DataArray, by: Sequence[str]) -> Iterator[tuple[dict[str, Any], xr.DataArray]]:
    """Each combination of the axes `by` that has runs, and the part of the data that it selects.

    A part has none of the axes that its agent lacks.
    """
    if not by:
        yield {}, _without_lacked(values)
        return
    name, (dim,) = by[0], values[by[0]].dims
    kinds, codes = levels(values[name].values)
    for code, level in enumerate(kinds):
        places = np.flatnonzero(codes == code)
        part = values.isel({dim: places[0] if name == dim else places})
        if name != dim:
            part = part.assign_coords({name: part[name].variable[0]})
        if part.notnull().any():
            yield from (({name: level} | rest, x) for rest, x in parts(part, by[1:]))


def as_grid(values: xr.DataArray) -> xr.DataArray:
    """The data with each list of settings that is a whole grid turned into its dimensions."""
    for dim in dimensions(values):
        keys = {p: x for p in paths(values, dim) if len(levels(x := values[p].values)[0]) > 1}
        places = _split(dim, keys) if keys else None
        if places is not None and places.shape[-1] == 1 and places.dims[:-1] == tuple(keys):
            bare = values.drop_vars([dim, *paths(values, dim)], errors="ignore")
            values = bare.isel({dim: places[..., 0]})
    return values


def _without_lacked(values: xr.DataArray) -> xr.DataArray:
    for name in [name for name in axes(values) if lacks(values, name).all()]:
        if name in values.dims:  # Once a grid is refined, some of the copies may be missing.
            counts = values.count([d for d in values.dims if d != name])
            values = values.isel({name: counts.values.argmax()})
        values = values.drop_vars(name)
    return values


def _split(dim: str, keys: dict[str, np.ndarray]) -> xr.DataArray:
    """The places along `dim` of each combination of the keys, padded with −1."""
    kinds, codes = zip(*map(levels, keys.values()), strict=True)
    places: dict[tuple[int, ...], list[int]] = {}
    for place, code in enumerate(zip(*codes, strict=True)):
        places.setdefault(code, []).append(place)
    width, shape = max(map(len, places.values())), tuple(map(len, kinds))
    rows = np.array([row + [-1] * (width - len(row)) for row in places.values()])
    complete = len(rows) == np.prod(shape) and not any(_missing(x).any() for x in kinds)
    if complete or all(map(is_case, keys)):
        grid = np.full((*shape, width), -1)
        grid[tuple(np.transpose(list(places)))] = rows
        return xr.DataArray(grid, dict(zip(keys, kinds, strict=True)), [*keys, f"_{dim}"])
    kept = {name: x[rows[:, 0]] for name, x in keys.items()}
    texts = [
        ", ".join(
            label(x[i]) if name == "agent" else f"{name}={label(x[i])}"
            for name, x in kept.items()
            if not _missing(x)[i]
        )
        for i in range(len(rows))
    ]
    coords = {dim: distinct(texts)} | {name: (dim, x) for name, x in kept.items()}
    return xr.DataArray(rows, coords, [dim, f"_{dim}"])


def levels(x: np.ndarray, sort: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values, and which of them each entry is.

    They come in order of first appearance or, with `sort` and if they are numbers, rising.
    """
    keys = np.array([str(value) for value in x]) if x.dtype == object else x
    _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
    if sort and x.dtype.kind in "iuf":
        return x[first], codes
    return x[np.sort(first)], first.argsort().argsort()[codes]


def _missing(x: np.ndarray) -> np.ndarray:
    """Where a path has no value: NaN, or empty text."""
    if x.dtype == object:
        return np.array([isinstance(v, str | float) and (v == "" or v != v) for v in x], bool)
    return x == "" if x.dtype.kind == "U" else x != x
