"""The problems that a sweep's runs face, and their true values."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tdl._jax.compiling import jit_current
from tdl._jax.memo import remembered_by_shapes
from tdl.core import Agent, Env, Target, Tree
from tdl.core.random import seed_key
from tdl.loop import problem, true_values
from tdl.sweeps.grid.trees import cell, extent


def draw(envs: Env[Any], seeds: np.ndarray) -> Env[Any]:
    """The grid tree of problems, given those of the environments and the seeds."""
    if not envs.is_random:
        return envs
    rank = seeds.ndim
    drawn = _tabulate(lambda env: _draw_each(env, seeds.ravel()), envs, rank)
    return jax.tree.map(lambda x: x.squeeze(rank - 1), drawn)


def targets(agents: Agent[Any], rank: int) -> Target:
    """The grid tree of what the agents estimate, which varies only with the settings behind it."""
    leaves, structure = jax.tree.flatten(agents)
    pairs = zip(leaves, _behind_target(cell(agents, (0,) * rank)), strict=True)
    narrowed = (x if used else x[(slice(1),) * rank] for x, used in pairs)
    return _tabulate(lambda agent: agent.target, jax.tree.unflatten(structure, narrowed), rank)


@remembered_by_shapes
def _behind_target(agent: Agent[Any]) -> list[bool]:
    """For each leaf, whether `target` reads it. One that is written for the host may read any."""
    try:
        jaxpr = jax.make_jaxpr(lambda agent: agent.target)(agent).jaxpr
    except jax.errors.JAXTypeError:
        return [True] * len(jax.tree.leaves(agent))
    read = set(map(id, [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]))
    return [id(x) in read for x in jaxpr.invars]


def solve(
    envs: Env[Any], targets: Target, rank: int, unsolved: true_values.TrueValues, *, needed: bool
) -> true_values.TrueValues:
    """The grid tree of true values: one `true_values.solve_like` for each problem."""

    def one(pair: tuple[Env[Any], Target]) -> true_values.TrueValues:
        return true_values.solve_like(*pair, unsolved, needed=needed)

    return _tabulate(one, (envs, targets), rank)


@jit_current
def _draw_each(env: Env[Any], seeds: jax.Array) -> Env[Any]:
    # Not vmap, under which the rounding of a problem would depend on the other seeds.
    return jax.lax.map(lambda seed: problem(env, seed_key(seed)), seeds)


def _tabulate(function: Callable[[Tree], Tree], tree: Tree, rank: int) -> Tree:
    """The grid tree of `function`'s results on each distinct cell of `tree`."""
    shape = extent(tree, rank)
    results = [function(cell(tree, index)) for index in np.ndindex(shape)]
    return jax.tree.map(lambda *xs: np.stack(xs).reshape(shape + np.shape(xs[0])), *results)
