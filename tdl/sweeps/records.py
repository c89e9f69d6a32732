"""Axes and seeds in JSON's types, and the results that a directory holds."""

import collections
import copy
import functools
import json
import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from tdl.core import memory
from tdl.loop import Horizon
from tdl.sweeps import upgrade
from tdl.sweeps.archive import Archive, runs_in
from tdl.sweeps.axes import Dimension, dimension
from tdl.sweeps.blocks import Block, Numbers, as_array, blocks
from tdl.sweeps.directory import Chunks, Damaged, Directory
from tdl.sweeps.files import Arrays
from tdl.sweeps.findings import Finding
from tdl.sweeps.frame import Frame
from tdl.sweeps.labels import Named, label, unnamed
from tdl.sweeps.paths import AGENT, OWN
from tdl.sweeps.reduce import Reduction
from tdl.sweeps.results import Results

Row: TypeAlias = tuple[Hashable, ...]
"""A dimension's value for each of its paths. An object stands as a tuple of its label."""

LOST = "result.nc has means over runs whose chunks are gone, which the calls that made them restore"


class IncompleteWarning(UserWarning):
    """Some runs of a stored sweep have yet to finish."""


def load(directory: str | os.PathLike) -> xr.Dataset:
    """The results in a sweep's directory, finished or not. This needs none of the sweep's code.

    The dataset spans every value and seed that the directory has been asked for. Cells with no
    run are NaN, and `finished` marks the others. If any of them were asked for there is a warning,
    and `attrs["missing_runs"]` counts them. Means over seeds are of the `runs` that have finished.
    What is gone or damaged is made up for by result.nc.

    The directory of `tdl.tune` gives the winners' runs, or until those begin the tuning.
    """
    store = Directory(directory).last_stage()
    archive = Archive(store.result)
    try:
        holdings = Holdings(store, archive)
    except Damaged as error:
        if not archive.attrs:
            raise
        if any(store.path.glob("plan-*")):
            warnings.warn(f"{error}. This is result.nc alone", IncompleteWarning, 2)
        return archive.dataset
    if not holdings.plans:
        if store.result.is_file():
            return archive.dataset
        raise FileNotFoundError(f"{directory} holds no sweep: give the directory that was its out=")
    dataset, asked = holdings.everything()
    if dataset.missing_runs and holdings.has_lost_runs():
        if archive.plans < len(holdings.plans):
            warnings.warn(f"{directory}: {LOST}. This is result.nc alone", IncompleteWarning, 2)
        return archive.dataset
    if dataset.missing_runs:
        warnings.warn(f"{directory}: {_what_is_missing(dataset, asked)}", IncompleteWarning, 2)
    return dataset


