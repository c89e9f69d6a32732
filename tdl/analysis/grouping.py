"""Cells in groups: to choose within, to join in a curve, or to draw in a panel."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from tdl.analysis.layout import (
    axes,
    cells,
    dimensions,
    is_case,
    is_missing,
    lacks,
    levels,
    paths,
    ties,
)
from tdl.sweeps.grid.labels import distinct, label

MEMBER = "_member"


def groups(values: xr.DataArray, over: Sequence[str]) -> xr.DataArray:
    """The cells that differ only in the axes `over`: [other axes..., MEMBER], padded with −1.

    A list of settings is split by its other paths, or, if it is itself among `over`, by agent and
    task. Those paths become dimensions if they form a grid, and otherwise stay a shorter list.
    """
    index, tied, inner = cells(values), ties(values), []

    def present(path: str) -> bool:
        return not is_missing(values[path].values).all()

    for dim in dimensions(values):
        along = paths(values, dim)
        if not {dim, *along} & set(over):
            continue
        keys = [p for p in along if p not in over and (dim not in over or is_case(p))]
        keys = [
            p for p in keys if is_case(p) or (present(p) and {*tied.get(p, ())}.isdisjoint(over))
        ]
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
    """Each combination of the axes `by` that has runs, and the part of the data that it selects."""
    if not by:
        yield {}, values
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


def without_lacked(values: xr.DataArray, keep: Sequence[str] = ()) -> xr.DataArray:
    """The data without the axes that all of its agents lack, but for those to `keep`."""
    for name in [name for name in axes(values) if name not in keep and lacks(values, name).all()]:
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
    complete = len(rows) == np.prod(shape) and not any(is_missing(x).any() for x in kinds)
    if complete or all(map(is_case, keys)):
        grid = np.full((*shape, width), -1)
        grid[tuple(np.transpose(list(places)))] = rows
        return xr.DataArray(grid, dict(zip(keys, kinds, strict=True)), [*keys, f"_{dim}"])
    kept = {name: x[rows[:, 0]] for name, x in keys.items()}
    texts = [
        ", ".join(
            label(x[i]) if name == "agent" else f"{name}={label(x[i]).removesuffix('.0')}"
            for name, x in kept.items()
            if not is_missing(x)[i]
        )
        for i in range(len(rows))
    ]
    coords = {dim: distinct(texts)} | {name: (dim, x) for name, x in kept.items()}
    return xr.DataArray(rows, coords, [dim, f"_{dim}"])
