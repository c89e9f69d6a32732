"""The two indexes of prioritized sweeping. Each has a place for every item, so none is dropped."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import lax

from tdl._jax.indexing import put, row, take, with_row
from tdl.core import Array, Struct, Tree

FAN = 16
"""The children of a node: one vector of float32."""


class PriorityQueue(Struct):
    """Priorities of n items, where 0 is absent, under a tree of maxima. Each use is O(log n)."""

    levels: tuple[Array, ...]  # [nodes, FAN] each, from the items up to a root of one node

    @classmethod
    def of(cls, priorities: Array) -> Self:
        levels: list[Array] = []
        while not levels or len(levels[-1]) > 1:
            levels.append(jnp.pad(priorities, (0, -len(priorities) % FAN)).reshape(-1, FAN))
            priorities = levels[-1].max(1)
        return cls(levels=tuple(levels))

    @property
    def highest(self) -> Array:
        return self.levels[-1].max()

    @property
    def first(self) -> Array:
        """The item with the highest priority. Of equals, the lowest-numbered."""
        node = jnp.int32(0)
        for level in reversed(self.levels):
            children = row(level, node)
            places = jnp.where(children == children.max(), jnp.arange(FAN, dtype=jnp.int32), FAN)
            node = node * FAN + places.min()
        return node

    def __getitem__(self, item: Array) -> Array:
        return take(self.levels[0], (item // FAN, item % FAN))

    def set(self, item: Array, priority: Any) -> Self:
        levels = []
        for level in self.levels:
            item, place = item // FAN, item % FAN
            levels.append(put(level, (item, place), priority))
            priority = row(levels[-1], item).max()
        return self.replace(levels=tuple(levels))


class Predecessors(Struct):
    """For each state, the stored outcomes that lead to it now, as a ring of links.

    Node s is the anchor of state s's ring, and node S + i is the model's slot i.
    """

    before: Array  # [S + slots]
    after: Array  # [S + slots]
    pairs: Array  # [slots]: s · A + a of the outcome in each slot

    @classmethod
    def empty(cls, states: int, slots: int) -> Self:
        alone = jnp.arange(states + slots, dtype=jnp.int32)
        return cls(before=alone, after=alone, pairs=jnp.zeros(slots, jnp.int32))

    @property
    def states(self) -> int:
        return len(self.after) - len(self.pairs)

    def link(self, slot: Array, pair: Array, successor: Array) -> Self:
        """Record that `slot` holds a step from `pair` to `successor`, and no longer any other."""
        node = self.states + slot
        left, right = take(self.before, node), take(self.after, node)
        before, after = put(self.before, right, left), put(self.after, left, right)
        right = take(after, successor)
        return self.replace(
            before=put(put(before, node, successor), right, node),
            after=put(put(after, node, right), successor, node),
            pairs=with_row(self.pairs, slot, pair),
        )

    def fold(self, successor: Array, body: Callable[[Array, Tree], Tree], x: Tree) -> Tree:
        """x ← body(pair, x) for each pair that leads to `successor`."""

        def visit(carry: tuple[Array, Tree]) -> tuple[Array, Tree]:
            node, x = carry
            return take(self.after, node), body(take(self.pairs, node - self.states), x)

        first = take(self.after, successor), x
        return lax.while_loop(lambda c: c[0] != successor, visit, first)[1]
