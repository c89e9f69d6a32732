"""The plots of a report. Axes that a plot does not show are at the setting that it prints."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdl import analysis
from tdl.analysis import grouping, layout
from tdl.analysis.plots import style
from tdl.analysis.plots.panels import share_legend
from tdl.cli.reporting import Report, quietly

MOST_CURVES = 10
MOST_PANELS = 36

Panel = tuple[str, Callable[..., Any]]
"""A title, and a function that draws on `ax=`."""


class Case(NamedTuple):
    """One agent on one task."""

    names: dict[str, Any]
    values: xr.DataArray
    best: dict[str, Any]  # By axis, the value that the report prints.

    def at_best(self, *shown: str) -> tuple[dict[str, Any], xr.DataArray]:
        """The setting of the dimensions that are not shown, and the runs under it."""
        values = self.values
        picks: dict[str, Any] = {}
        for dim in (d for d in layout.dimensions(values) if d not in shown):
            matches = np.flatnonzero(values[dim].values == self.best.get(dim))
            # With no best setting, it is the one with most runs that is nearest the middle.
            counts = values.count([d for d in values.dims if d != dim]).values
            fullest = np.flatnonzero(counts == counts.max())
            place = matches[0] if matches.size else fullest[len(fullest) // 2]
            picks |= _setting(values, dim, place)
            values = values.isel({dim: place})
        return picks, values


def figures(report: Report) -> Iterator[tuple[str, Figure]]:
    """Each file's name, and its figure."""
    cases, options = list(_cases(report)), {"statistic": report.statistic}
    panels: dict[str, list[Panel]] = {
        name: [] for name in ("learning_curves", "sensitivity", "heat_map", "settings")
    }
    if layout.time_of(report.values):
        tasks: dict[str, list[Case]] = {}
        for case in cases:
            title = style.caption({a: v for a, v in case.names.items() if a != "agent"})
            tasks.setdefault(title, []).append(case)
        for title, agents in tasks.items():
            panels["learning_curves"].append((title, partial(_learning_curves, report, agents)))
    for case in cases:
        grid = case._replace(values=grouping.as_grid(case.values))
        sizes = {d: n for d in layout.dimensions(grid.values) if (n := grid.values.sizes[d]) > 1}
        numeric = [d for d in sizes if style.is_numeric(grid.values[d])]
        numeric.sort(key=lambda d: (d != "alpha", -sizes[d]))
        if numeric:
            x, *rest = numeric
            curves = [d for d in (*rest, *sizes) if d != x and sizes[d] <= MOST_CURVES][:1]
            fixed, values = grid.at_best(x, *curves)
            draw = partial(analysis.sensitivity_curves, values, x=x, **options)
            panels["sensitivity"].append((style.caption(case.names | fixed), draw))
        if len(numeric) > 1:
            fixed, values = grid.at_best(*numeric[:2])
            draw = partial(analysis.heat_map, values, x=x, y=rest[0], **options)
            panels["heat_map"].append((style.caption(case.names | fixed), draw))
        # An agent's own grid is stored as a list too, but the plots above show it better.
        source = grid if "agent" in report.cases and "agent" not in report.values.dims else case
        for dim in layout.dimensions(source.values):
            fixed, values = source.at_best(dim)
            for path in layout.paths(values, dim) if values.sizes[dim] > 1 else ():
                points = partial(_settings, values, path, **options)
                panels["settings"].append((style.caption(case.names | fixed), points))
    if report.overall is not None:
        chances = analysis.probability_of_improvement(report.winners)
        panels["aggregate"] = [
            ("", partial(analysis.interval_plot, report.overall)),
            ("", partial(analysis.interval_plot, chances)),
            ("", partial(analysis.profile_curves, report.winners)),
        ]
    agents_across = len({str(case.names.get("agent")) for case in cases})
    for name, drawn in panels.items():
        if drawn:
            by_case = name in ("sensitivity", "heat_map") and 1 < agents_across < len(drawn)
            columns = agents_across if by_case and len(drawn) == len(cases) else None
            yield f"{name}.png", _figure(name, drawn, columns)


