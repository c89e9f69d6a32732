"""What a sweep compares: its agents, its tasks, and the settings of each."""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from tdl.core import Agent, Env, checks
from tdl.loop.pairing import check_pair
from tdl.sweeps.grid import axes, ties
from tdl.sweeps.grid.axes import Axes
from tdl.sweeps.grid.experiment import Experiment
from tdl.sweeps.grid.labels import Named, key_of, unnamed
from tdl.sweeps.grid.paths import AGENT, ENV, OWN, Setup, exists, paths_in
from tdl.sweeps.grid.search import check_count
from tdl.sweeps.grid.ties import Tie

Entry: TypeAlias = Agent[Any] | tuple[Agent[Any], Axes]
Agents: TypeAlias = Agent[Any] | Mapping[str, Entry] | Sequence[Entry]
Envs: TypeAlias = Env[Any] | Mapping[str, Env[Any]] | list[Env[Any]]


def compare(agent: Agents, env: Envs, shared: Axes | Experiment | None) -> Experiment:
    """Check a user's agents, tasks and axes, and lay them out."""
    if isinstance(shared, Experiment):
        return shared
    several = isinstance(agent, Mapping | list | tuple), isinstance(env, Mapping | list)
    agents, own = entries(agent) if several[0] else ([Named("agent", agent)], {})
    envs = named("tasks", env) if several[1] else [Named("env", env)]
    for pair in itertools.product(map(unnamed, agents), map(unnamed, envs)):
        check_pair(*pair)
        if checks.is_traced(pair):
            raise TypeError("sweep runs on the host: under jit, vmap or grad, use tdl.run")
    experiment = Experiment.over(Setup(agents[0].value, envs[0].value), shared)
    tasks = [axes.dimension("env", {ENV: envs})] if several[1] else []
    rows = [axes.dimension("agent", {AGENT: agents})] if several[0] and not own else []
    experiment = experiment._replace(dims=[*rows, *tasks, *experiment.dims])
    return _flattened(experiment, agents, own) if own else experiment


def named(kind: str, given: Any) -> list[Named]:
    """Agents or tasks by name. Those in a list are named after their classes."""
    if not isinstance(given, Mapping | list | tuple):
        raise TypeError(f"this sweep compared several {kind}: give the same dict or list of them")
    if not given:
        raise ValueError(f"the dict or list of {kind} is empty")
    if not isinstance(given, Mapping):
        by_class = {type(x[0] if isinstance(x, tuple) and x else x).__name__: x for x in given}
        if len(by_class) < len(given):
            raise ValueError(f"two {kind} have the same class: name them with a dict")
        given = by_class
    if not all(isinstance(name, str) and name for name in given):
        raise TypeError(f"the names of {kind} must be text, not {list(given)}")
    return [Named(*item) for item in given.items()]


def entries(given: Any) -> tuple[list[Named], dict[str, Mapping[str, Any]]]:
    """The agents, and by name the axes of those that bring their own."""
    agents, own = [], {}
    for entry in named("agents", given):
        if isinstance(entry.value, tuple | list):
            if len(entry.value) != 2:
                raise TypeError(f"{entry.name!r} must be an agent, or a pair (agent, axes)")
            own[entry.name] = axes.by_name(entry.value[1])
            entry = Named(entry.name, entry.value[0])
        agents.append(entry)
    return agents, own


def no_such_setting(owner: str, path: str, setups: Sequence[Setup], tied: bool) -> NoReturn:
    choices = dict.fromkeys(p for setup in setups for p in paths_in(setup))
    also = ", and no tie is computed from it" * tied
    raise ValueError(f"{owner} setting {path!r}{also}; {checks.suggest(path, choices)}")


def _flattened(
    shared: Experiment, agents: list[Named], own: Mapping[str, Mapping[str, Any]]
) -> Experiment:
    """One dimension `setting`, with a row for each setting that each agent has.

    It takes in the shared axes too, but for those of the tasks.
    """
    tasks, task_ties = shared.tasks()
    task_paths = [*(path for dim in tasks for path in dim.columns), *(t.path for t in task_ties)]
    other_ties = [tie for tie in shared.ties if tie not in task_ties]
    common = [dim for dim in shared.dims if not any(dim is task for task in tasks)]
    rows: list[tuple[Named, dict[str, Any]]] = []
    every_tie = list(task_ties)
    unused = dict.fromkeys([*(t.path for t in other_ties), *(p for d in common for p in d.columns)])
    setups = [Setup(agent.value, shared.setup.env) for agent in agents]
    for agent, setup in zip(agents, setups, strict=True):
        listed, tied = ties.split(own.get(agent.name, {}))
        dims = axes.dimensions(listed)
        paths = [*tied, *(path for dim in dims for path in dim.columns)]
        for path in (p for p in paths if paths.count(p) > 1 or p in task_paths):
            raise ValueError(f"{agent.name!r} is given {path!r} twice")
        # An agent's own axis takes the place of a shared one.
        tables = [dim.columns for dim in dims]
        tables += [{p: x for p, x in dim.columns.items() if p not in paths} for dim in common]
        rules = {tie.path: tie.rule for tie in other_ties if tie.path not in paths} | tied
        its_ties = [Tie(path, rule, agent.name) for path, rule in rules.items()]
        graph = ties.sources(its_ties, [*task_paths, *(p for table in tables for p in table)])
        used: set[str] = set()
        for row in _rows(setup, [table for table in tables if table], graph, used):
            rows.append((agent, row))
        for path in (path for path in paths if path not in used):
            no_such_setting(f"{agent.name!r} has no", path, [setup], bool(rules))
        every_tie += [tie for tie in its_ties if tie.path in used]
        unused = {path: None for path in unused if path not in used}
    for path in unused:
        no_such_setting("no agent has a", path, setups, bool(every_tie))
    flat = axes.dimension("setting", dict(zip((AGENT, OWN), zip(*rows, strict=True), strict=True)))
    return Experiment(shared.setup, [flat, *tasks], every_tie)


def _rows(
    setup: Setup, tables: list[dict[str, Any]], graph: Mapping[str, Sequence[str]], used: set[str]
) -> Iterator[dict[str, Any]]:
    """The product of the tables' rows, without the paths that would change nothing, or repeats.

    `used` gains the paths that some row keeps, and the ties that it needs.
    """
    paths = [path for table in tables for path in table]
    lists = [list(zip(*(x.tolist() for x in table.values()), strict=True)) for table in tables]
    check_count(math.prod(map(len, lists)) * (1 + len(paths)), "an agent's own grid")
    parents = [p for p in paths if any(other.startswith(f"{p}.") for other in [*paths, *graph])]
    kept: dict[Hashable, list[str]] = {}
    seen: set[Hashable] = set()
    for parts in itertools.product(*lists):
        row = dict(zip(paths, itertools.chain(*parts), strict=True))
        if (kind := tuple(key_of(row[p]) for p in parents)) not in kept:
            parts_in_place = {p: unnamed(row[p]) for p in parents}
            # What a task or a computed object has is not known until it is in place.
            unknown = ("env.", *(f"{p}." for p in graph))
            fields = [
                p
                for p in [*paths, *graph]
                if p.startswith(unknown) or exists(setup, p, parts_in_place)
            ]
            used |= (wanted := ties.needed(fields, graph))
            kept[kind] = sorted(wanted.intersection(paths))
        row = {path: row[path] for path in kept[kind]}
        if (key := (*row, *map(key_of, row.values()))) not in seen:
            seen.add(key)
            yield row
