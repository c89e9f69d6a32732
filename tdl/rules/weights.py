"""Weights and their trace, behind the four verbs that learning rules use."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, cast

import jax
import jax.numpy as jnp

from tdl import traces
from tdl.core import Array, Spec, Struct, Tree
from tdl.core.sums import Residual
from tdl.gradients import Dense, Gradient, shaped_like
from tdl.optimizers import Optimizer
from tdl.optimizers.base import compensated_step
from tdl.rules import lazy
from tdl.values import Function, Value


class Point(NamedTuple):
    """Where an estimate is made: at a state, or at a state and an action."""

    obs: Array
    action: Array | None = None


class Weights(Struct):
    """What one function approximator has learned. Rules `read`, `mark`, `step` and `decay` it."""

    trajectory: ClassVar[tuple[str, ...]] = ("z",)

    function: Function
    w: Tree
    z: Tree  # like w and already decayed, or None for a rule with no trace
    optimizer_state: Tree
    residual: Residual | None = None  # of w

    @classmethod
    def init(
        cls,
        key: Array,
        spec: Spec,
        value: Value,
        optimizer: Optimizer,
        outputs: tuple[int, ...] = (),
        *,
        trace: bool,
        alpha: Any = None,
    ) -> Self:
        """The first weights. For many sparse features, their stand-in `tdl.rules.lazy.LazyWeights`.

        `alpha` is the step size that they will learn by, as a number or a schedule.
        """
        function, w = value.build(key, spec, outputs)
        residual = Residual.of(w, alpha)
        if trace and lazy.pays(function, optimizer, spec.blank_obs()):
            return cast(Self, lazy.LazyWeights.of(function, w, residual))
        z = jax.tree.map(jnp.zeros_like, w) if trace else None
        return cls(
            function=function, w=w, z=z, optimizer_state=optimizer.init(w), residual=residual
        )

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. A new `w` or `z` must be shaped like the weights."""
        like = changes.get("w", self.w) if "function" in changes else self.w
        if "w" in changes:
            like = changes["w"] = shaped_like("w", changes["w"], like)
            changes.setdefault("residual", self.residual and Residual(lost=like).cleared())
        if changes.get("z") is not None:
            changes["z"] = shaped_like("z", changes["z"], like)
        return super().replace(**changes)

    def read(self, at: Point) -> Array:
        """The estimate at a point. With no action, that of action values is the vector q(s, ·)."""
        return self.function.read(self.w, *at)

    def gradient(self, at: Point) -> Gradient:
        """∇_w of the estimate at a point."""
        return self.function.gradient(self.w, *at)

    def mark(
        self, gradient: Gradient, kind: Callable[..., Tree] = traces.accumulating, *args: Any
    ) -> Self:
        """Enter a visit into the trace, in one of the ways of `tdl.traces`."""
        return super().replace(z=kind(self.z, gradient, *args))

    def step(
        self, optimizer: Optimizer, alpha: Any, delta: Array, along: Gradient | None = None
    ) -> tuple[Self, Array]:
        """w ← w + α δ z, or with `along` in place of z. Also returns the step size used."""
        direction = Dense(tree=self.z) if along is None else along
        state, w, residual, used = compensated_step(
            optimizer, self.optimizer_state, self.w, self.residual, alpha, delta, direction
        )
        return super().replace(w=w, optimizer_state=state, residual=residual), used

    def decay(self, factor: Any) -> Self:
        """z ← factor · z."""
        return super().replace(z=jax.tree.map(lambda z: factor * z, self.z))
