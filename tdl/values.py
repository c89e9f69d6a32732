"""Function approximators: tables and linear functions, and the contract that networks share."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from numpy.typing import ArrayLike

from tdl._jax.indexing import take
from tdl.core import Array, Spec, Struct, Tree, checks, field
from tdl.features import Active, Basis, Features, Identity
from tdl.features.base import need_states
from tdl.gradients import Dense, Gradient, Sparse


class Function(Struct):
    """A differentiable function f(obs; w) of one task, with outputs of shape `outputs`."""

    outputs: tuple[int, ...] = field(static=True)  # () for v, and (actions,) for q

    def __call__(self, w: Tree, obs: Array) -> Array:
        raise NotImplementedError

    def pullback(self, w: Tree, obs: Array, cotangent: Array) -> Gradient:
        """∇_w of cotangent · f(obs; w), where `cotangent` has the outputs' shape."""
        return Dense(tree=jax.vjp(lambda w: self(w, obs), w)[1](cotangent)[0])

    def read(self, w: Tree, obs: Array, action: Array | None) -> Array:
        """One output of f, or all of them if `action` is None."""
        return self(w, obs) if action is None else take(self(w, obs), action)

    def gradient(self, w: Tree, obs: Array, action: Array | None) -> Gradient:
        """∇_w of the one output that `read` gives."""
        chosen = jnp.ones(()) if action is None else jax.nn.one_hot(action, *self.outputs)
        return self.pullback(w, obs, chosen)


class Value(Struct):
    """A kind of function approximator, with its settings but not yet fitted to a task."""

    linear: ClassVar[bool] = False
    """Whether the function is linear in its weights."""

    def build(self, key: Array, spec: Spec, outputs: tuple[int, ...]) -> tuple[Function, Tree]:
        """The function for a task, and its first weights."""
        raise NotImplementedError


class LinearFunction(Function):
    """f(obs; w) = x(obs)ᵀw, with w of shape [features, *outputs]."""

    basis: Basis

    def __call__(self, w: Array, obs: Array) -> Array:
        x = self.basis(obs)
        if isinstance(x, Active):
            return take(w, x.indices).sum(range(x.indices.ndim))
        return jnp.tensordot(x, w, 1, precision="highest")

    def read(self, w: Array, obs: Array, action: Array | None) -> Array:
        x = self.basis(obs)
        if isinstance(x, Active) and x.indices.ndim == 0 and action is not None:
            return take(w, (x.indices, action))
        return super().read(w, obs, action)

    def pullback(self, w: Array, obs: Array, cotangent: Array) -> Gradient:
        x = self.basis(obs)
        if isinstance(x, Active):
            return Sparse(index=(x.indices,), values=cotangent)
        return Dense(tree=jnp.tensordot(x, cotangent, 0, precision="highest"))

    def gradient(self, w: Array, obs: Array, action: Array | None) -> Gradient:
        x = self.basis(obs)
        if isinstance(x, Active) and action is not None:
            return Sparse(index=(x.indices, action), values=jnp.ones(()))
        return super().gradient(w, obs, action)


class Linear(Value):
    """A linear function of features, with weights of its own for each action.

    Attributes:
        initial: The first value of every weight, or an array of shape [features] or
            [features, actions].
    """

    linear: ClassVar[bool] = True

    features: Features = field(
        kw_only=False, check=checks.instance(Features, "tdl.features.Identity()")
    )
    initial: ArrayLike = field(default=0.0, check=checks.finite)

    def build(self, key: Array, spec: Spec, outputs: tuple[int, ...]) -> tuple[Function, Array]:
        basis = self.features.build(key, spec)
        shape, initial = (basis.size, *outputs), jnp.asarray(self.initial, float)
        if initial.shape != shape[: initial.ndim]:
            raise ValueError(f"initial has shape {initial.shape}, but the weights have {shape}")
        w = jax.lax.broadcast_in_dim(initial, shape, range(initial.ndim))
        return LinearFunction(outputs=outputs, basis=basis), w


class Tabular(Linear):
    """One weight for each state, or for each state and action."""

    features: Features = field(default=Identity(), init=False, repr=False, static=True)

    def build(self, key: Array, spec: Spec, outputs: tuple[int, ...]) -> tuple[Function, Array]:
        need_states(self, spec)
        return super().build(key, spec, outputs)