def _cases(report: Report) -> Iterator[Case]:
    rows: list[dict[str, Any]] = [] if report.best is None else analysis.rows(report.best)
    varied = [a for a in report.cases if len(layout.levels(report.values[a].values)[0]) > 1]
    for names, values in grouping.parts(report.values, report.cases):
        same = (row for row in rows if all(row[a] == v for a, v in names.items() if a in row))
        yield Case({a: names[a] for a in varied}, grouping.without_lacked(values), next(same, {}))


def _figure(name: str, panels: list[Panel], columns: int | None) -> Figure:
    if len(panels) > MOST_PANELS:
        warnings.warn(f"{name}.png shows {MOST_PANELS} of {len(panels)} panels", stacklevel=2)
    panels = panels[:MOST_PANELS]
    axes = style.panels(len(panels), columns, Figure(layout="constrained"))
    for ax, (title, draw) in zip(axes, panels, strict=True):
        draw(ax=ax)
        ax.set_title(title, fontsize="medium")
    return share_legend(axes)


def _learning_curves(report: Report, agents: list[Case], ax: Axes) -> None:
    """Each agent's best setting or, for one agent, the best for each value of a short axis."""
    for case in agents if len(agents) > 1 else _along_short_axis(report, agents[0]):
        setting, values = case.at_best()
        drawn = len(ax.lines)
        analysis.learning_curves(values, ax=ax, statistic=report.statistic, legend=False)
        for curve in ax.lines[drawn : drawn + 1]:
            names = {a: v for a, v in case.names.items() if not layout.is_task(a)}
            tied = {
                a: values[a].item()
                for a in report.tied
                if a in values.coords and not layout.is_task(a)
            }
            caption = style.caption(
                names | setting | {a: x for a, x in tied.items() if x == x and x != ""}
            )
            curve.set_label(caption + (" (diverged)" if np.isinf(values).all() else ""))
            if report.reduced:
                mean, margin = values.values[0], values.margin.values
                with np.errstate(invalid="ignore"):
                    band = mean - margin, mean + margin
                time = values[layout.time_of(values)]
                ax.fill_between(time, *band, color=curve.get_color(), alpha=0.18, lw=0)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize="small")


def _along_short_axis(report: Report, case: Case) -> Iterator[Case]:
    sizes = case.values.sizes
    dims = layout.dimensions(case.values)
    if (across := next((d for d in dims if 1 < sizes[d] <= MOST_CURVES), None)) is None:
        yield case
        return
    for names, values in grouping.parts(case.values, [across]):
        best, place = case.best, list(case.values[across].values).index(names[across])
        if report.best is not None and len(dims) > 1 and names[across] != best.get(across):
            held_out = report.held_out if values.count("seed").max() > 1 else 0
            with quietly():
                found = analysis.best(values, statistic=report.statistic, held_out=held_out)
            best = analysis.rows(found)[0]
        yield Case(case.names | _setting(case.values, across, place), values, best)


def _setting(values: xr.DataArray, dim: str, place: int) -> dict[str, Any]:
    """What tells a place along a dimension from the others. A list's paths say it best."""
    axes = {axis: values[axis].values for axis in layout.paths(values, dim) or [dim]}
    varied = {axis: x[place] for axis, x in axes.items() if len(layout.levels(x)[0]) > 1}
    return {axis: x for axis, x in varied.items() if x == x and x != ""}


def _settings(values: xr.DataArray, path: str, statistic: str, ax: Axes) -> None:
    """For a list or a search: each setting's score against its value on one path."""
    y = analysis.summarize(values, statistic=statistic, resamples=1).estimate.values
    x = values[path].values
    if not style.is_numeric(x):
        x = np.array([style.text(value) for value in x])
    shown = np.isin(y, style.tame(y))
    ax.plot(x, np.where(shown, y, np.nan), "o", ms=4)
    wide = style.is_numeric(x) and 0 < 5 * x.min() < x.max()
    if wide and scipy.stats.skew(x) > abs(scipy.stats.skew(np.log(x))):
        style.log_scale(ax)
    if (lost := ~shown & ~np.isnan(y)).any():
        edge, where = np.where(y[lost] < 0, 0.02, 0.98), ax.get_xaxis_transform()
        ax.plot(x[lost], edge, "x", color="crimson", transform=where, label="off the scale")
        ax.legend(frameon=False, fontsize="small")
    ax.set(xlabel=style.title(path), ylabel=style.title(values.name))
