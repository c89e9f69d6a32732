"""Making jaxprs, and the questions about them that must be answered before they are lowered."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any] = ()) -> tuple[Any, list]:
    """A jaxpr with no constants, and what `function` closes over, which it takes first."""
    from jax.extend.core import Jaxpr  # It loads much of JAX that most programs do without.

    closed = jax.make_jaxpr(function)(*avals)
    old = closed.jaxpr
    names = old.debug_info.with_unknown_names()
    jaxpr = Jaxpr([], [*old.constvars, *old.invars], old.outvars, old.eqns, old.effects, names)
    return jaxpr, list(closed.consts)


def as_function(jaxpr: Any) -> Callable[..., list]:
    return lambda *args: jax.core.eval_jaxpr(jaxpr, [], *args)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    from jax.extend.core import subjaxprs

    stack, seen = [jaxpr], set()
    while stack:
        if (top := stack.pop()) not in seen:
            seen.add(top)
            yield from top.eqns
            stack += subjaxprs(top)


def has_loop(jaxpr: Any) -> bool:
    return any(eqn.primitive.name in ("scan", "while") for eqn in equations(jaxpr))


def reached(jaxpr: Any, flags: Sequence[bool]) -> list[bool]:
    """For each result, whether it can depend on a flagged argument."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    flagged = {id(var) for var, flag in zip(jaxpr.invars, flags, strict=True) if flag}
    for eqn in jaxpr.eqns:
        if any(ins := [id(x) in flagged for x in eqn.invars]):
            outs = zip(eqn.outvars, _reached_by(eqn, ins), strict=True)
            flagged.update(id(var) for var, flag in outs if flag)
    return [id(x) in flagged for x in jaxpr.outvars]


def _reached_by(eqn: Any, ins: list[bool]) -> list[bool]:
    params, everything = eqn.params, [True] * len(eqn.outvars)
    match eqn.primitive.name:
        case "jit" | "remat" | "remat2" | "checkpoint" | "fused":
            return reached(params["jaxpr"], ins)
        case "cond" if not ins[0]:
            branches = (reached(branch, ins[1:]) for branch in params["branches"])
            return list(map(any, zip(*branches, strict=True)))
        case "scan":
            return _reached_in_loop(params["jaxpr"], ins, *scan_counts(params))
        case "while":
            i, j = params["cond_nconsts"], params["body_nconsts"]
            carry = _reached_in_loop(params["body_jaxpr"], ins[i:], j, len(everything))
            return everything if any(reached(params["cond_jaxpr"], ins[:i] + carry)) else carry
    return everything


def _reached_in_loop(body: Any, ins: list[bool], first: int, carried: int) -> list[bool]:
    while True:
        outs, old = reached(body, ins), ins[first : first + carried]
        new = [x or y for x, y in zip(old, outs, strict=False)]
        if new == old:
            return old + outs[carried:]
        ins = ins[:first] + new + ins[first + carried :]


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)
