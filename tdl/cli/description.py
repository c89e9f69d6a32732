"""A sweep described in TOML, as the arguments of `tdl.sweep`."""

import contextlib
import inspect
import pkgutil
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

import tdl
from tdl.core import Struct, checks
from tdl.sweeps import LogUniform, Settings, Uniform, random_search
from tdl.sweeps.search import check_count

OPTIONS = (
    *("seeds", "episodes", "steps", "every", "measures", "reduce", "keep_state", "engine"),
    *("checkpoint_seconds", "block_runs"),
)
TABLES = ("agent", "agents", "env", "axes", "settings", "search")
RANGE = ("from", "to", "count", "log")
PACKAGES = ("", "envs", "features", "planning", "networks", "optimizers", "policies", "schedules")
"""Where a type's name is looked up, in order."""


def read(path: Path) -> dict[str, Any]:
    """Raises with one line that names the key, at any mistake."""
    table = _parse(path)
    _check_keys(table, OPTIONS + TABLES, "")
    for name in {"agent", "agents", "env", "axes", "search"} & table.keys():
        if not isinstance(table[name], dict):
            raise TypeError(f"{name} must be a table, under a line [{name}], not {table[name]!r}")
    if ("agent" in table) == ("agents" in table):
        raise ValueError(f"{path} needs either one [agent], or several [agents.NAME]")
    if "env" not in table:
        raise ValueError(f'{path} needs an [env], with a line such as type = "RandomWalk"')
    # A user's own modules lie beside the file or in the working directory. They stay on the path
    # because their functions may import more while the sweep runs.
    sys.path += [p for p in (str(path.resolve().parent), str(Path.cwd())) if p not in sys.path]
    options = {name: table[name] for name in OPTIONS if name in table}
    if "measures" in options:
        options["measures"] = _measures(options["measures"])
    agents = {k: _object(x, f"agents.{k}", tdl.Agent) for k, x in table.get("agents", {}).items()}
    agent = _object(table["agent"], "agent", tdl.Agent) if "agent" in table else agents
    return options | {
        "agent": agent,
        "env": _object(table["env"], "env", tdl.Env),
        "axes": _axes(table),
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


def _axes(table: Mapping[str, Any]) -> dict[str, Any]:
    axes: dict[str, Any] = {}
    for path, values in _by_path(table.get("axes", {})):
        axes[path] = _values(values, f"axes.{path}")
    if "settings" in table and "search" in table:
        raise ValueError("give either [[settings]] or [search], not both")
    if "settings" in table:
        rows = table["settings"]
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise TypeError("settings must be tables, each under a line [[settings]]")
        rows = [{p: _values(x, f"settings.{p}") for p, x in _by_path(row)} for row in rows]
        with _at("settings"):
            axes["setting"] = Settings(rows)
    if "search" in table:
        search = dict(table["search"])
        if "samples" not in search:
            raise ValueError("search needs the key 'samples', as in samples = 50")
        samples, seed = search.pop("samples"), search.pop("seed", 0)
        space = {p: _values(x, f"search.{p}", drawn=True) for p, x in _by_path(search)}
        with _at("search"):
            axes["setting"] = random_search(space, samples, seed=seed)
    return axes


def _by_path(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML takes an unquoted `env.gamma` for a table within a table."""
    for key, value in table.items():
        if isinstance(value, dict) and value and not value.keys() & {*RANGE, "type", "import"}:
            yield from _by_path(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _values(value: Any, key: str, *, drawn: bool = False) -> Any:
    """The values of an axis: a list, one value, or a range to space them over or draw them from."""
    if not isinstance(value, dict) or value.keys() & {"type", "import"}:
        return [_value(x, key) for x in (value if isinstance(value, list) else [value])]
    needed = RANGE[:2] if drawn else RANGE[:3]
    _check_keys(value, (*needed, "log"), f"{key}.")
    if missing := [name for name in needed if name not in value]:
        raise ValueError(f"{key} needs the key {missing[0]!r}: a range has {', '.join(needed)}")
    log = checks.flag(f"{key}.log", value.get("log", False))
    check = checks.positive if log else checks.finite
    low, high = (check(f"{key}.{end}", value[end]) for end in RANGE[:2])
    with _at(key):
        if drawn:
            return (LogUniform if log else Uniform)(low, high)
        count = checks.count("count", value["count"])
        check_count(count, "a range")
    spaced = np.geomspace(low, high, count) if log else np.linspace(low, high, count)
    return [float(f"{x:.12g}") for x in spaced]  # So that .sel(alpha=0.3) finds its value.


def _value(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return tuple(_value(x, key) for x in value)
    if not isinstance(value, dict):
        return value
    if "import" in value:
        _check_keys(value, ["import"], f"{key}.")
        return _import(value["import"], f"{key}.import")
    if "type" in value:
        return _object(value, key, object)
    return {name: _value(x, f"{key}.{name}") for name, x in value.items()}


def _object(table: Any, key: str, base: type) -> Any:
    """Call the table's `type` on its other keys."""
    known = _types(base)
    if not isinstance(table, dict) or not isinstance(name := table.get("type"), str):
        raise ValueError(f"{key} needs the key 'type', with one of {', '.join(known)}")
    if name not in known and ":" not in name and "." not in name:
        choices = checks.suggest(name, known)
        raise ValueError(f"{key}.type cannot be {name!r}; {choices}, or your own as 'module:Name'")
    make = known.get(name) or _import(name, f"{key}.type")
    arguments = {k: _value(x, f"{key}.{k}") for k, x in table.items() if k != "type"}
    with _at(f"{key}.type"):
        parameters = inspect.signature(make).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        _check_keys(arguments, ["type", *parameters], f"{key}.")
    for field, value in arguments.items():
        default = getattr(parameters.get(field), "default", None)
        if isinstance(default, float) and type(value) is int:
            arguments[field] = float(value)
        elif isinstance(default, Struct) and not isinstance(value, Struct):
            example = f'{field} = {{ type = "{type(default).__name__}" }}'
            raise TypeError(f"{key}.{field} needs the key 'type', as in {example}")
        elif isinstance(default, float) and isinstance(value, str):
            raise TypeError(f"{key}.{field} must be a number, not the text {value!r}")
    with _at(key):
        made = make(**arguments)
    if not isinstance(made, base):
        raise TypeError(f"{key}.type must name a tdl.{base.__name__}, and {name!r} does not")
    return made


def _types(base: type) -> dict[str, Callable[..., Any]]:
    """The library's types and presets of this kind. A name that is taken gains its package's."""
    found: dict[str, Any] = {}
    for package in PACKAGES:
        module = pkgutil.resolve_name(f"tdl.{package}") if package else tdl
        for name in getattr(module, "__all__", dir(module)):
            x = getattr(module, name)
            kind = x.__annotations__.get("return") if inspect.isfunction(x) else x
            fits = isinstance(kind, type) and issubclass(kind, Struct) and issubclass(kind, base)
            if fits and x is not base and found.get(name) is not x:
                found[f"{package}.{name}" if name in found else name] = x
    return found


def _import(name: Any, key: str) -> Any:
    """An object by its import path. The library's own may leave out `tdl.`."""
    text = str(name)
    try:
        if ":" not in text and text.partition(".")[0] in PACKAGES:
            with contextlib.suppress(AttributeError):
                return pkgutil.resolve_name(f"tdl.{text}")
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise ValueError(f"{key}: cannot import {name!r} as 'module:Name': {error}") from error


def _measures(measures: Any) -> Any:
    def one(measure: Any, key: str) -> Any:
        if isinstance(measure, str):
            return _import(measure, key) if ":" in measure else measure
        if not callable(function := _value(measure, key)):
            raise TypeError(
                f"{key} must hold names, or functions as 'module:name', not {measure!r}"
            )
        return function

    if isinstance(measures, dict):
        return {name: one(x, f"measures.{name}") for name, x in measures.items()}
    return [one(x, "measures") for x in (measures if isinstance(measures, list) else [measures])]


def _check_keys(table: Mapping[str, Any], choices: Iterable[str], prefix: str) -> None:
    for key in table:
        if key not in choices:
            if prefix and key in OPTIONS:
                raise ValueError(
                    f"there is no key '{prefix}{key}': put {key} above the first [table]"
                )
            raise ValueError(f"there is no key '{prefix}{key}'; {checks.suggest(key, choices)}")


@contextlib.contextmanager
def _at(key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{key}: {error}") from error
