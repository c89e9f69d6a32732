"""Maxima and minima that keep NaN at any size.

On a CPU, XLA hands a reduction of 4,096 elements or more to YNNPACK, with the elementwise
operations that feed it, and there a maximum ignores NaN. The runs of a `vmap` count together, so
one run's result would depend on how many others there are. The option that turns YNNPACK off would
change every large sum as well, and cannot be set from inside a user's `jit`.
"""

import functools
import math
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jaxlib
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")

LEAST_SIZE = 4096
SHORT_ROW = 8
"""Up to this length, XLA's own loop over each row is the faster way round."""
FIXED_IN = (0, 12, 2)
_PRIMITIVES = {p.name: p for p in (lax.reduce_max_p, lax.reduce_min_p, lax.max_p, lax.min_p)}


def keeping_nan(function: Callable[..., T]) -> Callable[..., T]:
    """`function` of pytrees of arrays, with its maxima and minima safe under any transformation.

    Smaller ones compile just as before. Call it under a `jit`, since it traces at every call.
    """
    if jaxlib.version.__version_info__ >= FIXED_IN:
        return function

    @functools.wraps(function)
    def call(*args: Any) -> T:
        closed, shapes = jax.make_jaxpr(lambda: function(*args), return_shape=True)()
        results = jax.core.eval_jaxpr(_guarded(closed.jaxpr), closed.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


_copies: MutableMapping[Any, Any] = weakref.WeakKeyDictionary()
"""So that JAX still lowers a function only once, however often it is called. None if unchanged."""


def _guarded(x: Any) -> Any:
    """A jaxpr or an equation's parameter, with `_extreme_p` at any depth. Itself if it has none."""
    if type(x) in (tuple, list):
        items = list(map(_guarded, x))
        return x if _same(items, x) else type(x)(items)
    if not isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return x
    if x not in _copies:
        if isinstance(x, core.Jaxpr):
            equations = list(map(_guarded_equation, x.eqns))
            _copies[x] = None if _same(equations, x.eqns) else x.replace(eqns=equations)
        else:
            inner = _guarded(x.jaxpr)
            _copies[x] = None if inner is x.jaxpr else x.replace(jaxpr=inner)
    return _copies[x] or x


def _guarded_equation(eqn: Any) -> Any:
    if (name := eqn.primitive.name) in _PRIMITIVES:
        if jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
            return eqn.replace(primitive=_extreme_p, params=eqn.params | {"name": name})
        return eqn
    params = {key: _guarded(x) for key, x in eqn.params.items()}
    return eqn if _same([*params.values()], [*eqn.params.values()]) else eqn.replace(params=params)


def _same(xs: Sequence[Any], ys: Sequence[Any]) -> bool:
    return all(x is y for x, y in zip(xs, ys, strict=True))


def _plain(*xs: Any, name: str, **params: Any) -> Any:
    return _PRIMITIVES[name].bind(*xs, **params)


def _safe(*xs: Any, name: str, **params: Any) -> Any:
    result, x = _plain(*xs, name=name, **params), xs[0]
    if len(xs) == 2:
        return jnp.where(jnp.isnan(x), x, jnp.where(jnp.isnan(xs[1]), xs[1], result))
    if math.prod(x.shape[d] for d in params["axes"]) > SHORT_ROW:
        return jnp.where(jnp.isnan(abs(x).sum(params["axes"])), jnp.nan, result)
    first, pick = (-jnp.inf, lax.max) if name == "reduce_max" else (jnp.inf, lax.min)
    # YNNPACK takes only a reduction whose function is one operation.
    return lax.reduce(
        x, jnp.array(first, x.dtype), lambda a, b: lax.select(a != a, a, pick(a, b)), params["axes"]
    )


def _lower(context: Any, *xs: Any, **params: Any) -> Any:
    """Only here is the size known, after every `vmap`."""
    large = max(x.size for x in context.avals_in) >= LEAST_SIZE
    for_xla = context.module_context.lowering_parameters.override_lowering_rules is None
    function = _safe if large and for_xla else _plain  # A fused kernel needs no guard.
    return mlir.lower_fun(function, multiple_results=False)(context, *xs, **params)


def _batch(xs: Sequence[Any], mapped: Sequence[int | None], **params: Any) -> tuple[Any, int]:
    return keeping_nan(jax.vmap(functools.partial(_plain, **params), tuple(mapped)))(*xs), 0


def _jvp(xs: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    rule = ad.primitive_jvps[_PRIMITIVES[params["name"]]]
    _, tangent = rule(xs, tangents, **{key: x for key, x in params.items() if key != "name"})
    return _extreme_p.bind(*xs, **params), tangent


def _abstract(*avals: Any, name: str, **params: Any) -> Any:
    return _PRIMITIVES[name].abstract_eval(*avals, **params)


_extreme_p = core.Primitive("extreme")
_extreme_p.def_impl(_safe)
_extreme_p.def_effectful_abstract_eval(_abstract)
ad.primitive_jvps[_extreme_p] = _jvp
batching.primitive_batchers[_extreme_p] = _batch
mlir.register_lowering(_extreme_p, mlir.lower_fun(_plain, multiple_results=False))
mlir.register_lowering(_extreme_p, _lower, platform="cpu")
