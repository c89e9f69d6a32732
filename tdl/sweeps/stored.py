"""A request, matched with what a directory holds already."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
import xarray as xr

from tdl.sweeps import engines, fingerprint, grid, plan, records, threads
from tdl.sweeps.blocks import as_array, blocks
from tdl.sweeps.directory import Chunks, Directory
from tdl.sweeps.paths import AGENT
from tdl.sweeps.plan import Part, Plan
from tdl.sweeps.progress import Wanted
from tdl.sweeps.request import Means, Request
from tdl.sweeps.results import Results
from tdl.sweeps.runner import Runner
from tdl.sweeps.work import Work


class Stored:
    """A sweep with `out=`.

    A directory holds parts, which never overlap. Each is a product of rows and seeds within one
    variant, with a plan of its own. A request adds parts for the cells that none has.
    """

    def __init__(self, path: str | os.PathLike, request: Request, means: Means) -> None:
        self.store, self.request, self.means = Directory(path), request, means
        frame = request.frame
        self.rows = [records.rows_of(dim) for dim in frame.dims]
        self.grid = records.record_of(self.rows, frame.seeds)
        self.finder = records.Finder(self.grid)
        self.configuration = frame.configuration | {
            "keep_state": request.keep_state,
            "float64": jax.enable_x64.value,
        }
        self.versions = fingerprint.versions()
        self.objects: dict[tuple[str, Any], Any] = {}
        self.programs: dict[Any, str] = {}
        for dim, rows in zip(frame.dims, self.rows, strict=True):
            if len(set(rows)) < len(rows):
                raise ValueError(f"axis {dim.name!r} repeats a value, which out= cannot tell apart")
            for (path, column), keys in zip(
                dim.columns.items(), zip(*rows, strict=True), strict=True
            ):
                self.objects |= {(path, k): x for k, x in zip(keys, column, strict=True)}

    def run(self, works: Sequence[Work], progress: Wanted) -> xr.Dataset:
        frame, store = self.request.frame, self.store
        for name in [*(d.name for d in frame.dims), *(n for w in works for n, _ in w.measures)]:
            if "/" in name:
                raise ValueError(f"netCDF cannot hold the name {name!r}: rename it without a /")
        parts = self._open(works)
        store.tidy()
        sharded = self.means.shard[1] > 1
        results = Results(frame, partial=True)
        with threads.deferred_sigterm() as check:
            Runner(self.request, self.means, check).run(
                parts, None if sharded else results, progress
            )
        plans = store.plans()
        if sharded:  # Whichever shard ends last finds every chunk.
            results = records.gather(store, plans, frame, self.grid)
        dataset = records.labelled(results, plans)
        if not results.missing and (self.means.hosts == 1 or jax.process_index() == 0):
            whole, everything = dataset, plans[-1]["grid"]
            if everything != self.grid:
                found = records.gather(store, plans, records.frame_of(plans[-1]), everything)
                whole = records.labelled(found, plans)
            changed = any(part.chunks and part.chunks.written for part in parts)
            if changed or not store.has_result(whole.attrs):
                store.write_result(whole)
        return dataset

    def _open(self, works: Sequence[Work]) -> list[Part]:
        """The parts that cover the request. If it does not belong, nothing is written."""
        store = self.store
        while True:
            had_result, plans = store.result.exists(), store.plans()
            if had_result and not plans:
                self._refuse("it has a result.nc, but no plan to go on from")
            parts = self._stored_parts(plans)
            boxes = [(*w.variant.rows, np.arange(w.shape[-1])) for w in works]
            for part in parts:
                boxes = [rest for box in boxes for rest in _subtract(box, part.places)]
            if not boxes:
                return parts
            new = [record for box in boxes for record in self._new_parts(box)]
            about = {
                "configuration": self.configuration,
                "settings": (plans[-1]["settings"] if plans else {}) | self._settings(),
                "versions": self.versions,
                "grid": self._union(plans[-1]["grid"]) if plans else self.grid,
            }
            # Another process may get there first. Either way, the next turn reads what is there.
            store.add(len(plans), about | {"parts": new})

    def _stored_parts(self, plans: list[dict[str, Any]]) -> list[Part]:
        """The stored parts that the request has cells in. All that can be rebuilt are checked."""
        if plans and (
            text := fingerprint.difference(plans[0]["configuration"], self.configuration)
        ):
            self._refuse(text)
        parts = []
        checked: dict[Any, bool] = {}
        for record, chunks in self.store.parts(plans):
            works, agent = self._rebuild(record), self._agent_of(record)
            if agent is None or (AGENT, agent) in self.objects:
                checked[agent] = checked.get(agent) or bool(works)
            if not works:
                continue
            if len(works) > 1:
                self._refuse("its axes are split into programs in another way")
            places = self.finder.places(record)
            part = Part(works[0], self._plan_here(record, works[0]), places, chunks)
            self._verify(record, part, chunks)
            if all(rows.max() >= 0 for rows in places):
                if self.request.frame.reduction.seed and places[-1].min() < 0:
                    self._refuse("it holds means over seeds, some of which this call leaves out")
                parts.append(part)
        if plans and not (checked and all(checked.values())):
            self._refuse(
                "this call has none of its agents or objects, so its code cannot be checked"
            )
        return parts

    def _agent_of(self, record: dict[str, Any]) -> Any:
        dims = self.request.frame.dims
        return tuple(record["rows"][0][0][0]) if dims and AGENT in dims[0].columns else None

    def _rebuild(self, record: dict[str, Any]) -> list[Work]:
        """The work of a record's grid. There is none if it has objects that the request lacks."""
        dims = []
        for dim, rows in zip(self.request.frame.dims, records.rows_in(record), strict=True):
            columns = {}
            for path, keys in zip(dim.columns, zip(*rows, strict=True), strict=True):
                if any(isinstance(k, tuple) and (path, k) not in self.objects for k in keys):
                    return []
                values = [self.objects[path, k] if isinstance(k, tuple) else k for k in keys]
                columns[path] = grid.column(path, values)
            dims.append(grid.Dimension(dim.name, np.arange(len(rows)), columns))
        return self.request.works(dims, records.seeds_of(record))

    def _plan_here(self, record: dict[str, Any], work: Work) -> Plan:
        """The stored plan, on XLA if this machine has no fused engine."""
        stored, wanted = Plan(**record["plan"]), self.means.engine
        if wanted not in ("auto", stored.engine):
            self._refuse(f"engine is {stored.engine!r} there, and {wanted!r} here")
        if stored.engine == "xla":
            return stored
        kind, reason = engines.select(wanted, work.example, self.means.devices[0], by_size=False)
        return stored._replace(engine=kind.name, reason=reason)

    def _verify(self, record: dict[str, Any], part: Part, chunks: Chunks) -> None:
        work = part.work
        if text := fingerprint.difference(record["settings"], fingerprint.settings(work)):
            self._refuse(text)
        chunks.program = self._program(work)
        same_inputs = fingerprint.same_inputs(record["inputs"], fingerprint.inputs(work))
        if chunks.program == record["program"] and same_inputs:
            return
        changed = "the code of the agent, the environment or a measure has changed"
        if not (upgrade := fingerprint.difference(record["versions"], self.versions)):
            self._refuse(changed)
        # Other libraries trace the same code in other ways, so only its results can tell.
        for block in blocks([range(n) for n in work.shape], part.plan.block):
            if (old := chunks.read(block)) is not None:
                new = Runner(self.request, self.means, None).recompute(part, block)
                if not fingerprint.same_results(old, new):
                    self._refuse(f"a finished chunk now comes out otherwise, and {upgrade}")
                return

    def _program(self, work: Work) -> str:
        leaves, structure = jax.tree.flatten(work.example)
        key = structure, tuple((x.shape, x.dtype) for x in leaves)
        if key not in self.programs:
            self.programs[key] = fingerprint.program(work)
        return self.programs[key]

    def _new_parts(self, box: Sequence[np.ndarray]) -> Iterator[dict[str, Any]]:
        rows = [[every[i] for i in chosen] for every, chosen in zip(self.rows, box, strict=False)]
        seeds = as_array(self.request.frame.seeds)[box[-1]]
        for work in self._rebuild(records.record_of(rows, seeds)):
            own = [
                [r[i] for i in chosen] for r, chosen in zip(rows, work.variant.rows, strict=True)
            ]
            made = plan.make(work, self.means, keep_state=self.request.keep_state, stored=True)
            yield records.record_of(own, seeds) | {
                "plan": made._asdict(),
                "settings": fingerprint.settings(work),
                "program": self._program(work),
                "inputs": fingerprint.inputs(work),
                "versions": self.versions,
            }

    def _settings(self) -> dict[str, Any]:
        """The agents and the environment as they were given, before any axis changes them."""
        agent, env = self.request.setup
        agents = {f"agents.{k[0]}": x for (path, k), x in self.objects.items() if path == AGENT}
        given = (agents or {"agent": agent}) | {"env": env}
        return {k: v for path, x in given.items() for k, v in fingerprint.describe(x, path)}

    def _union(self, old: dict[str, Any]) -> dict[str, Any]:
        """A grid with all the rows and seeds of both: the request's own, if that has them."""
        if all(rows.min() >= 0 for rows in self.finder.places(old)):
            return self.grid
        pairs = zip(records.rows_in(old), self.rows, strict=True)
        seeds = np.union1d(records.seeds_of(old), records.seeds_of(self.grid))
        return records.record_of([list(dict.fromkeys(a + b)) for a, b in pairs], seeds)

    def _refuse(self, why: str) -> NoReturn:
        raise ValueError(
            f"{self.store.path} holds another experiment: {why}. Use another directory"
        )


def _subtract(box: Sequence[np.ndarray], taken: Sequence[Any]) -> Iterator[Any]:
    """Products of rows that do not overlap, and together are `box` without `taken`."""
    masks = [np.isin(rows, gone) for rows, gone in zip(box, taken, strict=True)]
    if not all(mask.any() for mask in masks):
        yield box
        return
    rest = list(box)
    # New seeds come first, which keeps the grid's settings whole.
    for axis in (-1, *range(len(box) - 1)):
        if not masks[axis].all():
            rest[axis] = box[axis][~masks[axis]]
            yield tuple(rest)
        rest[axis] = box[axis][masks[axis]]
