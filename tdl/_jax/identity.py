"""What a traced program computes, as a hash.

Each value is hashed by its operation and the hashes of its operands. So names, comments, dead code,
unused arguments, the order of independent lines and the division into functions make no difference.
"""

import hashlib
import os
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tdl.fuse.jaxprs import scan_counts

_LIBRARIES = (f"{Path(jax.__file__).parents[1]}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")


class Identity(NamedTuple):
    digest: str
    """Equal for programs that give equal results, also in another process."""
    extras: tuple[Hashable, ...]
    """What else must be equal for one to run in the other's place, such as what it prints."""
    reusable: bool
    """False if the program holds a tracer or a mutable array, and so belongs to one call."""
    calls_python: bool
    """Whether its results depend on a callback, whose code no hash can see."""
    varies_in_batches: bool
    """Whether it has keys of the generator "rbg", which under `vmap` draws a batch by its first."""


class Contents(NamedTuple):
    """What a trace holds that JAX may have taken from a cache."""

    constants: list[Any]
    users_blocks: list[Any]  # the jaxprs of functions that are no installed library's


def identify(traced: Any) -> tuple[Identity, Contents]:
    """The identity of `jax.jit(f).trace(...)`, and its contents. Arguments count by path."""
    paths = [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(traced.args_info)]
    hasher, jaxpr = _Hasher(), traced.jaxpr
    # Tracers that a function closes over come before its arguments.
    hasher.reusable = (captured := len(jaxpr.in_avals) - len(paths)) == 0
    names = zip(["captured"] * captured + paths, jaxpr.in_avals, strict=True)
    results = hasher.block(jaxpr, [f"{name} {aval}" for name, aval in names], 0)
    digest = hashlib.sha256(repr((results, hasher.effects)).encode()).hexdigest()
    identity = Identity(
        digest, tuple(hasher.extras), hasher.reusable, hasher.calls_python, hasher.varies_in_batches
    )
    return identity, hasher.contents


class _Hasher:
    def __init__(self) -> None:
        from jax.extend import core  # It loads much of JAX that most programs do without.

        self.literal: Any = core.Literal
        self.effects: list[str] = []
        self.extras: list[Hashable] = []
        self.contents = Contents([], [])
        self.reusable, self.calls_python, self.varies_in_batches = True, False, False

    def block(self, closed: Any, args: Sequence[str], depth: int) -> list[str]:
        """The hashes of a jaxpr's results. Arguments beyond `args` count by their position."""
        jaxpr = getattr(closed, "jaxpr", closed)
        if _is_users(jaxpr):
            self.contents.users_blocks.append(jaxpr)
        known = {var: f"{depth}.{i} {var.aval}" for i, var in enumerate(jaxpr.invars[len(args) :])}
        known.update(zip(jaxpr.invars, args, strict=False))
        constants = map(self.constant, getattr(closed, "consts", ()))
        known.update(zip(jaxpr.constvars, constants, strict=True))

        def read(x: Any) -> str:
            return self.constant(x.val, x.aval.dtype) if isinstance(x, self.literal) else known[x]

        for eqn in jaxpr.eqns:
            results = self.equation(eqn, list(map(read, eqn.invars)), depth)
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, eqn: Any, args: list[str], depth: int) -> list[str]:
        name, params = eqn.primitive.name, eqn.params
        if name == "jit":
            return self.block(params["jaxpr"], args, depth)
        self.calls_python |= name.endswith("callback") and bool(eqn.outvars)
        self.varies_in_batches |= name == "random_bits" and "rbg" in str(eqn.invars[0].aval)
        text = repr((name, self.operands(name, params, args, depth + 1)))
        value = hashlib.sha256(text.encode()).hexdigest()
        if eqn.effects:
            self.extras.append(value)
            if not all("Debug" in type(effect).__name__ for effect in eqn.effects):
                self.effects.append(value)
        return [f"{value}.{i}" for i in range(len(eqn.outvars))]

    def operands(self, name: str, params: dict[str, Any], args: list[str], depth: int) -> Any:
        """What a loop or a branch takes from outside counts where it is used, not by its order."""
        if name == "cond":
            branches = [self.block(branch, args[1:], depth) for branch in params["branches"]]
            return args[0], branches, params.get("branches_platforms")
        if name == "while":
            i, j = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            test = self.block(params["cond_jaxpr"], args[:i], depth)
            return args[j:], test, self.block(params["body_jaxpr"], args[i:j], depth)
        if name == "scan":
            outside, carried = scan_counts(params)
            body = self.block(params["jaxpr"], args[:outside], depth)
            return args[outside:], body, carried, params["length"], params["reverse"]
        if name == "fused":
            # Its order of operands is that of first use, and `plain` repeats its jaxpr.
            grid = params["grid"]
            args = [f"{x} {[axis.operands[i] for axis in grid]}" for i, x in enumerate(args)]
            axes = [(axis.size, axis.results) for axis in grid]
            return self.block(params["jaxpr"], args, depth), axes, params["engine"]
        if name in ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"):
            call = params.get("call_jaxpr") or params["call"]
            # A rule is Python that has yet to run. A user's may have changed.
            self.reusable &= not _is_users(getattr(call, "jaxpr", call))
            return self.block(call, args, depth)
        return args, [(key, self.parameter(x, depth)) for key, x in sorted(params.items())]

    def parameter(self, x: Any, depth: int) -> Any:
        if x is None or isinstance(x, str | int | float | np.dtype):
            return x
        if isinstance(x, tuple | list):
            return [self.parameter(item, depth) for item in x]
        if hasattr(x, "eqns"):
            return self.block(x, [], depth)
        if isinstance(x, np.ndarray | jax.Array):
            return self.constant(x)
        self.extras.append(x)
        return re.sub(r"0x[0-9a-fA-F]+", "", repr(x))

    def constant(self, x: Any, dtype: Any = None) -> str:
        if isinstance(x, jax.core.Tracer | jax.Ref):
            self.reusable = False
            return "unknown"
        if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            with jax.core.eval_context():
                return f"{x.dtype} {self.constant(jax.random.key_data(x))}"
        self.contents.constants.append(x)
        array = np.asarray(x, dtype)
        return f"{array.dtype}{array.shape} {hashlib.sha256(array.tobytes()).hexdigest()}"


def _is_users(jaxpr: Any) -> bool:
    return not (jaxpr.debug_info.func_filename or "").startswith(_LIBRARIES)
