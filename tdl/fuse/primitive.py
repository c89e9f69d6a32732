"""The JAX primitive that applies a jaxpr to each cell of a grid, and how transformations treat it.

Its parameters are:

- `jaxpr`, the program of one cell;
- `grid`, an `Axis` for each `vmap` that it has been through, outermost first;
- `plain`, the same operation in ordinary JAX. It has been through the same transformations in the
  same order, which matters to custom rules. It runs wherever a kernel does not;
- `engine`, "auto" or "fused".
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src import checkify
from jax.extend import core
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from tdl.fuse import jaxprs
from tdl.fuse.choice import SHARDED
from tdl.fuse.ir.graph import Unsupported

Flat = Callable[..., Sequence[Any]]

fused_p = core.Primitive("fused")
fused_p.multiple_results = True


class Axis(NamedTuple):
    """A dimension of the grid. Arrays that have it hold it before the dimensions of a cell."""

    size: int
    operands: tuple[bool, ...]  # for each operand, whether it has this dimension
    results: tuple[bool, ...]


@fused_p.def_abstract_eval
def _abstract(*avals: Any, jaxpr: Any, grid: Sequence[Axis], **_: Any) -> list[Any]:
    results = [x.aval for x in jaxpr.outvars]
    for axis in reversed(grid):
        pairs = zip(results, axis.results, strict=True)
        results = [core.unmapped_aval(axis.size, 0, x) if has else x for x, has in pairs]
    return results


@fused_p.def_impl
def _eagerly(*args: Any, **params: Any) -> Sequence[Any]:
    if any(jax.config.values[f"jax_{x}"] for x in ("disable_jit", "debug_nans", "debug_infs")):
        return params["plain"](*args)  # JAX wants to see each operation.
    return jax.jit(functools.partial(fused_p.bind, **params))(*args)


def _batch(
    data: Any,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    jaxpr: Any,
    grid: Sequence[Axis],
    plain: Flat,
    engine: str,
) -> tuple[Sequence[Any], list[int | None]]:
    ins = tuple(d is not None for d in dims)
    if not any(ins):
        results = fused_p.bind(*args, jaxpr=jaxpr, grid=grid, plain=plain, engine=engine)
        return results, [None] * len(results)
    args = [x if d is None else jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True)]
    mapped = jax.vmap(plain, tuple(_dims(ins)), spmd_axis_name=data.spmd_name)
    sharded = data.spmd_name or data.explicit_mesh_axis
    if sharded and engine == "fused":
        raise Unsupported(SHARDED)
    if sharded or data.size == 0:
        return mapped(*args), [0] * len(jaxpr.outvars)
    outs = tuple(jaxprs.reached(jaxpr, ins))

    def batched(*args: Any) -> list[Any]:
        return [x if has else x[0] for x, has in zip(mapped(*args), outs, strict=True)]

    grid = (Axis(data.size, ins, outs), *grid)
    return fused_p.bind(*args, jaxpr=jaxpr, grid=grid, plain=batched, engine=engine), _dims(outs)


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    jaxpr: Any,
    grid: Sequence[Axis],
    plain: Flat,
    engine: str,
) -> tuple[Sequence[Any], list[Any]]:
    """The cell's own derivative, on the same grid. A tangent has the dimensions of its primal."""
    ins = [not isinstance(t, ad.Zero) and t.dtype != jax.float0 for t in tangents]
    args, n = [*primals, *_where(ins, tangents)], len(jaxpr.outvars)
    outs = [False] * n

    def forward(function: Flat, *args: Any) -> list[Any]:
        xs, ts = args[: len(ins)], args[len(ins) :]
        ys, ts = jax.jvp(lambda *new: function(*_merge(ins, new, xs)), _where(ins, xs), list(ts))
        return [*ys, *_where(outs, ts)]

    def cell(*args: Any) -> list[Any]:
        return _note_tangents(jaxprs.as_function(jaxpr)(*args), outs)

    avals = [x.aval for x in jaxpr.invars]
    avals += [x.to_tangent_aval() for x in _where(ins, avals)]
    derivative, constants = jaxprs.trace(functools.partial(forward, cell), avals)

    def plain_derivative(*args: Any) -> list[Any]:
        return forward(plain, *args[len(constants) :])

    shared = (False,) * len(constants)
    grid = tuple(
        Axis(size, (*shared, *xs, *_where(ins, xs)), (*ys, *_where(outs, ys)))
        for size, xs, ys in grid
    )
    if derivative.effects:
        results = forward(plain, *args)
    else:
        params = {"jaxpr": derivative, "grid": grid, "plain": plain_derivative, "engine": engine}
        results = fused_p.bind(*constants, *args, **params)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results[:n]]
    return results[:n], _merge(outs, results[n:], zeros)


