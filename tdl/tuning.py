"""Tuning, and then a fair score for the winners."""

import functools
import hashlib
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from tdl import analysis
from tdl.core import checks
from tdl.loop import Horizon
from tdl.sweeps import netcdf, sweep
from tdl.sweeps.axes import Axes, Dimension, dimension
from tdl.sweeps.blocks import Numbers, as_array
from tdl.sweeps.design import Agents, Design, Envs
from tdl.sweeps.directory import Directory
from tdl.sweeps.labels import Named, label
from tdl.sweeps.paths import AGENT, OWN, is_of_env
from tdl.sweeps.reduce import Reduction
from tdl.sweeps.request import check_seeds
from tdl.sweeps.ties import LACKING, Tie, Tied, key_of
from tdl.sweeps.variants import variants
from tdl.sweeps.work import Work

FRESH = 10**6
"""Fresh seeds start at a multiple of this, so they stay the same as the tuning seeds grow."""


class Tuned(NamedTuple):
    tuning: xr.Dataset  # every setting, on the tuning seeds
    final: xr.Dataset | None  # the winners, on fresh seeds; None while other shards are tuning


def tune(
    agent: Agents,
    env: Envs,
    axes: Axes | None = None,
    *,
    seeds: int | Sequence[int],
    final_seeds: int | Sequence[int] | None = None,
    measure: str | None = None,
    maximize: bool | None = None,
    statistic: str = "mean",
    out: str | os.PathLike | None = None,
    shard: str | tuple[int, int] | None = None,
    keep_state: bool = False,
    **options: Any,
) -> Tuned:
    """Sweep, choose each agent's best setting on each task, and run those again on fresh seeds.

    The best of many noisy scores is partly luck. The second runs took no part in the choice.

    Args:
        agent, env, axes, seeds, options: As for `tdl.sweep`.
        final_seeds: How many fresh seeds, by default as many as `seeds`, or the seeds themselves.
        measure, maximize, statistic: What to choose by, as for `analysis.best`.
        out: A directory for both stages. `tdl.load` gives the final one, once that has begun.
        shard: A share of the tuning. The shard that ends last runs the winners.
        keep_state: Keep the final runs' states.

    Returns:
        Both datasets. The final one has the chosen values as coordinates.
    """
    design = Design.of(agent, env, axes)
    fresh = _fresh(check_seeds(seeds), final_seeds)
    _to_tune(design)
    checks.one_of("mean", "median", "iqm")("statistic", statistic)
    checks.one_of(None, True, False)("maximize", maximize)
    _check_measure(design, measure, maximize, options)
    # Choosing takes each seed's score, so only the final runs can be reduced over seeds.
    reduce = options.pop("reduce", None)
    if checks.flag("keep_state", keep_state) and Reduction.of(reduce).seed:
        raise ValueError("keep_state=True keeps every run, so it cannot reduce over seeds")
    first = "time" if any(Reduction.of(reduce)) else None
    store = None if out is None else Directory(out)
    if store and (store.plans() or store.result.exists()):
        raise ValueError(f"{out} holds a sweep that was not tuned: use another directory")
    run: Any = functools.partial(sweep, agent, env, **options)
    tuning = run(design, seeds=seeds, reduce=first, out=store and store.tuning, shard=shard)
    if tuning.attrs.get("missing_runs"):
        return Tuned(tuning, None)
    measure = measure or tuning.attrs["primary"]
    choose = {"measure": measure, "maximize": maximize, "statistic": statistic}
    winners = list(_winners(design, tuning, choose))
    # Other winners are another experiment, whose runs go beside those that are stored.
    text = repr([[(path, label(x)) for path, x in sorted(row.items())] for row in winners])
    folder = store and store.begin_final(hashlib.sha256(text.encode()).hexdigest()[:12])
    final = run(
        _final(design, winners), seeds=fresh, reduce=reduce, keep_state=keep_state, out=folder
    )
    return Tuned(tuning, final)