class Holdings:
    """The plans that a directory has now, and their chunks, with result.nc as a backup."""

    def __init__(self, store: Directory, archive: Archive) -> None:
        """The archive must be read first, or another process could put it ahead of the plans."""
        self.store, self.archive, self.plans = store, archive, store.plans()
        if archive.plans > len(self.plans):
            raise Damaged(
                f"{store.path} has a result.nc, but no plan to go on from: tdl.load opens it, and "
                "more runs need another directory"
            )
        covered = self.plans[: archive.plans]
        if covered and not archive.spans(frame_of(covered[-1]).coordinates()):
            raise Damaged(f"{store.result} does not match the plans: move it away, or restore them")

    def parts(self) -> Iterator[tuple[dict[str, Any], Chunks]]:
        """Each part's record, and its files."""
        covered = self.plans[: self.archive.plans]
        finder = Finder(covered[-1]["grid"]) if covered else None
        for number, record, chunks in self.store.parts(self.plans):
            if finder and number < len(covered):
                chunks.backup = functools.partial(self._backup, finder.places(record))
            yield record, chunks

    def gather(self, frame: Frame, record: Mapping[str, Any]) -> tuple[xr.Dataset, np.ndarray]:
        """The chunks in a frame, whose grid has this record, and the runs asked of each cell."""
        results, finder = Results(frame, partial=True), Finder(record)
        asked = np.zeros(results.shape, int if results.reduced else bool)
        for part, chunks in self.parts():
            places = finder.places(part)
            *settings, seeds = (rows[rows >= 0] for rows in places)
            if results.reduced:
                asked[np.ix_(*settings, np.zeros(1, int))] += len(seeds)
            else:
                asked[np.ix_(*settings, seeds)] = True
            for block in blocks(places, part["plan"]["block"]):
                if (chunk := chunks.read(block)) is not None:
                    if not results.arrays:
                        _check_size(chunk, results.shape, self.store)
                    results.put(block.places, chunk)
        unasked = math.prod(frame.shape) - int(asked.sum())
        return self.labelled(results, unasked), asked[..., 0] if results.reduced else asked

    def everything(self) -> tuple[xr.Dataset, np.ndarray]:
        finder = Finder(record := self.plans[-1]["grid"])
        parts = [part for plan in self.plans for part in plan["parts"]]
        findings = [Finding.of(finder.places(part)[:-1], part) for part in parts]
        return self.gather(frame_of(self.plans[-1])._replace(findings=findings), record)

    def has_lost_runs(self) -> bool:
        """Whether result.nc has means over runs whose chunks are gone."""
        if not self.archive.plans or "seed" not in self.plans[0]["configuration"]["reduce"]:
            return False
        then = copy.copy(self)
        then.plans = self.plans[: self.archive.plans]
        return bool((runs_in(then.everything()[0]) < self.archive.runs).any())

    def labelled(self, results: Results, unasked: int = 0) -> xr.Dataset:
        """The dataset, with what a reader who has no tdl needs to know about it."""
        first, parts = self.plans[0], self.store.parts(self.plans)
        for plan in self.plans:
            for record in plan["parts"]:
                results.described |= record.get("variables", {})
        configuration = first["configuration"] | {"settings": self.plans[-1]["settings"]}
        changes = [
            x["check"] | {"versions": x["versions"]} for *_, c in parts for x in c.editions()
        ]
        dataset = results.dataset().assign_attrs(
            format_version=first["format_version"],
            configuration=json.dumps(configuration),
            versions=json.dumps(first["versions"]),
            plans=len(self.plans),
            missing_runs=results.missing - unasked,
            **({"code_changes": json.dumps(changes)} if changes else {}),
        )
        if first["format_version"] > 1:
            return dataset
        records = (record for plan in self.plans for record in plan["parts"])
        return upgrade.with_attributes(
            dataset, [m for x in records for m in x["settings"]["measures"]]
        )

    def _backup(self, places: Sequence[np.ndarray], block: Block) -> Arrays | None:
        return self.archive.chunk([rows[cut] for rows, cut in zip(places, block.cut, strict=True)])


def _check_size(chunk: Mapping[str, np.ndarray], shape: Sequence[int], store: Directory) -> None:
    each = sum(x.itemsize * math.prod(x.shape[len(shape) :]) for x in chunk.values() if x.ndim)
    way_out = "ask tdl.sweep for a part of it, with the same out="
    memory.require(each * math.prod(shape), f"the result in {store.path}", way_out)


def _what_is_missing(dataset: xr.Dataset, asked: np.ndarray) -> str:
    lacking = dataset.diverged.copy(data=runs_in(dataset) < asked)
    places = []
    for name in lacking.dims:
        values = lacking[name].values[lacking.any([d for d in lacking.dims if d != name]).values]
        if len(values) < lacking.sizes[name]:
            more = f" and {len(values) - 5:,} more" if len(values) > 5 else ""
            places.append(f"{name} {', '.join(map(label, values[:5]))}{more}")
    where = f", at {'; '.join(places)}" if places else ""
    return f"{dataset.missing_runs:,} of {asked.sum():,} runs are missing{where}"


def frame_of(plan: dict[str, Any]) -> Frame:
    """The frame of all that a directory has been asked for. Objects appear as their labels."""
    given, dims = plan["configuration"], []
    for (name, paths), rows in zip(given["axes"], rows_in(plan["grid"]), strict=True):
        columns = columns_of(paths, rows, lambda _, key: Named(key[0], None))
        dims.append(dimension(name, columns))
    horizon = Horizon(given["episodes"], given["steps"], given["every"])
    horizon = upgrade.in_format(horizon, plan["format_version"])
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
