"""A sweep described in TOML, as arguments of `tdl.sweep`, `tdl.tune` or `tdl.sweep_function`."""

import functools
import sys
import tomllib
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

import tdl
from tdl.cli import formulas
from tdl.cli.objects import OPTIONS, at, build, check_arguments, check_keys, imported, value_of
from tdl.core import checks
from tdl.sweeps import LogUniform, Named, Settings, Tied, Uniform, random_search
from tdl.sweeps.grid.search import check_count

AXES = ("axes", "settings", "search")
TABLES = ("agent", "agents", "env", "envs", *AXES, "tune")
TUNE = ("measure", "maximize", "statistic", "final_seeds")
OF_FUNCTION = (
    "function",
    "arguments",
    "static",
    "seeds",
    "measures",
    "reduce",
    "engine",
    "block_runs",
)
RANGE = ("from", "to", "count", "log")
OBJECT = {"type", "import"}


def read(path: Path) -> dict[str, Any]:
    """Raises with one line that names the key, at any mistake.

    If the file has a [tune], the entry "tune" holds the arguments that only `tdl.tune` takes.
    """
    table = _parse(path)
    # A user's own modules lie beside the file or in the working directory. They stay on the path
    # because their functions may import more while the sweep runs.
    sys.path += [p for p in (str(path.resolve().parent), str(Path.cwd())) if p not in sys.path]
    if "function" in table:
        return _of_function(table)
    check_keys(table, (*OPTIONS, *TABLES, "function"), "")
    for name in ("agent", "agents", "env", "envs", "tune"):
        _table(table.get(name, {}), name)
    if ("agent" in table) == ("agents" in table):
        raise ValueError(
            f"{path} needs either one [agent], or several [agents.NAME], or a function"
        )
    if ("env" in table) == ("envs" in table):
        raise ValueError(
            f'{path} needs an [env], with a line such as type = "RandomWalk", or else several '
            "[envs.NAME]"
        )
    options = {name: table[name] for name in (*OPTIONS, "tune") if name in table}
    check_keys(options.get("tune", {}), TUNE, "tune.")
    if "measures" in options:
        options["measures"] = _measures(options["measures"])
    agents = {k: _entry(x, f"agents.{k}") for k, x in table.get("agents", {}).items()}
    envs = {k: build(x, f"envs.{k}", tdl.Env) for k, x in table.get("envs", {}).items()}
    return options | {
        "agent": build(table["agent"], "agent", tdl.Agent) if "agent" in table else agents,
        "env": build(table["env"], "env", tdl.Env) if "env" in table else envs,
        "axes": _axes(table, ""),
    }


def _of_function(table: dict[str, Any]) -> dict[str, Any]:
    for key in table.keys() & {*OPTIONS, *TABLES} - {*OF_FUNCTION, *AXES}:
        raise ValueError(f"a sweep of a function has no {key!r}; its parameters go in [arguments]")
    check_keys(table, OF_FUNCTION + AXES, "")
    options = {name: table[name] for name in OF_FUNCTION if name in table}
    if not isinstance(name := options["function"], str):
        raise TypeError('function must be a line such as function = "module:name"')
    if not callable(function := imported(name, "function")):
        raise TypeError(f"function must name a function, and {name!r} does not")
    given = _table(options.pop("arguments", {}), "arguments")
    arguments = {key: value_of(x, f"arguments.{key}") for key, x in given.items()}
    check_arguments(function, arguments, "arguments")
    if "measures" in options:
        options["measures"] = _measures(options["measures"])
    return options | {
        "function": functools.partial(function, **arguments),
        "axes": _axes(table, ""),
    }


def _parse(path: Path) -> dict[str, Any]:
    shipped = resources.files("tdl.experiments").iterdir()
    examples = {file.name.removesuffix(".toml"): file for file in shipped if ".toml" in file.name}
    if not path.exists() and str(path).removesuffix(".toml") not in examples:
        raise FileNotFoundError(
            f"there is no file {path}; the examples are {', '.join(sorted(examples))}"
        )
    content = (path if path.exists() else examples[path.stem]).read_bytes()
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8, which TOML must be: save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None


