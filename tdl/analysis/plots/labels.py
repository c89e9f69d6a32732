"""Marks to put on curves that are already drawn."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

SPACING = 0.048
"""The least distance between two labels, as a share of the axes' side."""


def label_curves(ax: Axes) -> Axes:
    """Name each curve where it leaves the axes, at the top or on the right, in place of a legend.

    Set the limits first.
    """
    ax.autoscale_view()
    curves = [c for c in ax.lines if c.get_linestyle() != "None"]
    ends = [(c, _end(ax, c)) for c in curves if not str(c.get_label()).startswith("_")]
    for on_top in (True, False):
        along = 0 if on_top else 1
        side = [(c, end) for c, end in ends if end is not None and (end[1] == 1) == on_top]
        side.sort(key=lambda pair: pair[1][along])
        places = _spread([end[along] for _, end in side])
        for (curve, end), place in zip(side, places, strict=True):
            spot, colour = (place, 1.025) if on_top else (1.025, place), curve.get_color()
            leader = {"arrowstyle": "-", "color": colour, "lw": 0.5, "shrinkA": 0, "shrinkB": 0}
            ax.annotate("", end, spot, xycoords="axes fraction", arrowprops=leader)
            ax.annotate(
                str(curve.get_label()),
                spot,
                (0, 2) if on_top else (2, 0),
                xycoords="axes fraction",
                textcoords="offset points",
                rotation=50 if on_top else 0,
                rotation_mode="anchor",
                va="center",
                color=colour,
                fontsize="small",
            )
    return ax


def mark_published(ax: Axes, x: ArrayLike, y: ArrayLike, label: str = "published") -> Axes:
    """Mark reference values with open circles."""
    ax.plot(x, y, "o", color="black", fillstyle="none", ms=4.5, mew=0.8, label=label, zorder=4)
    return ax


def _end(ax: Axes, curve: Line2D) -> tuple[float, float] | None:
    """The last place at which a curve is in view, in fractions of the axes."""
    points = (curve.get_transform() - ax.transAxes).transform(np.asarray(curve.get_xydata()))
    inside = np.flatnonzero((abs(points - 0.5) <= 0.5 + 1e-9).all(1))
    if not inside.size:
        return None
    last, *beyond = points[inside[-1] : inside[-1] + 2]
    if beyond and np.isfinite(step := beyond[0] - last).all():
        room = (beyond[0].clip(0, 1) - last)[step != 0] / step[step != 0]
        last = last + room.min() * step
    return tuple(last.round(6).clip(0, 1))


def _spread(places: list[float]) -> np.ndarray:
    """Rising places, moved apart to `SPACING`: halfway between pushing up and pushing down."""
    steps = SPACING * np.arange(len(places))
    slack = np.array(places) - steps
    return steps + (np.maximum.accumulate(slack) + np.minimum.accumulate(slack[::-1])[::-1]) / 2
