"""Weights and a trace over many sparse features, at a cost that follows the recently active ones.

Decaying the trace and stepping along it treat all features alike, so two scalars record both:

    z_i = scale · y_i        w_i = u_i + (gain − stamp_i) · y_i

A feature is brought up to date when it is marked. Once `scale` has drifted far enough to cost
precision, so are all the features on a list of those whose trace still matters.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import lax

from tdl import traces
from tdl._jax.indexing import append, put, take
from tdl.core import Array, Tree
from tdl.core.sums import Residual
from tdl.features import Active
from tdl.gradients import Dense, Gradient, add, shaped_like
from tdl.optimizers import SGD, Optimizer
from tdl.optimizers.base import compensated_step
from tdl.rules.weights import Point, Weights
from tdl.values import Function, LinearFunction

DRIFT = 64
"""How far `scale` may go from 1. Rounding errors in a step grow by up to this factor."""
CHUNK = 16


def pays(function: Function, optimizer: Optimizer, obs: Array) -> bool:
    """Whether the lazy form applies, and is faster than a pass over all the weights."""
    if type(optimizer) is not SGD or not isinstance(function, LinearFunction):
        return False
    if (size := function.basis.size * (function.outputs or (1,))[0]) < 2048:
        return False
    x = jax.eval_shape(lambda basis: basis(obs), function.basis)
    return isinstance(x, Active) and size >= 2048 + 256 * x.indices.size


class LazyWeights(Weights):
    """`Weights` for plain SGD on sparse features, with the same results to rounding."""

    trajectory: ClassVar[tuple[str, ...]] = ("y", "scale", "peak", "listed", "rows", "length")
    optimizer_state: ClassVar[tuple[()]] = ()

    function: LinearFunction
    u: Array  # [features, *outputs]
    y: Array  # like u; 0 in each row that is not listed
    stamp: Array  # [features]: the gain when each row was last brought up to date
    scale: Array
    gain: Array  # Σ α δ · scale
    peak: Array  # the largest trace that the latest mark left
    listed: Array  # [features] booleans
    rows: Array  # [features + CHUNK], of which the first `length` are the list
    length: Array
    residual: Residual | None = None  # of u

    @classmethod
    def of(cls, function: Any, w: Array, residual: Residual | None) -> Self:
        zero = jnp.zeros(())
        return cls(
            function=function,
            u=w,
            y=jnp.zeros_like(w),
            stamp=jnp.zeros(len(w)),
            scale=jnp.ones(()),
            gain=zero,
            peak=zero,
            listed=jnp.zeros(len(w), bool),
            rows=jnp.zeros(len(w) + CHUNK, jnp.int32),
            length=jnp.int32(0),
            residual=residual,
        )

    @property
    def w(self) -> Array:
        return self._paid(self._owed).u

    @property
    def z(self) -> Array:
        return _spread(self.scale, self.y) * self.y

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. It takes `w` and `z`, as dense weights do."""
        if jax.tree.leaves(changes.pop("optimizer_state", ())):
            raise ValueError("these weights are for plain SGD, which has no optimizer_state")
        new = {
            name: shaped_like(name, changes.pop(name), self.u) for name in "wz" if name in changes
        }
        weights = self.settled() if new else self
        if "w" in new:
            changes = {
                "u": new["w"],
                "residual": self.residual and self.residual.cleared(),
            } | changes
        if "z" in new:
            weights = weights._with_trace(new["z"])
        return dataclasses.replace(weights, **changes)

    def read(self, at: Point) -> Array:
        rows = self.function.basis(at.obs).indices  # type: ignore[union-attr]
        values = self._rows(rows)[0].sum(range(rows.ndim))
        return values if at.action is None else take(values, at.action)

    def gradient(self, at: Point) -> Gradient:
        return self.function.gradient(self.u, *at)

    def mark(
        self, gradient: Any, kind: Callable[..., Tree] = traces.accumulating, *args: Any
    ) -> Self:
        if isinstance(gradient, Dense):
            return self.replace(z=kind(self.z, gradient, *args))
        # The trace's own rule, applied to a copy of the active rows.
        rows, local = gradient.by_rows()
        w, residual, y = self._rows(rows)
        z = kind(self.scale * y, local, *args)
        new = ~take(self.listed, rows)
        marked = self._with_rows(rows, w, residual, z / self.scale, self.gain, True)
        return marked._appended(rows, new, self.length).replace(peak=abs(z).max())

    def step(
        self, optimizer: Optimizer, alpha: Any, delta: Array, along: Gradient | None = None
    ) -> tuple[Self, Array]:
        if type(optimizer) is not SGD:  # A state can go on under another agent than began it.
            paid, direction = self.settled(), Dense(tree=self.z) if along is None else along
            _, u, residual, used = compensated_step(
                optimizer, (), paid.u, paid.residual, alpha, delta, direction
            )
            return paid.replace(u=u, residual=residual), used
        if along is None:
            moved = self.replace(gain=self.gain + alpha * delta * self.scale)
        else:
            u, residual = add(self.u, self.residual, alpha * delta, along)
            moved = self.replace(u=u, residual=residual)
        return moved, jnp.asarray(alpha, float)

    def _decay(self, factor: Any) -> Self:
        scale = factor * self.scale
        return _rebase(self.replace(scale=scale), (scale < 1 / DRIFT) | (scale > DRIFT))

    def settled(self) -> Self:
        """The same weights and trace, with u = w, so that the trace can be swapped for another."""
        paid = self._paid(self._owed)
        return paid.replace(stamp=jnp.zeros_like(self.stamp), gain=jnp.zeros_like(self.gain))

    @property
    def _owed(self) -> Array:
        return _spread(self.gain, self.stamp) - self.stamp

    def _with_trace(self, z: Array) -> Self:
        """Settled weights, with another trace."""
        if self.scale.ndim:
            return jax.vmap(type(self)._with_trace)(self, z)
        listed = (z != 0).reshape(len(z), -1).any(1)
        new = self.replace(y=z, scale=jnp.ones_like(self.scale), peak=abs(z).max(), listed=listed)
        return new._appended(jnp.arange(len(z)), listed, jnp.int32(0))

    def _paid(self, owed: Array) -> Self:
        """With owed_i · y_i added to each u_i."""
        u, residual = _current(self.u, self.residual, self.y, owed)
        return self.replace(u=u, residual=residual)

    def _rows(self, rows: Array) -> tuple[Array, Residual | None, Array]:
        """w, its residual and y at some rows."""
        y, u, residual = jax.tree.map(lambda x: take(x, rows), (self.y, self.u, self.residual))
        return *_current(u, residual, y, self.gain - take(self.stamp, rows)), y

    def _with_rows(
        self, rows: Array, u: Array, residual: Residual | None, y: Array, stamp: Any, listed: Any
    ) -> Self:
        """With some rows set. Those past the end are skipped."""

        def write(name: str, values: Tree) -> Tree:
            return jax.tree.map(lambda x, new: put(x, rows, new), getattr(self, name), values)

        new = {"u": u, "residual": residual, "y": y, "stamp": stamp, "listed": listed}
        return self.replace(**{name: write(name, values) for name, values in new.items()})

    def _appended(self, rows: Array, chosen: Array, length: Array) -> Self:
        """With the chosen rows on the list, after its first `length`."""
        rows, length = append(self.rows, length, rows, chosen)
        return self.replace(rows=rows, length=length)

    def _restarted(self, due: Array) -> Self:
        return self.replace(scale=jnp.where(due, 1, self.scale), gain=jnp.where(due, 0, self.gain))


