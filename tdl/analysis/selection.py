"""The best setting, and an honest score for it."""

import json
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from tdl.analysis import bootstrap, grouping, layout
from tdl.analysis.runs import Data, measured, scored, sign
from tdl.analysis.summaries import summary_of
from tdl.core import checks

LIMITS = {"lam": (0, 1), "gamma": (0, 1), "epsilon": (0, 1), "n": (1,), "planning_steps": (0,)}
"""Values that no grid can go beyond, and which are therefore no edge."""


class SelectionWarning(UserWarning):
    """The best setting may lie outside the grid, or could not be judged on every run."""


class Choice(NamedTuple):
    """The best cell of each group. All are arrays over the groups."""

    runs: xr.DataArray  # Its runs to score, with NaN for the rest.
    settings: dict[str, xr.DataArray]  # Its value on each axis that was tuned.
    on_edge: xr.DataArray
    rejected: xr.DataArray


def best(
    data: Data,
    measure: str | None = None,
    *,
    over: str | Iterable[str] | None = None,
    maximize: bool | None = None,
    held_out: float = 0.5,
    statistic: str = "mean",
    **options: Any,
) -> xr.Dataset:
    """Each agent's best setting on each task, chosen on the first seeds and scored on the rest.

    The best of many noisy scores is partly luck, so it flatters its setting. Seeds that took no
    part in the choice do not. A setting that diverged on any seed is never chosen.

    Args:
        over: The axes to choose along; by default all but `agent`, `env` and `env.*`. Each value
            of the rest gets a choice of its own.
        maximize: Whether higher is better, if the measure does not say.
        held_out: The share of the seeds to score on. 0 chooses and scores on them all, as most
            published figures do.
        statistic, options: As for `summarize`.

    Returns:
        The chosen value of each axis, the `summarize` of the held-out seeds, `on_edge`, and
        `rejected`, the number of settings that diverged. If all did, the choice is NaN and its
        estimate is the worst value. It is also NaN on an axis that the agent lacks.
    """
    values = flagged(data, measure, maximize)
    if not (axes := tunable(values, over)):
        raise ValueError(
            "there is no axis to choose along: use summarize, or over='agent' for the best agent"
        )
    choice = choose(values, axes, held_out, statistic)
    summary = summary_of(scored(choice.runs), statistic, **options)
    result = summary.assign(choice.settings).assign(
        rejected=choice.rejected, on_edge=choice.on_edge
    )
    return result[list(dict.fromkeys([*choice.settings, *result.data_vars]))]


def tuned(
    data: Data,
    measure: str | None = None,
    *,
    over: str | Iterable[str] | None = None,
    maximize: bool | None = None,
    held_out: float = 0.5,
    statistic: str = "mean",
) -> xr.DataArray:
    """The held-out runs of the settings that `best` chooses, with those settings as coordinates.

    Unlike `best`, it does not pass over a setting for diverging on a held-out seed: that run scores
    the worst value. Where there is nothing to choose between, it gives every run.
    """
    values = flagged(data, measure, maximize)
    axes = tunable(values, over)
    members = grouping.groups(values, axes)
    if members.sizes[grouping.MEMBER] == 1:
        cell = members.isel({grouping.MEMBER: 0})
        return values if not axes else _take(values, cell).where(cell >= 0)
    choice = choose(values, axes, held_out, statistic, blind=True)
    attrs = {"tied_to": json.dumps(choice.rejected.dims)}
    chosen = {axis: (x.dims, x.values, attrs) for axis, x in choice.settings.items()}
    return choice.runs.assign_coords(chosen)


def flagged(data: Data, measure: str | None, maximize: bool | None) -> xr.DataArray:
    """The measure. If it does not itself show divergence, as a count, the dataset's flags do."""
    values = measured(data, measure, maximize)
    if "worst" in values.attrs:
        return values
    if not isinstance(data, xr.Dataset) or "diverged" not in data:
        if "measure" in values.attrs:
            raise ValueError(f"{values.name} does not show which runs diverged: pass the dataset")
        return values
    return values.where(data.diverged != 1, -sign(values) * np.inf).assign_attrs(values.attrs)


def tunable(values: xr.DataArray, over: str | Iterable[str] | None = None) -> list[str]:
    """The axes that `over` names."""
    if over is None:
        return [
            dim
            for dim in layout.dimensions(values)
            if dim not in layout.cases(values)
            and dim not in values.attrs.get("dimensions", "").split()
            # A list may hold nothing but tasks.
            and not ((along := layout.paths(values, dim)) and all(map(layout.is_task, along)))
        ]
    axes = layout.named(values, over, "over")
    if tasks := [axis for axis in axes if layout.is_task(axis)]:
        raise ValueError(f"{tasks[0]} tells tasks apart, and a task is not a setting to tune")
    return axes


