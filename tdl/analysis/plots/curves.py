"""Curves with confidence bands."""

from collections.abc import Iterable
from typing import Any

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from tdl.analysis import grouping, layout
from tdl.analysis.plots import style
from tdl.analysis.runs import Data, measured
from tdl.analysis.selection import tuned
from tdl.analysis.summaries import summarize

MOST_CURVES = 40
ENDS = ("estimate", "low", "high")


def learning_curves(
    data: Data,
    measure: str | None = None,
    *,
    tune: str | Iterable[str] | None = None,
    ax: Axes | None = None,
    statistic: str = "mean",
    maximize: bool | None = None,
    confidence: float = 0.95,
    label: str | None = None,
    legend: bool = True,
    **line: Any,
) -> Axes:
    """A measure against episodes or steps: one curve for each setting, with its interval.

    A cross marks where divergence ends a curve.

    Args:
        tune: Axes to draw at their `tuned` values, such as each curve's best "alpha".
        label: Goes before each curve's settings in the legend.
        line: Passed to `Axes.plot`, such as `color=` or `linestyle=`.
    """
    values = _values(data, measure, tune, maximize, statistic)
    if (time := layout.time_of(values)) is None:
        raise ValueError(f"a learning curve needs episodes or steps, not only {values.dims}")
    names = _names(values, grouping.groups(values, []))
    summary = summarize(values, keep_time=True, statistic=statistic, confidence=confidence)
    ends = summary[list(ENDS)].to_dataarray().transpose(..., time).values
    ends = ends.reshape(len(ENDS), -1, values.sizes[time])
    curves = {i: (values[time].values, ends[:, i]) for i in names}
    ax = draw(style.axes(ax), names, curves, _colours(layout.cells(values), names), label, line)
    finish(ax, time, summary.attrs["measure"], legend)
    if ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True)
    # An error that falls by many orders of magnitude has not exploded.
    first = abs(summary.estimate.isel({time: 0}).values)
    return _limit(ax, start=min(first[np.isfinite(first)], default=0))


def sensitivity_curves(
    data: Data,
    measure: str | None = None,
    *,
    x: str = "alpha",
    tune: str | Iterable[str] | None = None,
    ax: Axes | None = None,
    statistic: str = "mean",
    maximize: bool | None = None,
    confidence: float = 0.95,
    label: str | None = None,
    legend: bool = True,
    log: bool | None = None,
    **line: Any,
) -> Axes:
    """The runs' scores against the setting `x`: one curve for each value of the other settings.

    Args:
        log: Whether `x` has a logarithmic scale. By default it follows the values' spacing.
        tune, label, line: As for `learning_curves`.
    """
    values = _values(data, measure, tune, maximize, statistic)
    if x in data.coords and x not in values.coords:  # Tuning drops a path that no row has.
        values = values.expand_dims({x: ["any"]})
    members = grouping.groups(values, layout.named(values, x, "x"))
    names = _names(values, members)
    summary = summarize(values, statistic=statistic, confidence=confidence)
    ends = np.stack([summary[name].values.ravel() for name in ENDS])
    xs = layout.column(values, x)
    # A path that an agent lacks has no value, and its score is drawn as a level line.
    placed = ~layout.lacks(values, x) | (x in values.dims)
    span, curves = np.array(list(dict.fromkeys(xs[placed])) or ["any"]), {}
    for i in names:
        cells = members.values.reshape(-1, members.shape[-1])[i]
        cells = cells[cells >= 0]
        level = not placed[cells].any()
        curves[i] = (
            (span, ends[:, [cells[0]] * len(span)]) if level else (xs[cells], ends[:, cells])
        )
    ax = draw(style.axes(ax), names, curves, _colours(members[..., 0], names), label, line)
    if style.is_geometric(span) if log is None else log:
        style.log_scale(ax)
    return _limit(finish(ax, x, summary.attrs["measure"], legend))


def _values(
    data: Data, measure: str | None, tune: Any, maximize: bool | None, statistic: str
) -> xr.DataArray:
    if tune is None:
        return measured(data, measure, maximize)
    return tuned(data, measure, over=tune, maximize=maximize, statistic=statistic)


