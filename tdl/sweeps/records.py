"""Axes and seeds in JSON's types, and the results that a directory holds."""

import json
import math
import os
import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from tdl.loop import Horizon
from tdl.sweeps import grid, memory
from tdl.sweeps.blocks import Numbers, as_array, blocks
from tdl.sweeps.directory import FORMAT, Directory
from tdl.sweeps.frame import Frame
from tdl.sweeps.grid import Dimension
from tdl.sweeps.labels import label
from tdl.sweeps.paths import AGENT
from tdl.sweeps.reduce import Reduction
from tdl.sweeps.results import Results

Row: TypeAlias = tuple[Hashable, ...]
"""A dimension's value for each of its paths. An object stands as a tuple of its label."""


class IncompleteWarning(UserWarning):
    """Some runs of a stored sweep have yet to finish."""


def load(directory: str | os.PathLike) -> xr.Dataset:
    """The results in a sweep's directory, finished or not. This needs none of the sweep's code.

    The dataset spans every value and seed that the directory has been asked for. If runs are
    missing there is a warning, `attrs["missing_runs"]` counts them, their measures are NaN, and
    `finished` marks the others. Means over seeds are of the `runs` that have finished.
    """
    store = Directory(directory)
    if not (plans := store.plans()):
        if store.result.is_file():
            return xr.load_dataset(store.result, engine="h5netcdf")
        raise FileNotFoundError(f"{directory} holds no sweep: give the directory that was its out=")
    results = gather(store, plans, frame_of(plans[-1]), plans[-1]["grid"])
    dataset = labelled(results, plans)
    if results.missing:
        warnings.warn(f"{directory}: {what_is_missing(dataset, results)}", IncompleteWarning, 2)
    return dataset


def gather(
    store: Directory, plans: list[dict[str, Any]], frame: Frame, record: Mapping[str, Any]
) -> Results:
    """The stored chunks that fall within a frame, whose grid has this record."""
    results, finder = Results(frame, partial=True), Finder(record)
    for part, chunks in store.parts(plans):
        for block in blocks(finder.places(part), part["plan"]["block"]):
            if (chunk := chunks.read(block)) is not None:
                if not results.arrays:
                    _check_size(chunk, results.shape, store)
                results.put(block.places, chunk)
    return results


def _check_size(chunk: Mapping[str, np.ndarray], shape: Sequence[int], store: Directory) -> None:
    each = sum(x.itemsize * math.prod(x.shape[len(shape) :]) for x in chunk.values() if x.ndim)
    way_out = "ask tdl.sweep for a part of it, with the same out="
    memory.require(each * math.prod(shape), f"the result in {store.path}", way_out)


def labelled(results: Results, plans: list[dict[str, Any]]) -> xr.Dataset:
    """The dataset, with what a reader who has no tdl needs to know about it."""
    first = plans[0]
    configuration = first["configuration"] | {"settings": plans[-1]["settings"]}
    return results.dataset().assign_attrs(
        format_version=FORMAT,
        configuration=json.dumps(configuration),
        versions=json.dumps(first["versions"]),
        plans=len(plans),
        missing_runs=results.missing,
    )


def what_is_missing(dataset: xr.Dataset, results: Results) -> str:
    shape = results.frame.shape
    lacking = dataset.runs < shape[-1] if results.reduced else ~dataset.finished
    places = []
    for name in lacking.dims:
        values = lacking[name].values[lacking.any([d for d in lacking.dims if d != name]).values]
        if len(values) < lacking.sizes[name]:
            more = f" and {len(values) - 5:,} more" if len(values) > 5 else ""
            places.append(f"{name} {', '.join(map(label, values[:5]))}{more}")
    where = f", at {'; '.join(places)}" if places else ""
    return f"{results.missing:,} of {math.prod(shape):,} runs are missing{where}"


def frame_of(plan: dict[str, Any]) -> Frame:
    """The frame of all that a directory has been asked for. Objects appear as their labels."""
    given, dims = plan["configuration"], []
    for (name, paths), rows in zip(given["axes"], plan["grid"]["rows"], strict=True):
        labels = [[x[0] if isinstance(x, list) else x for x in row] for row in rows]
        columns = dict(zip(paths, zip(*labels, strict=True), strict=True))
        dims.append(grid.dimension(name, columns))
    horizon = Horizon(given["episodes"], given["steps"], given["every"])
    return Frame(dims, seeds_of(plan["grid"]), horizon, Reduction.of(given["reduce"]))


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
    if AGENT in dim.columns:
        return [((name,),) for name in dim.coordinates.tolist()]
    return list(zip(*map(_stored_values, dim.columns.values()), strict=True))


def _stored_values(column: np.ndarray) -> list[Hashable]:
    """Different objects with the same label, such as two lambdas, are numbered in order."""
    stored: list[Hashable] = []
    seen: dict[str, dict[int, int]] = {}
    for value in column.tolist():
        if value is None or isinstance(value, str | int | float):
            stored.append(value)
            continue
        alike = seen.setdefault(text := label(value), {})
        number = alike.setdefault(id(value), len(alike))
        stored.append((f"{text} #{number}" if number else text,))
    return stored


def record_of(rows: Sequence[Sequence[Row]], seeds: Numbers) -> dict[str, Any]:
    """A grid in JSON's types. The seeds become ranges, as [start, stop]."""
    seeds = as_array(seeds)
    breaks = np.flatnonzero(np.diff(seeds) != 1)
    ranges = np.c_[seeds[np.r_[0, breaks + 1]], seeds[np.r_[breaks, -1]] + 1]
    return {"rows": json.loads(json.dumps(rows)), "seeds": ranges.tolist()}


def rows_in(record: Mapping[str, Any]) -> list[list[Row]]:
    return [
        [tuple(tuple(x) if isinstance(x, list) else x for x in row) for row in rows]
        for rows in record["rows"]
    ]


def seeds_of(record: Mapping[str, Any]) -> np.ndarray:
    return np.concatenate([np.arange(start, stop) for start, stop in record["seeds"]])
