"""A clear error in place of JAX's own, where reverse mode meets a loop of unknown length."""

from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tdl.core import Tree


def forward_only(tree: Tree) -> Tree:
    """`tree` itself. Reverse mode comes to this before the loop that made it, and raises."""
    return jax.tree.map(lambda x: _identity.bind(x) if _is_traced_float(x) else x, tree)


def _is_traced_float(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jax.numpy.issubdtype(x.dtype, jax.numpy.floating)


def _refuse(cotangent: Any, x: Any) -> NoReturn:
    raise ValueError(
        "reverse mode (jax.grad) cannot pass through episodes, whose lengths vary: use "
        "jax.jacfwd, or steps= with an agent that learns at every step, or tdl.replay"
    )


_identity = Primitive("forward_only")
_identity.def_impl(lambda x: x)
_identity.def_abstract_eval(lambda x: x)
mlir.register_lowering(_identity, lambda context, x: [x])
batching.defvectorized(_identity)
ad.deflinear2(_identity, _refuse)
