"""The problems that a sweep's runs face, and their true values."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tdl import exact
from tdl._jax.compiling import jit_current
from tdl.core import Env, Target, Tree
from tdl.core.random import seed_key
from tdl.loop import problem, truth
from tdl.sweeps.grid import cell, extent


def draw(envs: Env[Any], seeds: np.ndarray) -> Env[Any]:
    """The grid tree of problems, given those of the environments and the seeds."""
    if not envs.is_random:
        return envs
    rank = seeds.ndim
    drawn = _tabulate(lambda env: _draw_each(env, seeds.ravel()), envs, rank)
    return jax.tree.map(lambda x: x.squeeze(rank - 1), drawn)


def solve(
    envs: Env[Any],
    targets: Target,
    rank: int,
    action_values: bool,
    errors: tuple[str, ...],
    *,
    needed: bool,
) -> truth.Truth:
    """The grid tree of true values: one solve for each problem.

    Where none exist it raises if they are `needed`, and otherwise warns and gives NaN.
    """

    def one(pair: tuple[Env[Any], Target]) -> truth.Truth:
        try:
            return truth.solve(*pair, action_values, errors)
        except exact.Undefined as error:
            if needed:
                raise
            warnings.warn(f"{' and '.join(errors)} is NaN for some runs: {error}", stacklevel=1)
            return truth.unknown(pair[0].spec, action_values, errors)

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
