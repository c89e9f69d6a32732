"""A request, matched with what a directory holds already."""

import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import numpy as np
import xarray as xr

from tdl.sweeps import editions, engines, fingerprint, plan, records, threads, upgrade, variables
from tdl.sweeps.archive import Archive, runs_in
from tdl.sweeps.axes import dimension
from tdl.sweeps.blocks import as_array
from tdl.sweeps.directory import FORMAT, Directory
from tdl.sweeps.paths import AGENT, ENV
from tdl.sweeps.plan import Part, Plan
from tdl.sweeps.progress import Wanted
from tdl.sweeps.records import Holdings
from tdl.sweeps.request import Means, Request
from tdl.sweeps.results import Results
from tdl.sweeps.runner import Runner
from tdl.sweeps.work import Work


class Stored:
    """A sweep with `out=`.

    A directory holds parts, which never overlap. Each is a product of rows and seeds within one
    variant, with a plan of its own. A request adds parts for the cells that none has.
    """

    def __init__(
        self, path: str | os.PathLike, request: Request, means: Means, *, same_code: bool
    ) -> None:
        self.store, self.means, self.same_code = Directory(path), means, same_code
        self.format = [*(p["format_version"] for p in self.store.plans()), FORMAT][0]
        horizon = upgrade.in_format(request.frame.horizon, self.format)
        self.request = request._replace(frame=request.frame._replace(horizon=horizon))
        frame = request.frame
        self.rows = [records.rows_of(dim) for dim in frame.dims]
        self.grid = records.record_of(self.rows, frame.seeds)
        self.finder = records.Finder(self.grid)
        self.configuration = frame.configuration | {
            "keep_state": request.keep_state,
            "float64": jax.enable_x64.value,
        }
        self.objects: dict[tuple[Any, Any], Any] = {}
        for dim, rows in zip(frame.dims, self.rows, strict=True):
            if len(set(rows)) < len(rows):
                raise ValueError(f"axis {dim.name!r} repeats a value, which out= cannot tell apart")
            self.objects |= records.objects_in(dim, rows)

    def run(self, works: Sequence[Work], progress: Wanted) -> xr.Dataset:
        frame, store = self.request.frame, self.store
        for name in [*frame.coordinates(), *(n for w in works for n in w.variables)]:
            if "/" in name:
                raise ValueError(f"netCDF cannot hold the name {name!r}: rename it without a /")
        parts = self._open(works, progress)
        store.tidy()
        sharded = self.means.shard[1] > 1
        results = Results(frame, partial=True)
        with threads.deferred_sigterm() as check:
            Runner(self.request, self.means, check).run(
                parts, None if sharded else results, progress
            )
        holdings = self._holdings()
        # Whichever shard ends last finds every chunk.
        dataset = holdings.gather(frame, self.grid)[0] if sharded else holdings.labelled(results)
        if not dataset.missing_runs and (self.means.hosts == 1 or jax.process_index() == 0):
            is_all = holdings.plans[-1]["grid"] == self.grid
            self._write_result(dataset if is_all else holdings.everything()[0], holdings)
        return dataset

    def _holdings(self) -> Holdings:
        return Holdings(self.store, Archive(self.store.result))

    def _write_result(self, whole: xr.Dataset, holdings: Holdings) -> None:
        """Replace result.nc, unless that would add nothing or lose something."""

        def is_no_better(old: Archive) -> bool:
            if not old.plans:
                return False
            gain = whole.plans - old.plans, runs_in(whole).sum() - old.runs.sum()
            same_changes = old.attrs.get("code_changes") == whole.attrs.get("code_changes")
            return min(gain) < 0 or (max(gain) == 0 and same_changes)

        if whole.missing_runs and holdings.has_lost_runs():
            message = f"{self.store.path}: {records.LOST}. Until then it stays as it is"
            warnings.warn(message, records.IncompleteWarning, stacklevel=1)
        elif not is_no_better(holdings.archive):
            # Another process may write a fuller one meanwhile.
            self.store.write_result(whole, lambda: is_no_better(Archive(self.store.result)))

    def _open(self, works: Sequence[Work], progress: Wanted) -> list[Part]:
        """The parts that cover the request. If it does not belong, nothing is written."""
        store = self.store
        while True:
            had_result, holdings = store.result.exists(), self._holdings()
            if had_result and not holdings.plans:
                self._refuse("it has a result.nc, but no plan to go on from")
            plans, parts = holdings.plans, self._stored_parts(holdings, progress)
            boxes = [(*w.variant.rows, np.arange(w.shape[-1])) for w in works]
            for part in parts:
                boxes = [rest for box in boxes for rest in _subtract(box, part.places)]
            if not boxes:
                return parts
            new = [record for box in boxes for record in self._new_parts(box)]
            about = {
                "format_version": self.format,
                "configuration": self.configuration,
                "settings": (plans[-1]["settings"] if plans else {}) | self._settings(),
                "versions": fingerprint.versions(),
                "grid": self._union(plans[-1]["grid"]) if plans else self.grid,
            }
            # Another process may get there first. Either way, the next turn reads what is there.
            store.add(len(plans), about | {"parts": new})

    def _stored_parts(self, holdings: Holdings, progress: Wanted) -> list[Part]:
        """The stored parts that the request has cells in. All that can be rebuilt are checked."""
        plans = holdings.plans
        if plans and (
            text := fingerprint.difference(plans[0]["configuration"], self.configuration)
        ):
            self._refuse(text)
        parts, accepted = [], []
        checked: dict[Any, bool] = {}
        for record, chunks in holdings.parts():
            works, agent = self._rebuild(record), self._agent_of(record)
            if agent is None or (AGENT, agent) in self.objects:
                checked[agent] = checked.get(agent) or bool(works)
            if not works:
                continue
            if len(works) > 1:
                self._refuse("its axes are split into programs in another way")
            if text := works[0].variant.finding.difference(record):
                self._refuse(text)
            places = self.finder.places(record)
            part = Part(works[0], self._plan_here(record, works[0]), places, chunks)
            if edition := self._check_code(record, part, progress):
                accepted.append((chunks, edition))
            if all(rows.max() >= 0 for rows in places):
                if self.request.frame.reduction.seed and places[-1].min() < 0:
                    self._refuse("it holds means over seeds, some of which this call leaves out")
                parts.append(part)
        if plans and not (checked and all(checked.values())):
            self._refuse(
                "this call has none of its agents or objects, so its code cannot be checked"
            )
        if accepted and holdings.has_lost_runs():
            self._refuse("its chunks are gone, so a change of code cannot be checked")
        for chunks, edition in accepted:
            chunks.add_edition(edition)
        return parts

    def _agent_of(self, record: dict[str, Any]) -> Any:
        dims = self.request.frame.dims
        return tuple(record["rows"][0][0][0]) if dims and AGENT in dims[0].columns else None

    def _rebuild(self, record: dict[str, Any]) -> list[Work]:
        """The work of a record's grid. There is none if it has objects that the request lacks."""
        dims = []
        for dim, rows in zip(self.request.frame.dims, records.rows_in(record), strict=True):
            try:
                columns = records.columns_of(list(dim.columns), rows, lambda *k: self.objects[k])
            except KeyError:
                return []
            dims.append(dimension(dim.name, columns))
        return self.request.works(dims, records.seeds_of(record))

    def _plan_here(self, record: dict[str, Any], work: Work) -> Plan:
        """The stored plan, on XLA if this machine has no fused engine."""
        stored, wanted = Plan(**record["plan"]), self.means.engine
        if wanted not in ("auto", stored.engine):
            self._refuse(f"engine is {stored.engine!r} there, and {wanted!r} here")
        if stored.engine == "xla":
            return stored
        kind, reason = engines.select(wanted, work.program, self.means.devices[0], by_size=False)
        return stored._replace(engine=kind.name, reason=reason)

    def _check_code(self, record: dict[str, Any], part: Part, progress: Wanted) -> Any:
        runner = Runner(self.request, self.means, None)
        try:
            return editions.check(record, part, runner, same_code=self.same_code, progress=progress)
        except editions.Different as difference:
            why = str(difference)
        self._refuse(why)

    def _new_parts(self, box: Sequence[np.ndarray]) -> Iterator[dict[str, Any]]:
        rows = [[every[i] for i in chosen] for every, chosen in zip(self.rows, box, strict=False)]
        seeds = as_array(self.request.frame.seeds)[box[-1]]
        for work in self._rebuild(records.record_of(rows, seeds)):
            own = [
                [r[i] for i in chosen] for r, chosen in zip(rows, work.variant.rows, strict=True)
            ]
            made = plan.make(work, self.means, stored=True)
            record = records.record_of(own, seeds) | work.variant.finding.record()
            record |= {"plan": made._asdict(), "variables": variables.attributes(work.variables)}
            yield record | fingerprint.edition(work)

    def _settings(self) -> dict[str, Any]:
        """The agents and the tasks as they were given, before any axis changes them."""
        given: dict[str, Any] = {}
        setup = self.request.design.setup
        for kind, path, only in zip(("agent", "env"), (AGENT, ENV), setup, strict=True):
            several = {f"{kind}s.{x}": x.value for (p, _), x in self.objects.items() if p == path}
            given |= several or {kind: only}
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
