"""Weights that each carry a rule's own numbers, such as a step size or a second trace.

A rule changes them entry by entry, where features are active or where a trace is left. For many
sparse features the latter are kept on a list, so that neither takes a pass over all the weights.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from tdl._jax.buffers import any_run
from tdl._jax.derivatives import forward_only, is_differentiated
from tdl._jax.indexing import append, put, take
from tdl.core import Array, Record, Tree, checks
from tdl.gradients import Dense, Gradient, Sparse
from tdl.optimizers import SGD, Optimizer
from tdl.rules.lazy import CHUNK, LazyWeights
from tdl.rules.weights import DenseWeights, Weights

Change = Callable[..., Mapping[str, Any]]


class ExtendedWeights(DenseWeights):
    """`Weights` with further numbers for each weight.

    The methods take a function of one weight's `entry`, whose attributes are `w`, `z` and the names
    given to `of`. It is called on arrays of entries, so it must work elementwise.

    Attributes:
        own: The numbers that outlast episodes, by name, each like w.
        traces: Those that belong to the trajectory, as z does.
    """

    trajectory: ClassVar[tuple[str, ...]] = ("z", "traces", "peaks", "listed", "rows", "length")

    own: dict[str, Tree]
    traces: dict[str, Tree]
    # As in `LazyWeights`, or None where a pass over all the weights is the faster.
    peaks: Any = None  # one for each trace
    listed: Any = None
    rows: Any = None
    length: Any = None

    @classmethod
    def of(cls, weights: Weights, traces: tuple[str, ...] = (), **own: Any) -> Self:
        """First weights with further `traces`, which start at 0, and the first values of `own`."""
        w, names = weights.w, ["w", "z", *traces, *own]
        if isinstance(traces, str) or len(set(names)) < len(names):
            raise ValueError(f"traces must be a tuple of names, and all must differ: got {names}")

        def full(value: Any) -> Tree:
            return jax.tree.map(lambda w: jnp.full(w.shape, value, w.dtype), w)

        shared = {
            name: getattr(weights, name) for name in ("function", "optimizer_state", "residual")
        }
        new = cls(
            **shared,
            w=w,
            z=full(0),
            own={name: full(value) for name, value in own.items()},
            traces={name: full(0) for name in traces},
        )
        if not isinstance(weights, LazyWeights):
            return new
        peaks = dict.fromkeys(("z", *traces), weights.peak)
        return new.replace(
            peaks=peaks, listed=weights.listed, rows=weights.rows, length=weights.length
        )

    def total(self, x: Gradient, term: Callable[[Record, Array], Array]) -> Array:
        """Σ_i term(entry_i, x_i). The term must be 0 wherever x_i is."""
        _, entries, values = self._active(x)
        return sum(map(jnp.sum, _each(term, entries, values)), jnp.zeros(()))

    def update_active(self, x: Gradient, change: Change) -> Self:
        """Set the numbers in the dict `change(entry_i, x_i)`, which alters none where x_i is 0."""
        rows, entries, values = self._active(x)
        return self._with_entries(_changes(change, entries, values), rows)._listing(x)

    def update_eligible(self, change: Change) -> Self:
        """Set the numbers in the dict `change(entry_i)`, which alters none where traces are 0."""
        if self.listed is None:
            return self._with_entries(_changes(change, self._entries()))

        # Each chunk is read after the last is written, or XLA would copy the whole list.
        def chunk(carry: tuple[Array, Array, Self]) -> tuple[Array, Array, Self]:
            first, rows, weights = carry
            weights = weights._update_rows(change, rows, first + jnp.arange(CHUNK) < self.length)
            return (
                first + CHUNK,
                lax.dynamic_slice_in_dim(weights.rows, first + CHUNK, CHUNK),
                weights,
            )

        # A run whose list has ended changes nothing, so `vmap` need not copy it to hold it still.
        start = jnp.int32(0), self.rows[:CHUNK], self.replace(length=jnp.zeros_like(self.length))
        *_, weights = lax.while_loop(lambda c: any_run(c[0] < self.length), chunk, start)
        return forward_only(weights)

    def replace(self, **changes: Any) -> Self:
        new = super().replace(**changes)
        return new._listing(Dense(tree=new.z)) if changes.keys() & {"z", "traces"} else new

    def mark(self, gradient: Gradient, *args: Any, **named: Any) -> Self:
        return super().mark(gradient, *args, **named)._listing(gradient)

    def step(
        self, optimizer: Optimizer, alpha: Any, delta: Array, along: Gradient | None = None
    ) -> tuple[Self, Array]:
        if type(optimizer) is not SGD or along is not None or self.residual is not None:
            return super().step(optimizer, alpha, delta, along)
        moved = self.update_eligible(lambda entry: {"w": entry.w + alpha * delta * entry.z})
        return moved, jnp.asarray(alpha, float)

    def _decay(self, factor: Any) -> Self:
        return self.update_eligible(lambda entry: {"z": factor * entry.z})

    def _entries(self, rows: Array | None = None) -> dict[str, Tree]:
        """Everything by name, at some rows or at all."""
        entries = {"w": self.w, "z": self.z, **self.own, **self.traces}
        return entries if rows is None else {name: take(x, rows) for name, x in entries.items()}

    def _with_entries(self, new: dict[str, Tree], rows: Array | None = None) -> Self:
        old = self._entries()
        now = old | (
            new if rows is None else {name: put(old[name], rows, new[name]) for name in new}
        )
        own, traces = ({name: now[name] for name in part} for part in (self.own, self.traces))
        return dataclasses.replace(self, w=now["w"], z=now["z"], own=own, traces=traces)

    def _active(self, x: Gradient) -> tuple[Array | None, dict[str, Tree], Tree]:
        """The rows that x touches, or None for all, with the entries and x at those rows."""
        if isinstance(x, Dense):
            return None, self._entries(), x.tree
        rows, local = x.by_rows()
        entries = self._entries(rows)
        return rows, entries, local.dense(entries["w"])

    def _listing(self, x: Gradient) -> Self:
        """With the rows that x touches on the list."""
        if self.listed is None:
            return self
        if not isinstance(x, Sparse):
            every = jnp.indices(self.rows.shape, jnp.int32)[-1] % self.listed.shape[-1]
            length = jnp.full_like(self.length, self.listed.shape[-1])
            peaks = jax.tree.map(jnp.zeros_like, self.peaks)
            return self.replace(
                peaks=peaks, listed=jnp.ones_like(self.listed), rows=every, length=length
            )
        active, _ = x.by_rows()
        entries = self._entries(active)
        rows, length = append(self.rows, self.length, active, ~take(self.listed, active))
        # Going by the new list puts this write after that read, so XLA copies nothing.
        places = jnp.minimum(self.length + jnp.arange(len(active)), length - 1)
        listed = put(self.listed, take(rows, places), True)
        peaks = {name: abs(entries[name]).max() for name in self.peaks}
        return self.replace(peaks=peaks, listed=listed, rows=rows, length=length)

    def _update_rows(self, change: Change, rows: Array, valid: Array) -> Self:
        """Change the valid rows, and list them again unless their traces are lost in rounding."""
        entries = self._entries(rows)
        new = _changes(change, entries)
        entries |= new
        rounding = jnp.finfo(self.w.dtype).eps * jnp.minimum(abs(entries["w"]), 1)
        kept = jnp.zeros_like(valid)
        for name, peak in self.peaks.items():
            # A trace of 0 can have a derivative.
            matters = (abs(entries[name]) > peak * rounding) | is_differentiated(entries[name])
            kept |= valid & matters.reshape(CHUNK, -1).any(1)
        new |= {name: jnp.where(kept, entries[name].T, 0).T for name in self.peaks}
        targets = jnp.where(valid, rows, len(self.w))
        listed = put(self.listed, targets, kept)
        rows, length = append(self.rows, self.length, rows, kept)
        return self._with_entries(new, targets).replace(listed=listed, rows=rows, length=length)


def _each(f: Callable[..., Any], entries: dict[str, Tree], *x: Tree) -> list[Any]:
    """f(entry, *x) for each array of the weights."""
    arrays = zip(*map(jax.tree.leaves, entries.values()), strict=True)
    records = [Record(zip(entries, values, strict=True)) for values in arrays]
    return list(map(f, records, *map(jax.tree.leaves, x)))


def _changes(change: Change, entries: dict[str, Tree], *x: Tree) -> dict[str, Tree]:
    """What `change` gives, by name, each like the weights."""

    def checked(entry: Record, *x: Array) -> dict[str, Array]:
        new = checks.instance(Mapping, '{"w": ...}')("what a change returns", change(entry, *x))
        known = checks.one_of(*entry)
        return {
            known("a name in a change", name): jnp.full_like(entry.w, new[name]) for name in new
        }

    results, structure = _each(checked, entries, *x), jax.tree.structure(entries["w"])
    return {
        name: jax.tree.unflatten(structure, [new[name] for new in results]) for name in results[0]
    }
