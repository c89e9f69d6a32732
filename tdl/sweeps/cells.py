"""One run of a sweep: its trained agent, and how well that does."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from tdl._jax import memo
from tdl.agents.frozen import Frozen
from tdl.agents.horde import for_predictions
from tdl.core import Agent, Array, Env, Record, checks
from tdl.core.random import seed_key
from tdl.loop import problem, run
from tdl.loop.pairing import check_pair
from tdl.sweeps import repeat, states, ties
from tdl.sweeps.axes import dimensions
from tdl.sweeps.design import Agents, Envs, entries, named
from tdl.sweeps.findings import value_in
from tdl.sweeps.labels import Named, label, unnamed
from tdl.sweeps.paths import AGENT, ENV, OWN, Setup
from tdl.sweeps.ties import LACKING
from tdl.sweeps.variants import apply


class Trained(NamedTuple):
    agent: Agent[Any]  # with the cell's settings
    env: Env[Any]  # the problem that it faced
    state: Any


@memo.one_call()
def trained(
    agent: Agents,
    env: Envs,
    cell: xr.Dataset,
    objects: Mapping[str, Any] | None = None,
) -> Trained:
    """The agent of one run of a sweep, and what it had learned by the end.

    A sweep with `keep_state=True` has that very state. Otherwise the run is repeated exactly.

    Args:
        agent, env: As the sweep was given them.
        cell: Its result at one value of each axis and one seed, as from `result.sel(...)`.
        objects: By path, the values that the result knows only by their labels or names: the
            value itself, or a dict by name. Those on an agent's own axes are found there.
    """
    if not isinstance(cell, xr.Dataset) or "configuration" not in cell.attrs:
        raise TypeError("the cell must be a selection from a sweep's dataset: result.sel(...)")
    given = json.loads(cell.attrs["configuration"])
    if "seed" in given["reduce"] and "seed" not in cell.coords:
        raise ValueError("these results are means over seeds: name one with .assign_coords(seed=0)")
    for name in [*(name for name, _ in given["axes"]), "seed"]:
        if name not in cell.coords or cell[name].size != 1:
            raise ValueError(f"the cell must have one {name}: pick it with .sel({name}=...)")
    key = seed_key(seed := cell.seed.item())
    chosen, env = _setup(agent, env, cell, given["axes"], objects or {})
    task = problem(env, key)
    if not cell.get("finished", np.True_).all():
        raise ValueError("this run has not finished")
    learner = for_predictions(chosen, task.spec)
    like = jax.eval_shape(lambda: learner.init(key, task.spec))
    if states.STATE in cell:
        row = cell[states.STATE].values.ravel()
    else:
        row = repeat.final_state(Setup(chosen, env), seed, cell)
    return Trained(learner, task, states.unpack(row, like))


def _setup(
    agent: Any, env: Any, cell: xr.Dataset, axes: Sequence[Any], objects: Mapping[str, Any]
) -> Setup:
    """The agent and the task, with a cell's settings."""
    paths = [path for _, paths in axes for path in paths]
    changes = {path: cell[path].item() for path in paths if path not in (AGENT, ENV, OWN)}
    tied = [str(path) for path, x in cell.coords.items() if "tied_to" in x.attrs]
    own = json.loads(cell.setting.attrs["paths"]) if OWN in paths else []
    changes |= {p: x for p in (*own, *tied) if (x := value_in(cell[p])) is not LACKING}
    known: dict[str, Any] = {}
    if AGENT in paths:
        agents, axes_of = entries(agent)
        changes[AGENT] = _by_name(agents, "agent", name := cell.agent.item())
        for dim in dimensions(ties.split(axes_of.get(name, {}))[0]):
            for path, values in dim.columns.items():
                if values.dtype == object:
                    known[path] = {label(x): unnamed(x) for x in values}
    if ENV in paths:
        changes[ENV] = _by_name(named("tasks", env), "env", cell.env.item())
    for path, x in (known | dict(objects)).items():
        text = changes.get(path)
        if isinstance(x, Mapping) and isinstance(text, str) and text in x:
            changes[path] = x[text]
        elif path in objects and not (isinstance(x, Mapping) and path not in changes):
            changes[path] = x
    try:
        return apply(Setup(agent, env), changes, free=changes if tied else ())
    except (TypeError, ValueError) as error:
        if not (texts := [p for p, x in changes.items() if isinstance(x, str)]):
            raise
        hint = f"If the result has only a name or label for {' or '.join(texts)}, give objects="
        raise ValueError(f"{error}. {hint}") from error


def _by_name(choices: Sequence[Named], kind: str, name: str) -> Any:
    values = {x.name: x.value for x in choices}
    return values[checks.one_of(*values)(kind, name)]


def evaluate(agent: Agent[Any], env: Env[Any], state: Any, key: Array, **options: Any) -> Record:
    """The measures of an agent that acts from `state` without learning.

    It explores as its policy says, and what its state declares as its `trajectory`, such as a
    recurrent network's memory, moves on. The options are those of `tdl.run`, such as `episodes=`.
    """
    check_pair(agent, env)
    return run(Frozen(agent), env, key, state=state, **options)[1]
