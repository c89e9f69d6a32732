"""What the plots share: axes, names, colours and scales."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from tdl.analysis.tables import plain

NAMES = {
    "alpha": "α",
    "lam": "λ",
    "gamma": "γ",
    "epsilon": "ε",
    "kappa": "κ",
    "iqm": "IQM",
    "rms_error": "RMS error",
    "episode_return": "return per episode",
    "finished_return": "return per finished episode",
    "episode_length": "steps per episode",
}


def axes(ax: Axes | None) -> Axes:
    """The given axes, or else those of a new figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # It starts a backend, which callers with axes can do without.

    return pyplot.subplots(layout="constrained")[1]


def title(name: Any) -> str:
    """How a setting or a measure is written in a plot."""
    words = (NAMES.get(word.rpartition(".")[2], word) for word in str(name).split(" "))
    return text(" ".join(words).replace("_", " "))


def text(value: Any, digits: int = 4) -> str:
    """How a value is written in a plot."""
    value = plain(value)
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    # To matplotlib, a dollar sign starts mathematics and a leading underscore hides a label.
    return re.sub("^_", "\N{ZERO WIDTH SPACE}_", str(value)).replace("$", r"\$")


def caption(settings: Mapping[str, Any]) -> str:
    """How some axes' values are written in a plot. A name needs no axis before it."""
    return ", ".join(
        f"{title(axis)} = {text(value)}" if isinstance(plain(value), int | float) else text(value)
        for axis, value in settings.items()
    )


def panels(
    count: int, columns: int | None = None, figure: Figure | SubFigure | None = None
) -> list[Axes]:
    """Panels in rows, on the given figure or else on a new one."""
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(layout="constrained")
    columns = columns or (count if count <= 3 else math.ceil(math.sqrt(count)))
    rows = -(-count // columns)
    if isinstance(figure, Figure):  # A subfigure's size is its parent's to set.
        figure.set_size_inches(1 + 4.2 * columns, 0.4 + 3.3 * rows)
    return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def is_numeric(values: Any) -> bool:
    return values.dtype.kind in "iuf"


def is_geometric(values: np.ndarray) -> bool:
    """Whether values are spread more evenly on a logarithmic scale than on a linear one."""
    if not is_numeric(values) or len(values := np.unique(values)) < 3 or values[0] <= 0:
        return False
    linear, logarithmic = (np.diff(x) for x in (values, np.log(values)))
    return bool(logarithmic.std() / logarithmic.mean() < linear.std() / linear.mean())


def log_scale(ax: Axes) -> None:
    """Make x logarithmic, once drawn. Over a short span, matplotlib's own labels would overlap."""
    ax.set_xscale("log")
    if 0 < ax.dataLim.x1 <= 50 * ax.dataLim.x0:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.set_minor_formatter(ticker.NullFormatter())


def tame(values: np.ndarray, start: float = 0) -> np.ndarray:
    """The values to scale a plot by: the finite ones, less the outliers if some have exploded.

    A run on its way to diverging would flatten all the rest. No value up to `start` is an outlier.
    """
    values = values[np.isfinite(values)]
    sizes = abs(values)
    if not sizes.any():
        return values
    typical = max(start, np.quantile(sizes[sizes > 0], 0.5, method="lower"))
    if sizes.max() < 1e4 * typical:
        return values
    lower, upper = np.quantile(sizes[sizes <= 20 * typical], [0.25, 0.75])
    return values[sizes <= max(typical, upper + 1.5 * (upper - lower))]