def _limit(ax: Axes, start: float = 0) -> Axes:
    """Let exploding curves leave the axes."""
    drawn = np.concatenate([[], *(np.asarray(curve.get_ydata(), float) for curve in ax.lines)])
    shown = style.tame(drawn, start)
    if 0 < shown.size < np.isfinite(drawn).sum() and ax.get_yscale() == "linear":
        margin = 0.05 * (np.ptp(shown) or abs(shown[0]) or 1)
        ax.set_ylim(shown.min() - margin, shown.max() + margin)
    return ax


def _names(values: xr.DataArray, members: xr.DataArray) -> dict[int, str]:
    """By the number of each group of cells that has runs and copies no other, its curve's name."""
    dims = [str(d) for d in members.dims[:-1]]
    cells = members.values.reshape(-1, members.shape[-1])
    ran = values.notnull().any([d for d in values.dims if d not in layout.dimensions(values)])
    shown = (cells >= 0) & (ran.values.ravel() & ~layout.repeats(values, dims))[cells]
    if (count := shown.any(1).sum()) > MOST_CURVES:
        raise ValueError(
            f"{count} curves are too many to read: pick some with .sel(...), or use tune= or facets"
        )
    lacks, names = {d: layout.lacks(values, d) for d in dims}, {}
    for i in np.flatnonzero(shown.any(1)):
        place = zip(dims, np.unravel_index(i, members.shape[:-1]), strict=True)
        own = {d: members[d].values[j] for d, j in place if not lacks[d][cells[i, 0]]}
        names[int(i)] = style.caption(own)
    return names


def draw(
    ax: Axes,
    names: dict[int, str],
    curves: dict[int, tuple[np.ndarray, np.ndarray]],
    colours: list[Any],
    label: str | None,
    line: dict[str, Any],
) -> Axes:
    """Draw curves, each given as its x [points] and its estimate, low and high [3, points]."""
    sizes = abs(np.concatenate([[], *(ends[0] for _, ends in curves.values())]))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    typical = np.quantile(sizes, 0.5, method="lower") if sizes.size else np.inf
    for (i, (xs, ends)), colour in zip(curves.items(), colours, strict=True):
        if style.is_numeric(xs):
            xs, ends = np.sort(xs), ends[:, xs.argsort()]
        else:
            xs = np.array([style.text(value) for value in xs])
        # The curve passes over a point without a value, such as a setting that never ran.
        at, y, low, high = (v[~np.isnan(ends[0])] for v in (xs, *ends))
        finite = np.isfinite(y)
        name = ", ".join(filter(None, [label and style.text(label), names[i]]))
        name += "" if finite.any() else " (diverged)"
        defaults = {"color": colour, "marker": "o" if finite.sum() == 1 else None}
        (curve,) = ax.plot(at, np.where(finite, y, np.nan), label=name.strip(), **defaults | line)
        colour, banded = curve.get_color(), finite & np.isfinite(low) & np.isfinite(high)
        # Around an exploding estimate, a band may reach far to both sides and flood the plot.
        banded &= (abs(y) < 20 * typical) | (np.maximum(low, -high) > abs(y) / 20)
        ax.fill_between(at, low, high, where=banded, color=colour, alpha=0.18, linewidth=0)
        if (last := np.flatnonzero(finite[:-1] & ~finite[1:])).size:
            ax.plot(at[last], y[last], "x", color=colour)
    return ax


def finish(ax: Axes, x: str, y: str, legend: bool) -> Axes:
    """Name the axes and the curves."""
    ax.set(xlabel=style.title(x), ylabel=style.title(y))
    if legend and (entries := len(ax.get_legend_handles_labels()[0])):
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": -(-entries // 15)}
        place: dict[str, Any] = beside if entries > 5 else {}
        ax.legend(frameon=False, fontsize="small", **place)
    return ax


def _colours(groups: xr.DataArray, names: dict[int, str]) -> list[Any]:
    """Shades in order for a numeric axis or many curves. None takes the axes' next colour."""
    if groups.ndim == 1 and style.is_numeric(groups[groups.dims[0]]) and groups.size > 2:
        shades = np.linspace(0, 0.78, groups.size)[list(names)]
    elif len(names) > 10:
        shades = np.linspace(0, 0.78, len(names))
    else:
        return [None] * len(names)
    return list(matplotlib.colormaps["plasma"](shades))