def _current(
    u: Array, residual: Residual | None, y: Array, owed: Array
) -> tuple[Array, Residual | None]:
    return add(u, residual, owed.reshape(owed.shape + (1,) * (y.ndim - owed.ndim)), Dense(tree=y))


def _spread(x: Array, over: Array) -> Array:
    """A scalar, ready to broadcast. In a batch of states it has the leading axes of `over`."""
    return jnp.expand_dims(x, range(x.ndim, over.ndim)) if x.ndim else x


def _rebase_all(weights: Any, due: Array) -> Any:
    """If it is `due`, fold `scale` and `gain` into every row. The list stays as it is."""
    weights = weights._paid(jnp.where(due, weights.gain - weights.stamp, 0))
    y, stamp = jnp.where(due, weights.scale, 1) * weights.y, jnp.where(due, 0, weights.stamp)
    return weights.replace(y=y, stamp=stamp)._restarted(due)


@jax.custom_batching.custom_vmap
def _rebase_listed(weights: LazyWeights, due: Array) -> LazyWeights:
    """`_rebase_all` on the listed rows alone, dropping those whose trace is lost in rounding."""
    total, rounding = (
        jnp.where(due, weights.length, 0),
        weights.peak * jnp.finfo(weights.u.dtype).eps,
    )

    def chunk(number: Array, weights: LazyWeights) -> LazyWeights:
        valid = number * CHUNK + jnp.arange(CHUNK) < total
        rows = lax.dynamic_slice_in_dim(weights.rows, number * CHUNK, CHUNK)
        w, residual, y = weights._rows(rows)
        z = weights.scale * y
        # Beside a weight near 0 even a faint trace counts: greedy choices can hang on it.
        matters = abs(z) > rounding * jnp.minimum(abs(w), 1)
        kept = valid & matters.reshape(CHUNK, -1).any(1)
        targets = jnp.where(valid, rows, len(weights.u))
        weights = weights._with_rows(targets, w, residual, jnp.where(matters, z, 0), 0, kept)
        return weights._appended(rows, kept, weights.length)

    weights = weights.replace(length=weights.length - total)
    return lax.fori_loop(0, (total + CHUNK - 1) // CHUNK, chunk, weights)._restarted(due)


@jax.custom_jvp
def _rebase(weights: Any, due: Array) -> Any:
    return _rebase_listed(weights, due)


# A trace of 0 can have a derivative, and under vmap some run's list is nearly always due, so
# both take the plain pass over all the rows.
_rebase.defjvp(lambda primals, tangents: jax.jvp(_rebase_all, primals, tangents))


@_rebase_listed.def_vmap
def _(size: int, batched: list[Any], weights: LazyWeights, due: Array) -> tuple[Any, Any]:
    axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(batched))
    names = ("u", "residual", "y", "stamp", "scale", "gain")
    changed = {name: jax.tree.map(lambda _: True, getattr(weights, name)) for name in names}

    def numbers(weights: LazyWeights, due: Array) -> dict[str, Array]:
        rebased = _rebase_all(weights, due)
        return {name: getattr(rebased, name) for name in changed}

    return weights.replace(**jax.vmap(numbers, axes)(weights, due)), batched[0].replace(**changed)
