"""Pictures of statistics over tasks."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from tdl.analysis.aggregates import performance_profile
from tdl.analysis.plots import curves, style
from tdl.analysis.runs import Data
from tdl.analysis.tables import check_summary, rows


def interval_plot(summary: xr.Dataset, *, ax: Axes | None = None, **points: Any) -> Axes:
    """A point and a bar for each estimate of a summary, such as `aggregate` gives.

    Of a `probability_of_improvement` it shows each pair of agents once.

    Args:
        points: Passed to `Axes.plot`.
    """
    dims, paired = [str(d) for d in check_summary(summary).estimate.dims], "rival" in summary.dims
    table = [row for row in rows(summary) if not np.isnan(row["estimate"])]
    if paired:
        order = list(dict.fromkeys(row[d] for row in table for d in ("agent", "rival") if d in row))
        table = [r for r in table if order.index(r["agent"]) < order.index(r["rival"])]
    ax, names = style.axes(ax), []
    agents = list(summary.agent.values.flat) if "agent" in dims else []
    for y, row in enumerate(table):
        name = style.caption({d: row[d] for d in dims if d != "rival"})
        name += f" over {style.text(row['rival'])}" if paired else ""
        names.append(name if np.isfinite(row["estimate"]) else f"{name} (diverged)")
        colour = points.get("color", f"C{agents.index(row['agent']) if agents else 0}")
        ax.plot(
            [row["low"], row["high"]], [y, y], color=colour, alpha=0.4, lw=7, solid_capstyle="butt"
        )
        ax.plot(row["estimate"], y, **{"marker": "o", "color": colour} | points)
    ax.set_yticks(range(len(names)), names)
    statistic, measure = (summary.attrs.get(key, "") for key in ("statistic", "measure"))
    quantity = statistic if paired else f"{style.title(statistic)} {style.title(measure)}"
    ax.set(ylim=(len(names) - 0.5, -0.5), xlabel=quantity.strip())
    if paired:
        ax.axvline(0.5, color="0.6", linestyle=":", zorder=0)
        ax.set_xlim(-0.02, 1.02)
    return ax


def profile_curves(
    data: Data,
    measure: str | None = None,
    *,
    ax: Axes | None = None,
    legend: bool = True,
    **options: Any,
) -> Axes:
    """Each agent's `performance_profile`, with its band. The options are that function's."""
    profile = performance_profile(data, measure, **options)
    ends = np.stack([profile[name].values for name in curves.ENDS])
    ends = ends.reshape(len(ends), -1, profile.sizes["threshold"])
    names = dict(
        enumerate(map(style.text, profile.agent.values) if "agent" in profile.dims else [""])
    )
    drawn = {i: (profile.threshold.values, ends[:, i]) for i in names}
    ax = curves.draw(style.axes(ax), names, drawn, [None] * len(names), None, {})
    ax.set_ylim(-0.02, 1.02)
    return curves.finish(ax, profile.attrs["measure"], "share of runs that do better", legend)
