"""Optimisers that stay stable on one sample at a time (Elsayed, Vasan & Mahmood, "Streaming deep
reinforcement learning finally works"). Each belongs to one published version of that work."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from tdl.core import Array, Scalar, Tree, checks, field
from tdl.gradients import Gradient
from tdl.optimizers.base import Optimizer


class ObGD(Optimizer):
    """Overshooting-bounded gradient descent, of the 2024 version.

        M = α κ max(|δ|, 1) ‖z‖₁
        w ← w + α δ z / max(1, M)

    The norm is over all the weights. While M > 1, α cancels, and κ alone sets the step.

    Attributes:
        kappa: κ. No step moves the weights by more than 1/κ in the 1-norm.
    """

    sparse: ClassVar[bool] = True

    kappa: Scalar = field(default=2.0, check=checks.positive)

    def add_step(
        self, state: Tree, w: Tree, alpha: Any, delta: Array, z: Gradient, to: Tree
    ) -> tuple[Tree, Tree, Array]:
        norm = sum(abs(leaf).sum() for leaf in jax.tree.leaves(z.dense(w)))
        alpha = alpha / jnp.maximum(1, alpha * self.kappa * jnp.maximum(abs(delta), 1) * norm)
        return state, z.add_to(to, alpha * delta), alpha


class RunningMax(Optimizer):
    """Each weight's update over its largest recent one, as in the 2026 version.

        m ← max(β m, |δ z|)
        w ← w + α δ z / (m + 10⁻⁸)

    No step moves a weight by more than α. m starts at 0 and outlasts episodes.

    Attributes:
        beta: β, at which a past maximum fades.
    """

    beta: Scalar = field(default=0.99995, check=checks.fraction)

    def init(self, w: Tree) -> Tree:
        return jax.tree.map(jnp.zeros_like, w)

    def add_step(
        self, state: Tree, w: Tree, alpha: Any, delta: Array, z: Gradient, to: Tree
    ) -> tuple[Tree, Tree, Array]:
        update = jax.tree.map(lambda z: delta * z, z.dense(w))
        peak = jax.tree.map(lambda m, u: jnp.maximum(self.beta * m, abs(u)), state, update)
        to = jax.tree.map(lambda x, u, m: x + alpha * u / (m + 1e-8), to, update, peak)
        return peak, to, jnp.asarray(alpha, float)
