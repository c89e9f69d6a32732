"""What every study needs: sweeps with progress, a figure, tables, and somewhere to put them."""

import os
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

import tdl
from tdl import analysis
from tdl.analysis.tables import columns_of, plain
from tdl.core import checks
from tdl.sweeps.store import netcdf

LOG_SECONDS = 15
"""The time between lines of progress, where there is no terminal to draw a bar on."""


class Study:
    """One run of a study.

    Attributes:
        out: The directory of figure.png, summary.csv and the datasets.
        seeds, engine: What the user asked for. `sweep` applies both.
        figure: Saved as figure.png once the study returns.
        tables: The rows of each table so far, by its title.
    """

    def __init__(self, out: str | os.PathLike, seeds: int, engine: str) -> None:
        self.seeds = checks.count("seeds", seeds)
        self.engine = checks.one_of("auto", "fused", "xla")("engine", engine)
        self.out = Path(out)
        try:  # Find out now, and not after the sweeps, that nothing can be saved.
            self.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.out).close()
        except OSError as error:
            raise OSError(f"cannot write to the directory {out}: {error.strerror}") from error
        self.figure = Figure(layout="constrained")
        self.tables: dict[str, list[dict[str, Any]]] = {}
        literal: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
        self._console, self._log = Console(**literal), Console(stderr=True, **literal)

    def sweep(self, name: str, *arguments: Any, **options: Any) -> xr.Dataset:
        """`tdl.sweep` on the user's seeds and engine, with progress. It is saved as NAME.nc."""
        began, options = time.perf_counter(), {"seeds": self.seeds, "engine": self.engine} | options
        with Progress(console=self._log, transient=True, disable=not self._log.is_terminal) as bar:
            task = bar.add_task(name, total=None)
            logged = began

            def show(done: float, total: int) -> None:
                nonlocal logged
                bar.update(task, completed=done, total=total)
                if bar.disable and time.perf_counter() > logged + LOG_SECONDS:
                    logged = time.perf_counter()
                    self._log.print(f"{name}: {done / total:.0%}")

            result = tdl.sweep(*arguments, progress=show, **options)
        seconds, runs = time.perf_counter() - began, result.diverged.size
        self._log.print(f"{name}: {runs:,} runs in {seconds:.1f} s ({result.attrs['engine']})")
        self.save(name, result)
        return result

    def save(self, name: str, dataset: xr.Dataset) -> None:
        """Write a dataset as NAME.nc."""
        netcdf.write(dataset, self.out / f"{name}.nc")

    def axes(self, rows: int = 1, columns: int = 1, size: Any = (4.2, 3.3), **options: Any) -> Any:
        """The figure's panels, each `size` inches, as from `Figure.subplots(rows, columns)`."""
        self.figure.set_size_inches(size[0] * columns, size[1] * rows)
        panels = self.figure.subplots(rows, columns, **options)
        for ax in self.figure.axes:
            ax.spines[["top", "right"]].set_visible(False)
        return panels

    def table(self, title: str, rows: xr.Dataset | Iterable[Mapping[str, Any]]) -> None:
        """Print rows, or a summary from `tdl.analysis`, and add them to summary.csv."""
        rows = analysis.rows(rows) if isinstance(rows, xr.Dataset) else rows
        table = [{name: plain(value) for name, value in row.items()} for row in rows]
        self.tables.setdefault(title, []).extend(table)
        names = columns_of(table)
        shown = Table(*(_column(name, table) for name in names), box=box.SIMPLE_HEAD, padding=0)
        for row in table:
            shown.add_row(*(_printed(row.get(name, "")) for name in names))
        self.note(f"\n{title}")
        self._console.print(shown)

    def note(self, text: str) -> None:
        """Print a line."""
        self._console.print(text, soft_wrap=True)

    def finish(self) -> None:
        rows = [{"table": title} | row for title, table in self.tables.items() for row in table]
        analysis.write_csv(rows, self.out / "summary.csv")
        self.figure.savefig(self.out / "figure.png", dpi=200)
        self.note(f"Wrote figure.png, summary.csv and the datasets to {self.out}")


def _column(name: str, table: list[dict[str, Any]]) -> Column:
    """Numbers go to the right. On a narrow screen, cells wrap rather than lose their ends."""
    is_text = all(isinstance(row.get(name, ""), str) for row in table)
    header = " " + name.replace("_", "\n ")
    return Column(header, justify="left" if is_text else "right", overflow="fold")


def _printed(value: Any) -> str:
    if isinstance(value, float):
        value = f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
    return f" {value}"