def choose(
    values: xr.DataArray, over: list[str], held_out: float, statistic: str, *, blind: bool = False
) -> Choice:
    """Choose along the axes `over`, and warn of what may be wrong with the choice.

    A `blind` choice does not see even whether a held-out run diverged.
    """
    bootstrap.check_statistic("statistic", statistic)
    held_out, direction = checks.fraction("held_out", held_out), sign(values)
    members = grouping.groups(values, over)
    like, index = members.isel({grouping.MEMBER: 0}), members.values
    scores, diverged = (x.values.reshape(-1, values.sizes["seed"]) for x in scored(values))
    ran = ~np.isnan(scores)
    counts = np.where(index >= 0, ran.sum(1)[index], 0)
    choosing, scoring = _split(ran, held_out)

    gain = direction * bootstrap.estimate(np.where(choosing, scores, np.nan), statistic)
    rejected = (counts > 0) & (diverged & (choosing | (not blind))).any(1)[index]
    # On a few lucky runs, an unfinished setting would beat those that have run them all.
    judged = np.logical_and(choosing.any(1), scoring.any(1))[index] & (counts > 0)
    judged &= 2 * counts >= counts.max(-1, keepdims=True)
    eligible = judged & ~rejected & np.isfinite(gain[index])
    found, present = eligible.any(-1), judged.any(-1)
    winner = np.where(eligible, gain[index], -np.inf).argmax(-1)
    winner = np.where(found, winner, counts.argmax(-1))
    cell = like.copy(data=np.take_along_axis(index, winner[..., None], -1)[..., 0])

    if left_out := int(((counts > 0) & ~judged).sum()):
        _warn(f"{left_out} settings have too few finished runs to judge, and are left out")
    if lost := int((present & ~found).sum()):
        _warn(f"in {lost} of {present.sum()} choices, no setting has a finite score")
    runs = _take(values, cell).where(like.copy(data=found), -direction * np.inf)
    kept = xr.DataArray(scoring[cell.values] & present[..., None], dims=(*like.dims, "seed"))
    runs = _only(runs, kept).assign_attrs(values.attrs)

    settings, on_edge = {}, np.zeros_like(found)
    for axis in _chosen_axes(values, over, members):
        x, has = layout.column(values, axis), ~layout.lacks(values, axis)
        chosen, known = like.copy(data=x[cell.values, ...]), found & has[cell.values]
        settings[axis] = chosen if known.all() else chosen.where(like.copy(data=known))
        edge = known & _at_edge(axis, chosen.values, x[index], has[index] & (counts > 0))
        edge = edge & (axis in layout.axes(values))  # A tie is at an edge when its source is.
        on_edge = on_edge | edge
        if edge.any():
            ends = " and ".join(f"{end:g}" for end in np.unique(chosen.values[edge]))
            _warn(f"the best {axis} is at the edge of the grid, at {ends}: a wider grid may win")
    count = (rejected & ~layout.repeats(values, over)[index]).sum(-1)
    return Choice(runs, settings, like.copy(data=on_edge), like.copy(data=count))


def _split(ran: np.ndarray, held_out: float) -> tuple[np.ndarray, np.ndarray]:
    """Of the runs [cells, seeds] that each cell has, those to choose on and those to score on."""
    if held_out == 0:
        return ran, ran
    counts = ran.sum(1, keepdims=True)
    first = counts - np.round(counts * held_out)
    if not ((first > 0) & (first < counts)).any():
        raise ValueError(
            f"held_out={held_out} of {counts.max()} seeds leaves none to choose or score on"
        )
    early = ran.cumsum(1) <= first
    return ran & early, ran & ~early


def _take(values: xr.DataArray, cell: xr.DataArray) -> xr.DataArray:
    """The runs of the given cells, with the coordinates of `cell` and those that vary in a run."""
    dims = layout.dimensions(values)
    if not dims:
        return values
    places = np.unravel_index(cell.values.clip(0), [values.sizes[d] for d in dims])
    bare = values.drop_vars([n for n, x in values.coords.items() if {*x.dims} <= {*dims}])
    picks = {f"_{d}": xr.Variable(cell.dims, place) for d, place in zip(dims, places, strict=True)}
    taken = bare.rename({d: f"_{d}" for d in dims}).isel(picks)
    return taken.assign_coords(cell.coords).transpose(*cell.dims, "seed", ...)


def _only(runs: xr.DataArray, kept: xr.DataArray) -> xr.DataArray:
    """The runs that are `kept`. The others look as if they never ran, or go with their seed."""
    seeds = kept.values.reshape(-1, kept.sizes["seed"]).any(0)
    runs, kept = runs.isel(seed=seeds), kept.isel(seed=seeds)
    if (weight := runs.attrs.get("weight")) in runs.coords and not kept.all():
        runs = runs.assign_coords({weight: runs[weight].variable.where(kept.variable)})
    return runs.where(kept)


def _chosen_axes(values: xr.DataArray, over: list[str], members: xr.DataArray) -> list[str]:
    """The axes that a choice settles: those named, their lists' paths, and their ties."""
    along = [path for axis in over if axis in values.dims for path in layout.paths(values, axis)]
    named = {*over, *along}
    tied = [
        name
        for name, sources in layout.ties(values).items()
        if named & {*sources, *values[name].dims}
    ]
    return [axis for axis in dict.fromkeys([*over, *along, *tied]) if axis not in members.coords]


def _at_edge(axis: str, chosen: np.ndarray, tried: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Whether a better value could lie beyond the chosen one, of those [..., members] tried."""
    if chosen.dtype.kind not in "iuf":
        return np.zeros(chosen.shape, bool)
    below, above = (
        np.any(valid & side(tried, chosen[..., None]), -1) for side in (np.less, np.greater)
    )
    return (below != above) & ~np.isin(chosen, LIMITS.get(axis.rpartition(".")[2], ()))


def _warn(message: str) -> None:
    warnings.warn(message, SelectionWarning, stacklevel=4)
