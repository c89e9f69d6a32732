"""One plot for each task or agent."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from tdl.analysis import grouping, layout
from tdl.analysis.plots import style
from tdl.analysis.runs import Data, measured
from tdl.analysis.selection import flagged


def facets(
    plot: Callable[..., Any],
    data: Data,
    measure: str | None = None,
    *,
    by: str | Iterable[str] = "env",
    figure: Figure | SubFigure | None = None,
    **options: Any,
) -> Figure:
    """A panel for each value of the axis `by`, or with two axes a row for each value of the first.

    Args:
        plot: Such as `learning_curves`. It is called with each part of the measure, and `ax=`.
        figure: A figure or subfigure to draw on. By default a new pyplot figure.
        options: Passed to `plot`.

    Returns:
        The whole figure, which can be saved.
    """
    values = (flagged if options.get("tune") else measured)(data, measure, options.get("maximize"))
    axes = layout.named(values, by, "by")
    if not (parts := list(grouping.parts(values, axes))):
        raise ValueError(f"no run has a value of {values.name}")
    columns = len(layout.levels(values[axes[-1]].values)[0]) if len(axes) > 1 else None
    panels = style.panels(len(parts), columns, figure)
    for ax, (settings, part) in zip(panels, parts, strict=True):
        plot(part, ax=ax, **options)
        ax.set_title(style.caption(settings), fontsize="medium")
    return share_legend(panels)


def share_legend(panels: Sequence[Axes]) -> Figure:
    """Replace the panels' legends by one beside them all, if they say the same."""
    figure, root = panels[0].figure, panels[0].get_figure(root=True)
    assert root is not None
    legends = [legend for ax in panels if (legend := ax.get_legend())]
    entries: list[Any] = [list(zip(*ax.get_legend_handles_labels(), strict=True)) for ax in panels]
    keys = {str([(name, line.get_color()) for line, name in entry]) for entry in entries}
    if len(legends) > 1 and len(keys) == 1:
        for legend in legends:
            legend.remove()
        lines, names = panels[0].get_legend_handles_labels()
        place: Any = "outside right upper" if root.get_constrained_layout() else "upper right"
        figure.legend(lines, names, loc=place, frameon=False, fontsize="small")
    return root
