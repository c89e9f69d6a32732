"""`tdl reproduce`."""

import inspect
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from tdl.experiments import load, studies
from tdl.experiments import reproduce as run_study

PASS_ON_OPTIONS = {"allow_extra_args": True, "ignore_unknown_options": True}
"""What this command does not know may be an option of the study."""


def reproduce(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="A study from `tdl list`.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write. Default: results/NAME.")
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(metavar="N", help="How many seeds. Default: the study's own.")
    ] = None,
    engine: Annotated[str, typer.Option(help="auto, fused or xla.")] = "auto",
    show_help: Annotated[
        bool, typer.Option("--help", help="Show this, and the options of the study named.")
    ] = False,
) -> None:
    """Run a study, and write its figure, summary and datasets."""
    if show_help:
        typer.echo(context.get_help())
        if name is not None:
            typer.echo()
            _options(name, ["--help"])
    elif name is None or name.startswith("-"):
        raise ValueError("name a study first, as in `tdl reproduce lambda-vs-n`; see `tdl list`")
    else:
        from tdl.core import checks  # These start JAX, which --help does without.
        from tdl.fuse.choice import ENGINES

        checks.one_of(*ENGINES)("engine", engine)
        options = _options(name, context.args)
        run_study(name, out, seeds=seeds, engine=engine, **options)


def _options(name: str, arguments: list[str]) -> dict[str, Any]:
    """Parse a study's own options: the parameters of its `run`, after the first."""
    from tdl.core import checks

    study = load(checks.one_of(*studies())("the study", name))

    def collect(**options: Any) -> dict[str, Any]:
        return options

    _, *parameters = inspect.signature(study.run, eval_str=True).parameters.values()
    parameters = [p.replace(annotation=_with_help(p.annotation)) for p in parameters]
    vars(collect)["__signature__"] = inspect.Signature(parameters)
    collect.__annotations__ = {p.name: p.annotation for p in parameters}
    parser = typer.Typer(add_completion=False, rich_markup_mode=None)
    parser.command(help=f"{study.__doc__}\n\nIt runs {study.SEEDS} seeds by default.")(collect)
    command = typer.main.get_command(parser)
    return command.main(arguments, f"tdl reproduce {name}", standalone_mode=False)


def _with_help(annotation: Any) -> Any:
    """`Annotated[int, "Some help."]`, in the form that typer reads."""
    if get_origin(annotation) is not Annotated:
        return annotation
    kind, text = get_args(annotation)
    return Annotated[kind, typer.Option(help=text)]
