"""`tdl report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The --out of a sweep.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write. Default: DIR itself.")
    ] = None,
    measure: Annotated[
        str | None,
        typer.Option(help="What to rank by. Default: the return, or in prediction the error."),
    ] = None,
    statistic: Annotated[str, typer.Option(help="mean, median or iqm, over seeds.")] = "mean",
    maximize: Annotated[
        bool | None,
        typer.Option("--maximize/--minimize", help="Which is better, if the measure does not say."),
    ] = None,
) -> None:
    """Print the best settings of a stored sweep, finished or not, and write plots and tables."""
    from tdl.cli.figures import figures
    from tdl.cli.reporting import Report
    from tdl.sweeps import load

    out = out or directory
    made = Report(load(directory), measure, statistic, maximize)
    out.mkdir(parents=True, exist_ok=True)
    written = made.write_tables(out)
    for name, figure in figures(made):
        figure.savefig(out / name, dpi=150)
        written.append(name)
    for line in made.lines():
        typer.echo(line)
    typer.echo(f"Wrote {', '.join(written)} to {out}")
