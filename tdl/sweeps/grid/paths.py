"""Settings named by their path, such as "lam", "policy.epsilon" or "env.gamma"."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tdl.core import Struct, checks, messages
from tdl.sweeps.grid.call import Call

AGENT, ENV = "", "env."
"""The paths of the agent and of the task themselves, where a sweep compares several."""
OWN = "*"
"""Stands for the paths of agents' own axes, which differ from row to row."""


class Setup(NamedTuple):
    """What a sweep varies: an agent and its task, or else a `Call` and None."""

    agent: Any
    env: Any

    def in_env(self, path: str) -> bool:
        return self.env is not None and is_of_env(path)


def assign(setup: Setup, changes: Mapping[str, Any]) -> Setup:
    """`setup` with a value at each path, checked as at construction."""
    of_env = {p.removeprefix("env."): v for p, v in changes.items() if setup.in_env(p)}
    of_agent = {p: v for p, v in changes.items() if not setup.in_env(p)}
    try:
        return Setup(_assign(setup.agent, of_agent, ""), _assign(setup.env, of_env, "env."))
    except _NoSuchPath as error:
        path, choices = error.args[0], paths_in(setup)
        if isinstance(call := setup.agent, Call):
            hint = checks.suggest(path, choices)
            raise ValueError(f"{call.function.name} has no parameter {path!r}; {hint}") from None
        owner = type(setup.env if setup.in_env(path) else setup.agent)
        untyped = messages.lacks_type(owner, path.removeprefix("env."))
        unknown = f"{owner.__name__} has no setting {path!r}; {checks.suggest(path, choices)}"
        raise ValueError(untyped or unknown) from None


def is_of_env(path: str) -> bool:
    return path.startswith(ENV)


def paths_in(setup: Setup) -> list[str]:
    return [*_paths(setup.agent, ""), *_paths(setup.env, "env.")]


def exists(setup: Setup, path: str, changes: Mapping[str, Any]) -> bool:
    """Whether there is a setting at `path`, once `changes` have replaced the parts above it."""
    node: Any = setup.env if setup.in_env(path) else setup.agent
    prefix = "env." if setup.in_env(path) else ""
    for name in path.removeprefix(prefix).split("."):
        if not isinstance(node, Struct) or name not in node.settings():
            return False
        node, prefix = changes.get(prefix + name, node.settings()[name]), f"{prefix}{name}."
    return True


class _NoSuchPath(Exception):
    pass


def _assign(node: Any, changes: Mapping[str, Any], prefix: str) -> Any:
    if not changes:
        return node
    settings = node.settings() if isinstance(node, Struct) else {}
    new = {}
    for name in dict.fromkeys(path.partition(".")[0] for path in changes):
        below = {p[len(name) + 1 :]: v for p, v in changes.items() if p.startswith(name + ".")}
        if name not in settings:
            raise _NoSuchPath(prefix + ".".join([name, *list(below)[:1]]))
        value = changes.get(name, settings[name])
        if type(value) is int and isinstance(settings[name], float) and not isinstance(node, Call):
            value = float(value)
        new[name] = _assign(value, below, f"{prefix}{name}.")
    return node.replace(**new)


def _paths(node: Any, prefix: str) -> Iterator[str]:
    for name, value in node.settings().items() if isinstance(node, Struct) else ():
        yield prefix + name
        yield from _paths(value, f"{prefix}{name}.")
