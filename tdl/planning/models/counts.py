"""The maximum-likelihood model of a stochastic finite task."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tdl._jax.buffers import Buffer
from tdl._jax.indexing import put, row, take, with_row
from tdl.core import Array, Info, Outcome, Scalar, Spec, Transition, Tree, checks, field, when
from tdl.core.sums import Sum
from tdl.planning.models.base import ModelState, ends, errors
from tdl.planning.models.tables import TableModel
from tdl.planning.streams import uniform_pairs
from tdl.rules import tick

NONE = -1
"""The end of a list of edges."""
EDGES_PER_PAIR, LEAST_EDGES = 8, 2**17
"""The default capacity where the task does not say how it branches."""


class Edge(NamedTuple):
    """A successor that some state and action has been seen to have."""

    next_obs: Array
    older: Array  # the pair's previous edge, or NONE


class EdgeCount(NamedTuple):
    """How often an edge was taken, with forgetting applied up to its pair's visit `time`."""

    weight: Sum
    ends: Sum  # how many of those were terminal
    discount: Array  # of the latest that was not
    time: Array


class Graph(NamedTuple):
    """The dynamics of `Counts`: for each pair, a linked list within one pool of edges."""

    edges: Buffer  # of Edge
    tallies: EdgeCount  # [capacity + 1]
    newest: Array  # [S, A]: the first edge of each pair's list, or NONE
    weight: Sum  # [S, A]
    visits: Array  # [S, A]


class Rewards(NamedTuple):
    """The reward of `Counts`, each of shape [S, A]."""

    total: Sum
    weight: Sum


