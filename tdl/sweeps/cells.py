"""One run of a sweep: its trained agent, and how well that does."""

import json
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from tdl.core import Agent, Array, Env, Info, Record, Spec, Target, Transition, checks
from tdl.core.random import seed_key
from tdl.loop import problem, run
from tdl.loop.measures import HIGHER_IS_BETTER, PER_EPISODE
from tdl.loop.truth import ERRORS
from tdl.sweeps import grid, states
from tdl.sweeps.paths import AGENT, Setup


class Trained(NamedTuple):
    agent: Agent[Any]  # with the cell's settings
    env: Env[Any]  # the problem that it faced
    state: Any


def trained(
    agent: Agent[Any] | grid.Agents,
    env: Env[Any],
    cell: xr.Dataset,
    objects: Mapping[str, Any] | None = None,
) -> Trained:
    """The agent of one run of a sweep, and what it had learned by the end.

    A sweep with `keep_state=True` has that very state. Otherwise the run is repeated alone.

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
    key, changes = seed_key(values.pop("seed")), values | dict(objects or {})
    if AGENT in changes:
        named = grid.agent_dimension(agent)
        by_name = dict(zip(named.coordinates.tolist(), named.columns[AGENT], strict=True))
        changes[AGENT] = by_name[checks.one_of(*by_name)("agent", changes[AGENT])]
    chosen, env = grid.apply(Setup(changes.get(AGENT, agent), env), changes)
    task = problem(env, key)
    if states.STATE in cell:
        if not cell.get("finished", np.True_).all():
            raise ValueError("this run has not finished")
        like = jax.eval_shape(lambda: chosen.init(key, task.spec))
        return Trained(chosen, task, states.unpack(cell[states.STATE].values.ravel(), like))
    horizon = {"steps": given["steps"], "every": given["every"]} if given["steps"] else {}
    state, measured = run(chosen, env, key, episodes=given["episodes"], **horizon)
    if not given["reduce"]:
        _compare(measured, cell)
    return Trained(chosen, task, state)


def _compare(measured: Record, cell: xr.Dataset) -> None:
    for name in (*PER_EPISODE, *HIGHER_IS_BETTER, *ERRORS):
        if name in measured and name in cell and cell[name].size == measured[name].size:
            old = cell[name].values.ravel()
            if not np.allclose(measured[name], old, rtol=1e-3, atol=1e-5, equal_nan=True):
                warnings.warn(
                    f"repeated alone, this run has another {name} than in the sweep, as it may "
                    "once rounding changes a choice: keep_state=True keeps the sweep's own state",
                    stacklevel=3,
                )
                return


class Frozen(Agent[Any]):
    """An agent that acts and predicts as another does, and learns nothing."""

    agent: Agent[Any]

    def init(self, key: Array, spec: Spec) -> Any:
        return self.agent.init(key, spec)

    def predict(self, state: Any, obs: Array) -> Array:
        return self.agent.predict(state, obs)

    def act(self, state: Any, obs: Array, key: Array) -> Array:
        return self.agent.act(state, obs, key)

    def update(self, state: Any, step: Transition, key: Array) -> tuple[Any, Info]:
        return state, {}

    def is_finite(self, state: Any, obs: Array) -> Array:
        return self.agent.is_finite(state, obs)

    @property
    def acts(self) -> bool:
        return self.agent.acts

    @property
    def target(self) -> Target | None:
        return self.agent.target


def evaluate(agent: Agent[Any], env: Env[Any], state: Any, key: Array, **options: Any) -> Record:
    """The measures of an agent that acts from `state` without learning.

    It explores as its policy says. The options are those of `tdl.run`, such as `episodes=`.
    """
    return run(Frozen(agent=agent), env, key, state=state, **options)[1]