def _note_tangents(xs: Sequence[Any], flags: list[bool]) -> list[Any]:
    """`xs`. Under `jvp`, sets the flags of those whose tangents are not known to be zero."""

    def rule(primals: Any, tangents: Any) -> Any:
        zero = jax.custom_derivatives.SymbolicZero
        flags[:] = [not isinstance(t, zero) and t.dtype != jax.float0 for t in tangents]
        return list(primals), list(tangents)

    identity: Any = jax.custom_jvp(lambda *xs: list(xs))
    identity.defjvp(rule, symbolic_zeros=True)
    return identity(*xs)


# Reverse mode splits a derivative into a known and a linear part, and transposes that. It is left
# to ordinary JAX, so it works, and fails, exactly where JAX's does.


def _split(trace: Any, *tracers: Any, **params: Any) -> Sequence[Any]:
    if all(x.is_known() for x in map(trace.to_jaxpr_tracer, tracers)):
        return trace.default_process_primitive(fused_p, tracers, params)
    with core.set_current_trace(trace):
        return params["plain"](*tracers)


def _split_for_remat(saveable: Any, unknown: Sequence[bool], present: Any, eqn: Any) -> Any:
    call = _as_jit(eqn.params["plain"], [x.aval for x in eqn.invars])
    eqn = eqn.replace(primitive=call.primitive, params=call.params)
    return pe.partial_eval_jaxpr_custom_rules[call.primitive](saveable, unknown, present, eqn)


def _transpose(cotangents: Sequence[Any], *args: Any, plain: Flat, **_: Any) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, args))
    likes = [x.aval for x in _where(linear, args)]
    transposed = jax.linear_transpose(lambda *xs: list(plain(*_merge(linear, xs, args))), *likes)
    results = transposed(list(map(ad.instantiate_zeros, cotangents)))
    return _merge(linear, results, [None] * len(args))


def _drop_unused(outs: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # From 0.12, JAX first says which mutable arrays are live.
    if not any(outs):
        return [False] * len(eqn.invars), None
    jaxpr, ins = pe.dce_jaxpr(eqn.params["jaxpr"], outs)
    avals, whole = [x.aval for x in eqn.invars], eqn.params["plain"]

    def plain(*args: Any) -> list[Any]:
        zeros = [
            None if used else ad.zeros_like_aval(x) for used, x in zip(ins, avals, strict=True)
        ]
        return _where(outs, whole(*_merge(ins, args, zeros)))

    grid = tuple(
        Axis(size, tuple(_where(ins, xs)), tuple(_where(outs, ys)))
        for size, xs, ys in eqn.params["grid"]
    )
    params = eqn.params | {"jaxpr": jaxpr, "grid": grid, "plain": plain}
    invars, outvars = _where(ins, eqn.invars), _where(outs, eqn.outvars)
    return ins, eqn.replace(invars=invars, outvars=outvars, params=params)


def _check(*args: Any, jaxpr: Any, plain: Flat, **_: Any) -> Any:
    """`checkify` must see the operations, or it would pass over them in silence."""
    call = _as_jit(plain, [jax.typeof(x) for x in args[len(args) - len(jaxpr.invars) :]])
    return checkify.error_checks[call.primitive](*args, **call.params)


def _as_jit(plain: Flat, avals: Sequence[Any]) -> Any:
    """An equation that calls `plain`, so that the rules of `jit` can stand in for ours."""
    (call,) = jaxprs.trace(jax.jit(plain), avals)[0].eqns
    return call


batching.fancy_primitive_batchers[fused_p] = _batch
ad.primitive_jvps[fused_p] = _jvp
ad.primitive_transposes[fused_p] = _transpose
pe.custom_partial_eval_rules[fused_p] = _split
pe.partial_eval_jaxpr_custom_rules[fused_p] = _split_for_remat
pe.dce_rules[fused_p] = _drop_unused
checkify.error_checks[fused_p] = _check


def _dims(flags: Iterable[bool]) -> list[int | None]:
    return [0 if flag else None for flag in flags]


def _where(flags: Iterable[bool], xs: Iterable[Any]) -> list[Any]:
    return list(itertools.compress(xs, flags))


def _merge(flags: Iterable[bool], new: Iterable[Any], old: Iterable[Any]) -> list[Any]:
    """`old`, with its flagged items taken from `new` in turn."""
    rest = iter(new)
    return [next(rest) if flag else x for flag, x in zip(flags, old, strict=True)]
