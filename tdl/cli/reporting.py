"""The summary and the plots of any sweep."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tdl import analysis
from tdl.analysis import style
from tdl.analysis.runs import TIME, time_of
from tdl.analysis.summaries import check_statistic
from tdl.core import checks
from tdl.loop.measures import HIGHER_IS_BETTER
from tdl.loop.truth import ERRORS

PREFERRED = (*ERRORS, "squared_error", "episode_return", "reward")
MOST_CURVES = 10
MOST_PANELS = 6


class Report:
    """Where a sweep has too many settings for a plot, the plot shows those around the best one."""

    def __init__(
        self, result: xr.Dataset, measure: str | None, statistic: str, maximize: bool | None
    ) -> None:
        self.statistic = check_statistic("statistic", statistic)
        self.reduced = "seed" not in result.dims
        if self.reduced and statistic != "mean":
            raise ValueError(f"this sweep kept only means over seeds, so it has no {statistic}")
        self.result = result
        self.axes = [str(d) for d in result.diverged.dims if d != "seed"]
        others = {"diverged", "finished", "runs", *(f"{name}_stderr" for name in result)}
        plain = {*self.axes, "seed", *TIME}
        self.measures = [
            str(n) for n, x in result.items() if n not in others and {*x.dims} <= plain
        ]
        if "step" in result.dims and "episodes" not in result:  # It has no weights.
            self.measures = [name for name in self.measures if name != "episode_return"]
        if not self.measures:
            raise ValueError("there is nothing to report: no finished run has a scalar measure")
        usable = [
            n for n in (*PREFERRED, *self.measures) if n in self.measures and result[n].count()
        ]
        self.measure = checks.one_of(*self.measures)(
            "measure", measure or [*usable, *self.measures][0]
        )
        self.maximize = self.measure in HIGHER_IS_BETTER if maximize is None else maximize
        self.directed = maximize is not None or self.measure in (*PREFERRED, "episode_length")
        if "finished" in result:
            result = result.assign({n: result[n].where(result.finished) for n in self.measures})
        # Means over seeds are drawn as if they were one seed.
        self.runs = result.expand_dims("seed") if self.reduced else result
        self.scores = analysis.score(self.runs, self.measure)
        means = self.scores.mean("seed") * (-1 if self.maximize else 1)
        self.loss = means.fillna(np.inf)

    def write(self, out: Path) -> list[str]:
        """Returns the names of the files."""
        analysis.write_csv(
            [r for name in self.measures for r in self._rows(name)], out / "summary.csv"
        )
        written = ["summary.csv"]
        for name, figure in self._figures():
            figure.savefig(out / name, dpi=150)
            written.append(name)
        return written

    def best_lines(self) -> list[str]:
        """The best setting of each agent on each task, chosen on half of the seeds."""
        varied = [d for d in self.axes if self.result.sizes[d] > 1]
        cases = [d for d in varied if d == "agent" or d.startswith("env.")]
        over = [d for d in varied if d not in cases]
        if (
            not over
            or not self.directed
            or self.scores.sizes["seed"] < 2
            or "finished" in self.result
        ):
            return []
        best = analysis.best(
            self.scores, over=over, maximize=self.maximize, statistic=self.statistic
        )
        return [
            "Best: "
            + ", ".join(_named(d, row[d]) for d in cases + over)
            + f", with {self.measure} {row['estimate']:.4g} "
            + f"({row['low']:.4g} to {row['high']:.4g}) on {row['runs']} held-out seeds"
            for row in analysis.rows(best)
        ]

    def _rows(self, name: str) -> list[dict[str, Any]]:
        result = self.result
        if self.reduced:
            summary = xr.Dataset({"estimate": result[name], "stderr": result[f"{name}_stderr"]})
            summary = summary.assign(runs=result.runs, diverged=result.diverged)
        else:
            summary = analysis.summarize(self.runs, name, statistic=self.statistic)
        return [{"measure": name, "statistic": self.statistic} | r for r in analysis.rows(summary)]

    def _figures(self) -> Iterator[tuple[str, Figure]]:
        result = self.result
        if time_of(result):
            yield "learning_curves.png", self._learning_curves()
        varied = [d for d in self.axes if result.sizes[d] > 1]
        numeric = [d for d in varied if style.is_numeric(result[d])]
        numeric.sort(key=lambda d: (d != "alpha", -result.sizes[d]))
        if "setting" in varied:
            yield "settings.png", self._settings()
        if numeric:
            x, *rest = numeric
            curves = [d for d in (*rest, *varied) if d != x and result.sizes[d] <= MOST_CURVES][:1]

            def sensitivity(scores: xr.DataArray, ax: Axes) -> None:
                analysis.sensitivity_curves(scores, x=x, ax=ax, statistic=self.statistic)

            yield "sensitivity.png", self._panels([x, *curves], sensitivity)
        if len(numeric) > 1:

            def heat_map(scores: xr.DataArray, ax: Axes) -> None:
                analysis.heat_map(scores, x=x, y=rest[0], ax=ax, statistic=self.statistic)

            yield "heat_map.png", self._panels(numeric[:2], heat_map)

    def _panels(self, shown: Sequence[str], draw: Callable[[xr.DataArray, Axes], None]) -> Figure:
        """A panel for each value of one more axis, if one is short. The rest are at their best."""
        sizes, others = self.result.sizes, [d for d in self.axes if d not in shown]
        across = next((d for d in others if 1 < sizes[d] <= MOST_PANELS), None)
        picks = [{across: i} for i in range(sizes[across])] if across else [{}]
        figure, panels = _figure(len(picks))
        for ax, pick in zip(panels, picks, strict=True):
            best = self._best(pick)
            fixed = {d: best[d] for d in others}
            draw(self.scores.isel(fixed), ax)
            ax.set_title(self._title(fixed), fontsize="medium")
        return figure

    def _learning_curves(self) -> Figure:
        """A curve for each value of the first short axis, at the best of the other settings."""
        figure, (ax,) = _figure(1)
        sizes = self.result.sizes
        across = next((d for d in self.axes if 1 < sizes[d] <= MOST_CURVES), None)
        for pick in [{across: i} for i in range(sizes[across])] if across else [{}]:
            best = self._best(pick)
            cell = self.runs.isel(best)
            analysis.learning_curves(cell, self.measure, ax=ax, statistic=self.statistic)
            curve = next(line for line in reversed(ax.lines) if line.get_marker() != "x")
            curve.set_label(self._title(best))
            if self.reduced:
                mean, error = (cell[self.measure + end].values[0] for end in ("", "_stderr"))
                with np.errstate(invalid="ignore"):
                    band = mean - 1.96 * error, mean + 1.96 * error
                ax.fill_between(
                    cell[time_of(cell)], *band, color=curve.get_color(), alpha=0.18, lw=0
                )
        if ax.get_legend_handles_labels()[0]:
            ax.legend(frameon=False, fontsize="small")
        return figure

    def _settings(self) -> Figure:
        """For a list or a search: each setting's score against each of its values."""
        paths = [
            n for n, x in self.result.coords.items() if x.dims == ("setting",) and n != "setting"
        ]
        figure, panels = _figure(len(paths))
        fixed = {d: i for d, i in self._best({}).items() if d != "setting"}
        scores = analysis.summarize(self.scores.isel(fixed), statistic=self.statistic, resamples=1)
        y = scores.estimate.values
        for ax, path in zip(panels, paths, strict=True):
            x = self.result[path].values
            if not style.is_numeric(x):
                x = np.array([style.text(value) for value in x])
            elif 0 < 5 * x.min() < x.max() and scipy.stats.skew(x) > abs(
                scipy.stats.skew(np.log(x))
            ):
                ax.set_xscale("log")
            ax.plot(x, np.where(np.isin(y, style.tame(y)), y, np.nan), "o", ms=4)
            if (lost := ~np.isin(y, style.tame(y)) & ~np.isnan(y)).any():
                edge = np.full(lost.sum(), 0.02 if self.maximize else 0.98)
                where = ax.get_xaxis_transform()
                ax.plot(x[lost], edge, "x", color="crimson", transform=where, label="off the scale")
                ax.legend(frameon=False, fontsize="small")
            ax.set(xlabel=style.title(path), ylabel=style.title(self.measure))
            ax.set_title(self._title(fixed), fontsize="medium")
        return figure

    def _best(self, pick: dict[str, int]) -> dict[Any, Any]:
        """The index of the best setting among those that `pick` leaves."""
        loss = self.loss.isel(pick)
        index = np.unravel_index(loss.values.argmin(), loss.shape)
        return pick | dict(zip(map(str, loss.dims), index, strict=True))

    def _title(self, index: dict[Any, Any]) -> str:
        varied = {d: i for d, i in index.items() if self.result.sizes[d] > 1}
        return ", ".join(_named(d, self.result[d].values[i]) for d, i in varied.items())


def _named(axis: str, value: Any) -> str:
    text = style.text(value)
    return text if axis in ("agent", "setting") else f"{axis} = {text}"


def _figure(panels: int) -> tuple[Figure, list[Axes]]:
    columns = min(panels, 3)
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(5.6 * columns, 4 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