def _fresh(seeds: Numbers, wanted: Any) -> Numbers:
    """Seeds that are none of `seeds`."""
    chosen = check_seeds(len(seeds) if wanted is None else wanted)
    if isinstance(wanted, range) or np.ndim(wanted):
        if (shared := np.intersect1d(as_array(seeds), as_array(chosen))).size:
            raise ValueError(f"final_seeds must be fresh, but {shared[0]} is among seeds")
        return chosen
    highest = max(seeds[0], seeds[-1]) if isinstance(seeds, range) else int(seeds.max())
    start = (highest // FRESH + 1) * FRESH
    if start + len(chosen) > 2**31:
        raise ValueError("there are too few seeds above those for tuning: list the final_seeds")
    return range(start, start + len(chosen))


def _check_measure(
    design: Design, measure: str | None, maximize: bool | None, options: Mapping[str, Any]
) -> None:
    """Raise now, and not after the tuning, if there will be no way to choose."""
    horizon = Horizon.of(options.get("episodes"), options.get("steps"), options.get("every"))
    recorded: dict[str, Any] = {}
    for variant in variants(design):
        work = Work(variant, range(1), horizon, options.get("measures"), False)
        recorded |= work.variables
        if (name := measure or work.notes["primary"]) in recorded:
            if recorded[name].better is None and maximize is None:
                raise ValueError(f"say whether a higher {name} is better, with maximize=")
            return
    if measure is None:
        raise ValueError("no measure says which way is better: give measure= and maximize=")
    checks.one_of(*recorded)("measure", measure)


def _to_tune(design: Design) -> list[Dimension]:
    """The dimensions to choose along."""
    tasks, task_ties = design.tasks()
    others = [dim for dim in design.dims if not any(dim is task for task in tasks)]
    paths = [path for dim in others for row in dim.columns.get(OWN, ()) for path in row]
    paths += [path for dim in others for path in dim.columns]
    paths += [tie.path for tie in design.ties if tie not in task_ties]
    for path in filter(is_of_env, paths):
        raise ValueError(
            f"{path!r} changes the task, which is not to be tuned: make it a shared axis of its own"
        )
    if not (over := [dim for dim in others if list(dim.columns) != [AGENT]]):
        raise ValueError("there is nothing to tune: give axes, or use tdl.sweep")
    return over


def _winners(
    design: Design, tuning: xr.Dataset, choose: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Each agent's settings on each task, by path, with the agent and the task among them."""
    tuning, over = netcdf.storable(tuning), [dim.name for dim in _to_tune(design)]
    best = analysis.best(tuning, over=over, held_out=0, **choose)
    failures = tuning.diverged.sum("seed").assign_coords(
        {f"{d} #": (d, np.arange(tuning.sizes[d])) for d in tuning.diverged.dims if d != "seed"}
    )
    tasks = [dim.name for dim in design.tasks()[0]]
    for name in _agents(design) or [None]:
        own, chosen = failures, best
        if name is not None:
            own = own.isel({design.dims[0].name: own.agent.values == name})
            chosen = chosen.sel(agent=name)
        for task in np.ndindex(*(tuning.sizes[d] for d in tasks)):
            at = dict(zip(tasks, task, strict=True))
            cells = own.isel(at)
            for d in over:  # There is no choice if the agent lacks an axis, or all diverged.
                if (found := cells[d].values == chosen[d].isel(at).item()).any():
                    cells = cells.isel({d: found})
            cell = cells.isel(cells.argmin(...))
            yield _settings(design, [cell[f"{dim.name} #"].item() for dim in design.dims])


def _agents(design: Design) -> dict[str, Named]:
    return {agent.name: agent for agent in design.dims[0].columns.get(AGENT, ())}


def _settings(design: Design, index: Sequence[int]) -> dict[str, Any]:
    """By path, the listed and the computed values that matter in one cell."""
    dims = [
        Dimension(dim.name, dim.coordinates[[i]], {p: x[[i]] for p, x in dim.columns.items()})
        for dim, i in zip(design.dims, index, strict=True)
    ]
    (variant,) = variants(design._replace(dims=dims))
    values = {path: x.item(0) for dim in dims for path, x in dim.columns.items()}
    values |= values.pop(OWN, {}) | {path: x.values.item(0) for path, x in variant.tied.items()}
    of_tasks = {path for dim in design.tasks()[0] for path in dim.columns}
    return {p: x for p, x in values.items() if p in of_tasks or p not in variant.unused}


def _final(design: Design, winners: Sequence[Mapping[str, Any]]) -> Design:
    """A sweep over agents and tasks alone, with each setting tied to them."""
    (tasks, task_ties), agents = design.tasks(), _agents(design)
    keys = [path for dim in tasks for path in dim.columns]
    given = {AGENT, *keys, *(tie.path for tie in task_ties)}
    lookups: dict[tuple[str | None, str], _Lookup] = {}
    for row in winners:
        name = row[AGENT].name if agents else None
        for path in (path for path in row if path not in given):
            lookup = lookups.setdefault((name, path), _Lookup(keys))
            lookup.table[tuple(key_of(row[key]) for key in keys)] = row[path]
    chosen = [Tie(path, rule, name, noted=True) for (name, path), rule in lookups.items()]
    rows = [dimension("agent", {AGENT: list(agents.values())})] if agents else []
    return Design(design.setup, [*rows, *tasks], [*task_ties, *chosen])


class _Lookup(Tied):
    """A winner's value on each task."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.names = tuple(paths)
        self.table: dict[Hashable, Any] = {}

    def __call__(self, *values: Any) -> Any:
        return self.table.get(tuple(map(key_of, values)), LACKING)
