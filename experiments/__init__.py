"""The studies behind `tdl reproduce`, written on the public interface only.

Every module here is a study, unless its name starts with an underscore. `lambda_vs_n.py` is the
study `lambda-vs-n`. It defines:

- a docstring, whose first line `tdl list` shows;
- `SEEDS`, its usual number of seeds;
- `run(study, ...)`, whose further parameters become its options on the command line;
- `SMALLEST`, the values of those options for the quickest run that still draws everything.
"""

import ast
import importlib
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._study import Study


def studies() -> dict[str, str]:
    """Each study's name and its one line. This reads the files, since importing them starts JAX."""
    found = {}
    for directory in __path__:
        for file in Path(directory).glob("[!_.]*.py"):
            docstring = ast.get_docstring(ast.parse(file.read_bytes())) or ""
            found[file.stem.replace("_", "-")] = docstring.partition("\n")[0]
    return dict(sorted(found.items()))


def load(name: str) -> ModuleType:
    """The module of a study."""
    if name not in (names := studies()):
        raise ValueError(f"there is no study {name!r}; the studies are {', '.join(names)}")
    return importlib.import_module(f".{name.replace('-', '_')}", __name__)


def reproduce(
    name: str,
    out: str | os.PathLike | None = None,
    *,
    seeds: int | None = None,
    engine: str = "auto",
    **options: Any,
) -> "Study":
    """Run a study, and write its figure, summary and datasets to `out`, or to results/NAME."""
    module = load(name)
    from ._study import Study

    study = Study(out or f"results/{name}", module.SEEDS if seeds is None else seeds, engine)
    module.run(study, **options)
    study.finish()
    return study