class Counts(TableModel):
    """Maximum likelihood: p(s′ | s, a) = N(s, a, s′) / N(s, a), and r(s, a) the mean reward.

    It stores only the successors that it has seen, in one pool that all pairs share. If the pool
    overflows, that raises where it can be seen, and under `jit` makes the rewards NaN.

    Attributes:
        forgetting: ρ. Each visit to a pair first scales that pair's counts by 1 − ρ, so that the
            model follows a changing task with a memory of about 1/ρ visits.
        capacity: The most distinct (s, a, s′). None is S·A·`spec.branching`, or where the task
            does not give that, 8·S·A but at least 2¹⁷. It is never more than S·A·S.
    """

    forgetting: Scalar = field(default=0.0, check=checks.fraction)
    capacity: int | None = field(default=None, static=True, check=checks.optional(checks.count))

    def blank(self, key: Array, spec: Spec) -> tuple[Graph, Rewards]:
        pairs, slots, zero = self._pairs(spec), (self.slots(spec),), jnp.int32(0)
        tallies = EdgeCount(
            Sum.zero(slots), Sum.zero(slots), jnp.zeros(slots), jnp.full(slots, zero)
        )
        graph = Graph(
            edges=Buffer.empty(slots[0] - 1, Edge(zero, zero)),
            tallies=tallies,
            newest=jnp.full(pairs, NONE, jnp.int32),
            weight=Sum.zero(pairs),
            visits=jnp.zeros(pairs, jnp.int32),
        )
        return graph, Rewards(Sum.zero(pairs), Sum.zero(pairs))

    def learn(self, state: ModelState, step: Transition, key: Array) -> tuple[Tree, Tree, Info]:
        graph, pair = state.dynamics, (step.obs, step.action)
        edges, visits = graph.edges, take(graph.visits, pair)
        i = self.slot(state, *pair, step.next_obs)
        is_new, full = i == edges.length, edges.length == edges.capacity
        count = row(graph.tallies, i)
        chance = self._weight(graph, pair, count) / take(graph.weight.total, pair)
        chance = jnp.where(visits > 0, chance, step.next_obs == step.obs)
        info = errors(1 - chance, self._reward(state, pair), step)

        kept = self._kept(tick(visits) - count.time)
        discount = jnp.where(ends(step), count.discount, step.discount)
        count = EdgeCount(
            _add(count.weight, kept, 1), _add(count.ends, kept, ends(step)), discount, tick(visits)
        )
        newest = take(graph.newest, pair)
        edges = edges.replace(
            rows=with_row(edges.rows, edges.length, Edge(step.next_obs, newest)),
            length=edges.length + (is_new & ~full),
            overflowed=edges.overflowed | (is_new & full),
        )
        graph = Graph(
            edges=edges.checked(),
            tallies=with_row(graph.tallies, i, count),
            newest=put(graph.newest, pair, jnp.where(is_new & ~full, i, newest)),
            weight=self._add_at(graph.weight, pair, 1),
            visits=put(graph.visits, pair, tick(visits)),
        )
        total, weight = state.reward
        rewards = Rewards(self._add_at(total, pair, step.reward), self._add_at(weight, pair, 1))
        return graph, rewards, info

    def draw(self, state: ModelState, obs: Array, action: Array, key: Array) -> Outcome:
        graph, pair, (u,) = state.dynamics, (obs, action), uniform_pairs(key, 1)

        def less(i: Array, rest: Array) -> tuple[Array, Array]:
            return i, rest - self._weight(graph, pair, row(graph.tallies, i))

        first = take(graph.newest, pair)
        i, _ = lax.while_loop(
            lambda c: (c[1] >= 0) & (first != NONE) & (graph.edges[c[0]].older != NONE),
            lambda c: less(graph.edges[c[0]].older, c[1]),
            less(first, u[0] * take(graph.weight.total, pair)),
        )
        return self._outcome(state, pair, i, u[1] < _share_of_ends(row(graph.tallies, i)))

    def expect(
        self, state: ModelState, obs: Array, action: Array, f: Callable[[Outcome], Array]
    ) -> Array:
        graph, pair = state.dynamics, (obs, action)

        def value(i: Array, terminal: bool) -> Array:
            return f(self._with_task(state, *pair, self._outcome(state, pair, i, terminal)))

        def add(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            i, mean = carry
            count = row(graph.tallies, i)
            chance = self._weight(graph, pair, count) / take(graph.weight.total, pair)
            end = _share_of_ends(count)
            mean += chance * (end * value(i, True) + (1 - end) * value(i, False))
            return graph.edges[i].older, mean

        first = take(graph.newest, pair)
        untried = jnp.where(first == NONE, value(jnp.int32(NONE), False), 0).astype(float)
        return lax.while_loop(lambda c: c[0] != NONE, add, (first, untried))[1]

    def slots(self, spec: Spec) -> int:
        states, actions = self._pairs(spec)
        pairs, branching = states * actions, spec.branching
        default = pairs * branching if branching else max(EDGES_PER_PAIR * pairs, LEAST_EDGES)
        return min(self.capacity or default, pairs * states) + 1

    def slot(self, state: ModelState, obs: Array, action: Array, next_obs: Array) -> Array:
        """The edge's place in the pool, or the first free one if it has not been seen."""
        edges = state.dynamics.edges
        i = lax.while_loop(
            lambda i: (i != NONE) & (edges[i].next_obs != next_obs),
            lambda i: edges[i].older,
            take(state.dynamics.newest, (obs, action)),
        )
        return jnp.where(i == NONE, edges.length, i)

    def is_finite(self, state: ModelState) -> Array:
        return ~state.dynamics.edges.overflowed

    def _outcome(self, state: ModelState, pair: Any, i: Array, terminal: Any) -> Outcome:
        graph, tried = state.dynamics, i != NONE
        return Outcome(
            obs=jnp.where(tried, graph.edges[i].next_obs, pair[0]).astype(jnp.int32),
            reward=self._reward(state, pair) * graph.edges.poison,
            terminal=tried & terminal,
            discount=jnp.where(tried, take(graph.tallies.discount, i), state.gamma),
        )

    def _reward(self, state: ModelState, pair: Any) -> Array:
        total, weight = (take(part.total, pair) for part in state.reward)
        return total / jnp.maximum(weight, 1)

    def _weight(self, graph: Graph, pair: Any, count: EdgeCount) -> Array:
        """N(s, a, s′). An edge catches up on its forgetting only when it is read or taken."""
        return count.weight.total * self._kept(take(graph.visits, pair) - count.time)

    def _kept(self, visits: Array) -> Array:
        """(1 − ρ)^visits."""
        base = jnp.asarray(1 - self.forgetting, float)
        return when(base < 1, lambda base: base ** visits.astype(float), base)

    def _add_at(self, sums: Sum, pair: Any, x: Any) -> Sum:
        new = _add(jax.tree.map(lambda table: take(table, pair), sums), 1 - self.forgetting, x)
        return jax.tree.map(lambda table, value: put(table, pair, value), sums, new)


def _add(total: Sum, kept: Any, x: Any) -> Sum:
    """kept · total + x."""
    return Sum(kept * total.total, kept * total.lost).add(jnp.asarray(x, float))


def _share_of_ends(count: EdgeCount) -> Array:
    return count.ends.total / jnp.maximum(count.weight.total, 1)
