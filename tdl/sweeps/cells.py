"""One run of a sweep: its trained agent, and how well that does."""

import json
from collections.abc import Mapping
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
from tdl.sweeps import grid, repeat, states
from tdl.sweeps.paths import AGENT, Setup


class Trained(NamedTuple):
    agent: Agent[Any]  # with the cell's settings
    env: Env[Any]  # the problem that it faced
    state: Any


@memo.one_call()
def trained(
    agent: Agent[Any] | grid.Agents,
    env: Env[Any],
    cell: xr.Dataset,
    objects: Mapping[str, Any] | None = None,
) -> Trained:
    """The agent of one run of a sweep, and what it had learned by the end.

    A sweep with `keep_state=True` has that very state. Otherwise the run is repeated exactly.

    Args:
        agent, env: As the sweep was given them.
        cell: Its result at one value of each axis and one seed, as from `result.sel(...)`.
        objects: By path, the values of axes that a stored result knows only by their labels.
    """
    if not isinstance(cell, xr.Dataset) or "configuration" not in cell.attrs:
        raise TypeError("the cell must be a selection from a sweep's dataset: result.sel(...)")
    given = json.loads(cell.attrs["configuration"])
    if "seed" in given["reduce"] and "seed" not in cell.coords:
        raise ValueError("these results are means over seeds: name one with .assign_coords(seed=0)")
    values: dict[str, Any] = {}
    for name, paths in [*given["axes"], ("seed", ["seed"])]:
        if name not in cell.coords or cell[name].size != 1:
            raise ValueError(f"the cell must have one {name}: pick it with .sel({name}=...)")
        values |= {path: cell[path or name].item() for path in paths}
    seed = values.pop("seed")
    key, changes = seed_key(seed), values | dict(objects or {})
    if AGENT in changes:
        named = grid.agent_dimension(agent)
        by_name = dict(zip(named.coordinates.tolist(), named.columns[AGENT], strict=True))
        changes[AGENT] = by_name[checks.one_of(*by_name)("agent", changes[AGENT])]
    chosen, env = grid.apply(Setup(changes.get(AGENT, agent), env), changes)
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


def evaluate(agent: Agent[Any], env: Env[Any], state: Any, key: Array, **options: Any) -> Record:
    """The measures of an agent that acts from `state` without learning.

    It explores as its policy says, and what its state declares as its `trajectory`, such as a
    recurrent network's memory, moves on. The options are those of `tdl.run`, such as `episodes=`.
    """
    check_pair(agent, env)
    return run(Frozen(agent), env, key, state=state, **options)[1]
