"""Whatever the compiler cannot do is `Unsupported`, with a reason in the user's terms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tdl import fuse
from tdl.fuse import program
from tdl.fuse.codegen import ops
from tdl.fuse.ir import read
from tdl.fuse.targets import llvm

X = np.eye(3, dtype=np.float32)[None]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: lax.map(lambda y: jax.debug.print("{}", y) or y, x), "side effects: debug_"),
        (lambda x: jax.pure_callback(np.sin, x, x), "support pure_callback$"),
        (lambda x: jnp.linalg.eigvals(x), r"support eig \(in eigvals\)$"),
        (lambda x: lax.map(jnp.fft.fft, x), "support fft$"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "support the type bfloat16$"),
        (lambda x: lax.reduce_precision(x, 5, 10), "support reduce_precision$"),
        (lambda x: lax.atan2(x + 1j, x + 2j), "support atan2 of complex numbers$"),
    ],
)
def test_nothing_unsupported_is_skipped(function, reason):
    with pytest.raises(fuse.Unsupported, match=reason):
        fuse.trace(function, [X], 1, "cpu")


def broken(*args, **options):
    raise KeyError("a fault")


@pytest.mark.parametrize(
    ("module", "stage"), [(read, "lower"), (program, "simplify"), (llvm, "build"), (llvm, "load")]
)
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="concerns the CPU's stages")
def test_a_fault_in_any_stage(monkeypatch, module, stage):
    monkeypatch.setattr(module, stage, broken)
    with pytest.raises(fuse.Unsupported, match=r"failed to compile.*a fault"):
        fuse.GridMap(lambda x: x + 1, [X], 1)(X)


def test_a_fault_in_a_rule_names_the_function(monkeypatch):
    monkeypatch.setitem(ops.RULES, "sort", broken)
    with pytest.raises(fuse.Unsupported, match=r"failed to compile sort \(in argsort\)"):
        fuse.GridMap(lambda x: jnp.argsort(x), [X], 1)(X)


def test_a_fault_in_the_users_function_stays_theirs():
    with pytest.raises(KeyError):
        fuse.GridMap(broken, [X], 1)
