"""Solves and factorisations, which call the same LAPACK as XLA does."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tdl import fuse
from tdl.fuse.codegen import lapack
from tdl.fuse.codegen.kernel import Signature
from tdl.fuse.targets import ptx
from tdl.testing.parity.grids import GRID, steering
from tests.fuse.harness import LAYOUTS, check, one_layout, slow

pytestmark = [
    pytest.mark.usefixtures("poisoned_scratch", "x64"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="LAPACK runs on a CPU"),
]
DTYPES = ["float32", "float64", "complex64", "complex128"]


def matrices(dtype, *shape):
    """Their singular values are far apart, so that rounding hardly moves their singular vectors."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=GRID + shape) + 1j * rng.normal(size=GRID + shape)
    u, s, vh = np.linalg.svd(x if np.dtype(dtype).kind == "c" else x.real, full_matrices=False)
    return (u * np.linspace(4, 1, s.shape[-1]) @ vh).astype(dtype)


def factorisations(tall, b):
    """For a batch of matrices that are taller than wide, and right sides for square ones."""
    n = tall.shape[-1]
    square = tall[..., :n, :] + 6 * jnp.eye(n, dtype=tall.dtype)
    options = {"left_side": False, "lower": True, "transpose_a": True, "conjugate_a": True}
    reflectors, scales = jnp.linalg.qr(tall, "raw")
    return {
        "lu": lax.linalg.lu(tall.mT),
        "solve": jnp.linalg.solve(square, b),
        "cholesky": jnp.linalg.cholesky(square @ square.mT.conj()),
        "triangular": lax.linalg.triangular_solve(square, b.mT, **options),
        "qr": (jnp.linalg.qr(tall, "complete"), jnp.linalg.qr(tall.mT)),
        "ormqr": lax.linalg.ormqr(reflectors.mT, scales, tall, transpose=True),
        "eigh": jnp.linalg.eigh(jnp.triu(tall.mT.conj() @ tall), "U", symmetrize_input=False),
        "svd": (jnp.linalg.svd(tall), jnp.linalg.svd(tall.mT, compute_uv=False)),
        "svd by qr": lax.linalg.svd(
            tall, full_matrices=False, algorithm=lax.linalg.SvdAlgorithm.QR
        ),
    }


@pytest.mark.parametrize(
    ("dtype", "shape", "layouts"),
    [
        ("float32", (2, 7, 5), one_layout(3)),
        ("complex128", (3, 2), one_layout(0)),
        *(slow(x, shape, LAYOUTS) for x in DTYPES for shape in [(1, 1), (2, 7, 5), (70, 40)]),
    ],
)
def test_factorisations_agree_with_xla(dtype, shape, layouts):
    tall, b = matrices(dtype, *shape), matrices(dtype, *shape[:-2], shape[-1], 3)
    close = 100 * np.finfo(dtype).eps * shape[-1]
    # Pivots choose addresses, so lanes on one path must share the matrix.
    in_step = [x for x in layouts if x.lanes > 1 and not x.divergent]
    apart = [x for x in layouts if x not in in_step]
    check(factorisations, tall, b[:, :1], layouts=apart, rtol=close, atol=close)
    if in_step:
        check(factorisations, tall[:, :1], b, layouts=in_step, rtol=close, atol=close)


def test_these_tests_cover_every_routine():
    cases = ([np.ones((3, 2), dtype), np.ones((2, 3), dtype)] for dtype in DTYPES[1:3])
    calls = [op for args in cases for op in fuse.trace(factorisations, args).main.walk()]
    assert {op.attrs["routine"][1:] for op in calls if op.name == "lapack"} == lapack.ROUTINES


def test_failures_give_what_they_give_in_xla():
    def function(x):
        infinite = x.at[0, 0].set(jnp.inf)
        return jnp.linalg.cholesky(-x @ x.T), jnp.linalg.svd(infinite - infinite)

    check(function, matrices("float32", 3, 3), layouts=one_layout(2))


def test_an_infinity_does_not_hang_an_svd():
    x = matrices("float32", 4, 4)
    x[..., 0, 0] = np.inf
    want = np.full((*GRID, 4), np.nan, np.float32)
    check(lambda x: jnp.linalg.svd(x)[1], x, want=want, layouts=one_layout(0))


def test_solves_and_their_gradients_in_loops_of_different_lengths():
    def function(a, times):
        def loss(a):
            return jnp.linalg.solve(a @ a.T + jnp.eye(3), a[0]).sum()

        return lax.fori_loop(0, times, lambda i, a: a - jax.grad(loss)(a) / 9, a)

    check(function, matrices("float64", 3, 3), steering([0, 3]), layouts=LAYOUTS[3:], rtol=1e-10)


def test_a_gpu_refuses_them_by_name():
    program = fuse.trace(jnp.linalg.cholesky, [np.eye(3)])
    with pytest.raises(fuse.Unsupported, match=r"GPU.*cholesky"):
        ptx.source(program, Signature(fuse.Layout(), 0, (False,)))


@pytest.mark.slow
def test_another_process_can_use_the_cached_kernel(tmp_path):
    script = """
import sys, numpy as np, jax.numpy as jnp
from tdl import fuse
from tdl.fuse.targets import llvm
if sys.argv[1] == "again":
    llvm.optimize = None
x = 4 * np.eye(3, dtype=np.float32)[None]
fuse.GridMap(jnp.sqrt, [x], 1)(x)
assert "scipy.linalg" not in sys.modules
assert (fuse.GridMap(jnp.linalg.cholesky, [x], 1)(x) == x / 2).all()
"""
    for turn in ("first", "again"):
        environment = os.environ | {"TDL_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, "-c", script, turn], env=environment, check=True)
