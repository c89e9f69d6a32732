"""The step-weighted return: the mean, over a row's steps, of the return of each step's episode.

A mean over the episodes that end leaves out the one that the horizon cuts, and so favours an agent
that gets stuck. Here that episode counts for its steps, with the return that it has so far.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from tdl.core import Array
from tdl.core.sums import Sum

OPEN = "open episodes"
"""The entry of a run's table that holds each row's `Open`, until the run ends."""


class Open(NamedTuple):
    """What a row needs from later rows, and gives to earlier ones."""

    share: Array  # of its steps, in an episode that outlasts it; −1 stands for all
    first: Array  # the return of the first episode that ended in it


class Ended(NamedTuple):
    """The totals of the episodes that have ended in the current row."""

    weighted: Sum  # Σ return × steps within this row
    first: Array

    @classmethod
    def zero(cls, shape: tuple[int, ...]) -> "Ended":
        return cls(Sum.zero(shape), jnp.zeros(shape))

    def add(self, total: Array, length: Array, steps: Array) -> "Ended":
        """With an episode of this return and length, which ends after the row's first `steps`."""
        weighted = self.weighted.add(total * jnp.minimum(length, steps))
        return Ended(weighted, jnp.where(length >= steps, total, self.first))

    def close(self, length: Array, steps: Array, diverged: Array) -> tuple[Array, Open]:
        """The row's mean as far as it is known, with an episode of this `length` still open."""
        share = jnp.where((length >= steps) & ~diverged, -1, length / steps)
        return self.weighted.total / steps, Open(share, jnp.where(diverged, -jnp.inf, self.first))


def owed(rows: Open, so_far: Array) -> Array:
    """What each row's mean lacks, given the last episode's return so far. [rows, ...]."""

    def back(later: Array, row: Open) -> tuple[Array, Array]:
        due = jnp.where(row.share == 0, 0, abs(row.share) * later)
        return jnp.where(row.share < 0, later, row.first), due

    return lax.scan(back, so_far, rows, reverse=True)[1]
