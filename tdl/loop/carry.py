"""What a run holds between two steps, and what keeps its types steady."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tdl.core import Array, Record, Tree
from tdl.core.random import Streams
from tdl.core.sums import Sum
from tdl.loop import scoring, step_returns
from tdl.loop.ranges import HIGHEST, Highest


class World(NamedTuple):
    """Where the current episode stands."""

    state: Tree  # the environment's
    obs: Array
    choice: Any  # A_t and its probability, if the agent chose it before its last update
    episode: Array  # episodes before this one
    t: Array  # steps so far
    rewards: Sum
    over: Array


class Tally(NamedTuple):
    """The totals of the current row."""

    steps: Array
    episodes: Array
    rewards: Sum
    returns: Sum  # of the episodes that have ended
    info: dict[str, Sum]
    score: scoring.Score | None
    ended: step_returns.Ended | None


class Carry(NamedTuple):
    """All there is to a run in progress."""

    streams: Streams
    learner: Tree  # the agent's state
    world: World
    tally: Tally
    row: Array  # rows finished
    diverged: Array
    highest: Highest
    table: Record  # [rows] for each measure

    @property
    def measures(self) -> Record:
        return Record({name: x for name, x in self.table.items() if name != step_returns.OPEN})

    @property
    def results(self) -> Record:
        return Record(self.measures, diverged=self.diverged, **{HIGHEST: self.highest})


class Budget(NamedTuple):
    """How far one `advance` may go: through rows `first` to `stop` − 1, and `steps` in each."""

    first: Any  # at most the run's own row, so that runs in a batch can share it
    stop: Any
    steps: Any


def outline(tree: Tree) -> tuple[Any, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [jnp.shape(x) for x in jax.tree.leaves(tree)]


def firm(x: Any) -> Array:
    """`x` as an array whose type is not weak, so that a carry's types never change."""
    x = jnp.asarray(x)
    return lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x


def like(old: Tree, new: Tree) -> Tree:
    """`new`, with any Python numbers in it given the types that they have in `old`."""

    def cast(old: Array, new: Any) -> Array:
        new = jnp.asarray(new)
        weak = getattr(new, "weak_type", False) and jnp.result_type(old, new) == old.dtype
        return lax.convert_element_type(new, old.dtype) if weak else new

    return jax.tree.map(cast, old, new)
