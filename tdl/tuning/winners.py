"""Each agent's best setting on each task, and the experiment that runs just those."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from tdl import analysis
from tdl.sweeps.grid.axes import Dimension, dimension
from tdl.sweeps.grid.experiment import Experiment
from tdl.sweeps.grid.labels import LACKING, Named, key_of
from tdl.sweeps.grid.paths import AGENT, OWN, is_of_env
from tdl.sweeps.grid.ties import Tie, Tied
from tdl.sweeps.grid.variants import variants
from tdl.sweeps.store import netcdf


def tuned_dimensions(experiment: Experiment) -> list[Dimension]:
    """The dimensions to choose along."""
    tasks, task_ties = experiment.tasks()
    others = [dim for dim in experiment.dims if not any(dim is task for task in tasks)]
    paths = [path for dim in others for row in dim.columns.get(OWN, ()) for path in row]
    paths += [path for dim in others for path in dim.columns]
    paths += [tie.path for tie in experiment.ties if tie not in task_ties]
    for path in filter(is_of_env, paths):
        raise ValueError(
            f"{path!r} changes the task, which is not to be tuned: make it a shared axis of its own"
        )
    if not (over := [dim for dim in others if list(dim.columns) != [AGENT]]):
        raise ValueError("there is nothing to tune: give axes, or use tdl.sweep")
    return over


def best_settings(
    experiment: Experiment, tuning: xr.Dataset, choose: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """Each agent's settings on each task, by path, with the agent and the task among them."""
    tuning, over = netcdf.storable(tuning), [dim.name for dim in tuned_dimensions(experiment)]
    best = analysis.best(tuning, over=over, held_out=0, **choose)
    failures = tuning.diverged.sum("seed").assign_coords(
        {f"{d} #": (d, np.arange(tuning.sizes[d])) for d in tuning.diverged.dims if d != "seed"}
    )
    tasks = [dim.name for dim in experiment.tasks()[0]]
    for name in _agents(experiment) or [None]:
        own, chosen = failures, best
        if name is not None:
            own = own.isel({experiment.dims[0].name: own.agent.values == name})
            chosen = chosen.sel(agent=name)
        for task in np.ndindex(*(tuning.sizes[d] for d in tasks)):
            at = dict(zip(tasks, task, strict=True))
            cells = own.isel(at)
            for d in over:  # There is no choice if the agent lacks an axis, or all diverged.
                if (found := cells[d].values == chosen[d].isel(at).item()).any():
                    cells = cells.isel({d: found})
            cell = cells.isel(cells.argmin(...))
            yield _settings(experiment, [cell[f"{dim.name} #"].item() for dim in experiment.dims])


def _agents(experiment: Experiment) -> dict[str, Named]:
    return {agent.name: agent for agent in experiment.dims[0].columns.get(AGENT, ())}


def _settings(experiment: Experiment, index: Sequence[int]) -> dict[str, Any]:
    """By path, the listed and the computed values that matter in one cell."""
    dims = [
        Dimension(dim.name, dim.coordinates[[i]], {p: x[[i]] for p, x in dim.columns.items()})
        for dim, i in zip(experiment.dims, index, strict=True)
    ]
    (variant,) = variants(experiment._replace(dims=dims))
    values = {path: x.item(0) for dim in dims for path, x in dim.columns.items()}
    values |= values.pop(OWN, {}) | {path: x.values.item(0) for path, x in variant.tied.items()}
    of_tasks = {path for dim in experiment.tasks()[0] for path in dim.columns}
    return {p: x for p, x in values.items() if p in of_tasks or p not in (variant.unused or ())}


def final_experiment(experiment: Experiment, winners: Sequence[Mapping[str, Any]]) -> Experiment:
    """A sweep over agents and tasks alone, with each setting tied to them."""
    (tasks, task_ties), agents = experiment.tasks(), _agents(experiment)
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
    return Experiment(experiment.setup, [*rows, *tasks], [*task_ties, *chosen])


class _Lookup(Tied):
    """A winner's value on each task."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.names = tuple(paths)
        self.table: dict[Hashable, Any] = {}

    def __call__(self, *values: Any) -> Any:
        return self.table.get(tuple(map(key_of, values)), LACKING)
