"""The verdict and the tables of any sweep."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from tdl import analysis
from tdl.analysis import bootstrap, grouping, layout, runs, selection
from tdl.analysis.tables import plain
from tdl.core import checks
from tdl.sweeps.results.upgrade import with_measure_types


class Report:
    """What a sweep shows about one measure.

    Attributes:
        values: The measure. Means over seeds stand as one seed, and a curve has its `margin`.
        cases: The axes that tell agents and tasks apart, tasks first.
        best: Each case's best setting and its score, or None if the measure has no direction.
        overall: The agents' scores over several tasks, or None.
    """

    def __init__(
        self, result: xr.Dataset, measure: str | None, statistic: str, maximize: bool | None
    ) -> None:
        result = with_measure_types(result)
        self.result, self.maximize = result, maximize
        self.statistic = bootstrap.check_statistic("statistic", statistic)
        self.reduced = "seed" not in result.dims
        if self.reduced and statistic != "mean":
            raise ValueError(f"this sweep kept only means over seeds, so it has no {statistic}")
        dims = {*result.diverged.dims, *layout.TIME}
        self.measures = [
            str(n) for n, x in result.items() if "measure" in x.attrs and {*x.dims} <= dims
        ]
        if not any(result[name].count() for name in self.measures):
            raise ValueError("there is nothing to report: no finished run has a scalar measure")
        self.measure = checks.one_of(*self.measures)("measure", measure or self._primary())
        if not result[self.measure].count():
            raise ValueError(f"no finished run has a value of {self.measure}")
        self.values = layout.distinct_tasks(self._values())
        self.cases = sorted(layout.cases(self.values), key=lambda axis: axis == "agent")
        self.tied = list(layout.ties(self.values))
        self.held_out = 0.5 if self.values.count("seed").max() > 1 else 0
        self.best: xr.Dataset | None = None
        self.overall: xr.Dataset | None = None
        if "better" in self.values.attrs:
            self._judge()
        else:
            warnings.warn(f"to rank by {self.measure}, pass --maximize or --minimize", stacklevel=2)

    def lines(self) -> Iterator[str]:
        """The best setting of each agent on each task, and each agent's score over the tasks."""
        if self.best is not None:
            for row in analysis.rows(self.best):
                if row["runs"]:
                    yield self._best_line(row)
        if self.overall is not None:
            for row in analysis.rows(self.overall):
                score = f"{self.statistic} {self.overall.measure} {_interval(row)}"
                yield f"Over {self.overall.tasks} tasks: {row['agent']}, with {score}"

    def write_tables(self, out: Path) -> list[str]:
        """Returns the names of the files."""
        rows = [row for name in self.measures for row in self._rows(name)]
        analysis.write_csv(rows, out / "summary.csv")
        if self.best is None or not self.held_out:
            return ["summary.csv"]
        summaries = [self.best] + ([] if self.overall is None else [self.overall])
        for name, markup in (
            ("results.md", analysis.to_markdown),
            ("results.tex", analysis.to_latex),
        ):
            (out / name).write_text("\n".join(map(markup, summaries)), encoding="utf-8")
        return ["summary.csv", "results.md", "results.tex"]

    def _primary(self) -> str:
        usable = [name for name in self.measures if self.result[name].count()]
        if (primary := self.result.attrs.get("primary")) in usable:
            return primary
        # Version 0.2.0 named none. An agent predicts unless its target is optimal, or it has none.
        predicts = "*" not in self.result.attrs.get("target", "*") or "scored" in self.result
        order = ["lower", "higher", None] if predicts else ["higher", "lower", None]

        def place(name: str) -> tuple[int, bool]:
            attrs = self.result[name].attrs
            return order.index(attrs.get("better")), attrs["measure"] == "finished_return"

        return min(usable, key=place)

    def _values(self) -> xr.DataArray:
        result = self.result
        if not self.reduced:
            return runs.measured(result, self.measure, self.maximize)
        means = result[self.measure]
        if layout.time_of(means):
            stderr, count = (result[means.attrs[key]].variable for key in ("stderr", "runs"))
            reach = count.copy(data=bootstrap.student(count.values, 0.95))
            means = means.assign_coords(margin=stderr * reach)
        return runs.measured(means.expand_dims("seed"), None, self.maximize)

    def _judge(self) -> None:
        data = self.values if self.reduced else self.result
        ranked = layout.distinct_tasks(selection.flagged(data, self.measure, self.maximize))
        options: dict[str, Any] = {"statistic": self.statistic, "held_out": self.held_out}
        members = grouping.groups(ranked, selection.tunable(ranked))
        self.tuned = members.sizes[grouping.MEMBER] > 1
        with quietly():
            self.winners = analysis.tuned(ranked, **options)
        if self.tuned:
            self.best = analysis.best(ranked, **options)
        else:
            summary = analysis.summarize(self.winners, statistic=self.statistic)
            self.best = summary.reset_coords([name for name in self.tied if name in summary.coords])
        agents = self.winners.sizes.get("agent", 1)
        if self.held_out and 1 < agents < self.best.estimate.size:
            try:
                self.overall = analysis.aggregate(self.winners, statistic=self.statistic)
            except ValueError as error:  # An unfinished sweep may have no seed on every task.
                warnings.warn(f"there is no score over tasks: {error}", stacklevel=2)

    def _best_line(self, row: Mapping[str, Any]) -> str:
        values = self.values
        axes = [a for a in layout.axes(values) if len(layout.levels(values[a].values)[0]) > 1]
        axes.sort(key=lambda axis: (axis != "agent", axis not in self.cases))
        # A list's paths say more than its labels.
        shown = [
            a for a in dict.fromkeys(axes + self.tied) if a in row and not layout.paths(values, a)
        ]
        setting = ", ".join(_named(a, row[a]) for a in shown if row[a] == row[a] and row[a] != "")
        if not np.isfinite(row["estimate"]):
            return f"No finite {self.measure}" + (setting and f": {setting}")
        if not self.held_out:
            score = f"{row['estimate']:.4g}" + " on the seeds that chose it" * self.tuned
        else:
            score = f"{_interval(row)} on {row['runs']} {'held-out ' * self.tuned}seeds"
        # The final runs of `tdl.tune` are of winners that were chosen already.
        start = "Best" if self.tuned or not all(map(layout.is_task, self.tied)) else "Score"
        return f"{start}: {setting and f'{setting}, with '}{self.measure} {score}"

    def _rows(self, name: str) -> list[dict[str, Any]]:
        result = self.result
        if self.reduced:
            stderr, count = (result[result[name].attrs[key]] for key in ("stderr", "runs"))
            summary = xr.Dataset({"estimate": result[name], "stderr": stderr, "runs": count})
            summary = summary.assign(diverged=result.diverged)
        else:
            maximize = self.maximize if name == self.measure else None
            summary = analysis.summarize(result, name, statistic=self.statistic, maximize=maximize)
        return [{"measure": name, "statistic": self.statistic} | r for r in analysis.rows(summary)]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """For a choice whose warnings the verdict gives already."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", analysis.SelectionWarning)
        yield


def _interval(row: Mapping[str, Any]) -> str:
    return f"{row['estimate']:.4g} ({row['low']:.4g} to {row['high']:.4g})"


def _named(axis: str, value: Any) -> str:
    value = plain(value)
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if axis in ("agent", "env", "setting") else f"{axis} = {text}"