def _table(value: Any, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise TypeError(f"{key} must be a table, under a line [{key}], not {value!r}")
    return value


def _entry(table: Any, key: str) -> Any:
    """One of several agents, with its own axes if it has any."""

    def is_own(name: str, x: Any) -> bool:  # An agent may have a field named `search`.
        grid = isinstance(x, dict) and not x.keys() & OBJECT
        return name in AXES and (grid or name == "settings")

    own = {k: x for k, x in table.items() if is_own(k, x)} if isinstance(table, dict) else {}
    if not own:
        return build(table, key, tdl.Agent)
    agent = build({k: x for k, x in table.items() if k not in own}, key, tdl.Agent)
    return agent, _axes(own, f"{key}.")


def _axes(table: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    axes: dict[str, Any] = {}
    for path, values in _by_path(_table(table.get("axes", {}), key := f"{prefix}axes")):
        is_tied = isinstance(values, dict) and "tied" in values and "type" not in values
        axes[path] = (_tied if is_tied else _values)(values, f"{key}.{path}")
    if "settings" in table and "search" in table:
        raise ValueError(f"give either [[{prefix}settings]] or [{prefix}search], not both")
    if "settings" in table:
        rows, key = table["settings"], f"{prefix}settings"
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise TypeError(f"{key} must be tables, each under a line [[{key}]]")
        rows = [{p: _values(x, f"{key}.{p}") for p, x in _by_path(row)} for row in rows]
        with at(key):
            axes["setting"] = Settings(rows)
    if "search" in table:
        search = dict(_table(table["search"], key := f"{prefix}search"))
        if "samples" not in search:
            raise ValueError(f"{key} needs the key 'samples', as in samples = 50")
        samples, seed = search.pop("samples"), search.pop("seed", 0)
        space = {p: _values(x, f"{key}.{p}", drawn=True) for p, x in _by_path(search)}
        with at(key):
            axes["setting"] = random_search(space, samples, seed=seed)
    return axes


def _by_path(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML takes an unquoted `env.gamma` for a table within a table."""
    for key, value in table.items():
        if (
            isinstance(value, dict)
            and value
            and not value.keys() & {*RANGE, *OBJECT, "named", "tied"}
        ):
            yield from _by_path(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _values(value: Any, key: str, *, drawn: bool = False) -> Any:
    """The values of an axis: a list, one value, or a range to space them over or draw them from."""
    if not isinstance(value, dict) or value.keys() & OBJECT:
        return [value_of(x, key) for x in (value if isinstance(value, list) else [value])]
    if "tied" in value:
        raise ValueError(f"{key} is tied, so it belongs in a table of axes")
    if "named" in value:
        check_keys(value, ["named"], f"{key}.")
        named = _table(value["named"], f"{key}.named").items()
        return [Named(name, value_of(x, f"{key}.named.{name}")) for name, x in named]
    needed = RANGE[:2] if drawn else RANGE[:3]
    check_keys(value, (*needed, "log"), f"{key}.")
    if missing := [name for name in needed if name not in value]:
        raise ValueError(f"{key} needs the key {missing[0]!r}: a range has {', '.join(needed)}")
    log = checks.flag(f"{key}.log", value.get("log", False))
    check = checks.positive if log else checks.finite
    low, high = (check(f"{key}.{end}", value[end]) for end in RANGE[:2])
    with at(key):
        if drawn:
            return (LogUniform if log else Uniform)(low, high)
        count = checks.count("count", value["count"])
        check_count(count, "a range")
    spaced = np.geomspace(low, high, count) if log else np.linspace(low, high, count)
    return [float(f"{x:.12g}") for x in spaced]  # So that .sel(alpha=0.3) finds its value.


def _tied(table: Mapping[str, Any], key: str) -> Tied:
    check_keys(table, ["tied"], f"{key}.")
    rule = value_of(table["tied"], key := f"{key}.tied")
    if not (isinstance(rule, str) or callable(rule)):
        raise TypeError(
            f'{key} must be a formula such as "c / tilings", or {{ import = "module:function" }}'
        )
    with at(key):
        return formulas.parse(rule) if isinstance(rule, str) else Tied(rule)


def _measures(measures: Any) -> Any:
    def one(measure: Any, key: str) -> Any:
        if isinstance(measure, str):
            return imported(measure, key) if ":" in measure else measure
        if isinstance(measure, dict) and not measure.keys() & OBJECT:
            check_keys(measure, ["source", "better", "worst", "dims", "weight"], f"{key}.")
            if "source" not in measure:
                raise ValueError(f"{key} needs the key 'source': a name, or 'module:function'")
            source = one(measure["source"], f"{key}.source")
            with at(key):
                return tdl.Measure(source, **{k: x for k, x in measure.items() if k != "source"})
        if not callable(function := value_of(measure, key)):
            raise TypeError(
                f"{key} must hold names, or functions as 'module:name', not {measure!r}"
            )
        return function

    if isinstance(measures, dict):
        return {name: one(x, f"measures.{name}") for name, x in measures.items()}
    return [one(x, "measures") for x in (measures if isinstance(measures, list) else [measures])]
