"""A clear error in place of JAX's own, where reverse mode meets a loop of unknown length."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from tdl.core.struct import Tree


def forward_only(after: Tree, before: Tree = None) -> Tree:
    """`after`, which such a loop made from `before`. Reverse mode comes here first, and raises."""
    untouched = set(map(id, jax.tree.leaves(before)))

    def mark(x: Any) -> Any:
        traced = isinstance(x, jax.core.Tracer) and id(x) not in untouched
        return _identity().bind(x) if traced and jnp.issubdtype(x.dtype, jnp.floating) else x

    return jax.tree.map(mark, after)


def is_differentiated(x: Any) -> Any:
    """Whether a derivative of x is being taken."""
    return _zero(x) > 0


@jax.custom_jvp
def _zero(x: Any) -> Any:
    return jnp.zeros(())


_zero.defjvp(lambda primals, tangents: (jnp.ones(()), jnp.zeros(())))


def _refuse(cotangent: Any, x: Any) -> NoReturn:
    raise ValueError(
        "reverse mode (jax.grad) cannot pass through episodes=, work at an episode's end, "
        "planning or large ExtendedWeights, which are loops of varying length: use jax.jacfwd"
    )


@functools.cache
def _identity() -> Any:
    from jax.extend.core import Primitive  # It loads much of JAX that most programs do without.
    from jax.interpreters import ad, batching, mlir

    identity = Primitive("forward_only")
    identity.def_impl(lambda x: x)
    identity.def_abstract_eval(lambda x: x)
    mlir.register_lowering(identity, lambda context, x: [x])
    batching.defvectorized(identity)
    ad.deflinear2(identity, _refuse)
    return identity
