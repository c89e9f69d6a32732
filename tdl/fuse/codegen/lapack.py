"""SciPy's LAPACK and BLAS, which jaxlib calls too: each routine's arguments, and its address."""

import ctypes
import importlib
import math
from typing import NamedTuple, TypeAlias

import numpy as np

from tdl.fuse.codegen.complex_math import PARTS
from tdl.fuse.ir.graph import DTYPES, Op, Unsupported, Var

ROUTINES = {"getrf", "potrf", "trsm", "geqrf", "orgqr", "ungqr", "ormqr", "unmqr"}
ROUTINES |= {"syevd", "heevd", "gesdd", "gesvd"}


class Matrix(NamedTuple):
    """One of a batch of matrices, vectors or numbers. It is copied in, out, or both."""

    operand: Var | None
    result: Var | None

    @property
    def var(self) -> Var:
        var = self.operand or self.result
        assert var is not None
        return var


class Workspace(NamedTuple):
    dtype: str
    size: int | None = None
    """If None, the routine is asked for it, and takes it as the next argument."""


Argument: TypeAlias = Matrix | Workspace | np.ndarray


def arguments(op: Op) -> list[Argument]:
    """The Fortran arguments for one of jaxlib's calls, such as `lapack_sgetrf_ffi`."""
    listed = [_literal(x) if isinstance(x, int | bytes) else x for x in _signature(op)]
    if not any(map(_is_asked, listed)):
        return listed
    # With a size of −1, a routine only writes the size that it wants into each workspace.
    query = [y for x in listed for y in ([x, _literal(-1)] if _is_asked(x) else [x])]
    arrays = [x if isinstance(x, np.ndarray) else np.zeros(1, _dtype(x)) for x in query]
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(_address(op.attrs["routine"]))
    call(*(x.ctypes.data for x in arrays))
    for i, x in enumerate(query):
        if isinstance(x, Workspace) and x.size is None:
            size = max(math.ceil(float(arrays[i][0].real) * (1 + 2**-22)), 1)  # It was rounded.
            query[i : i + 2] = x._replace(size=size), _literal(size)
    return query


def symbol(routine: str) -> str:
    """The name that a kernel calls. Its address changes between processes, and cached code not."""
    from llvmlite import binding  # Only building a kernel needs LLVM.

    binding.add_symbol(name := f"scipy_{routine}", _address(routine))
    return name


def _signature(op: Op) -> list[Argument | int | bytes]:
    x, last, name = op.operands[0], op.operands[-1], op.attrs["routine"][1:]
    flags = {key: bytes([code]) for key, code in op.attrs.items() if key != "routine"}
    (m, n), real = x.shape[-2:], PARTS.get(x.dtype)
    out, k = [Matrix(None, y) for y in op.results], min(m, n)
    work, info = Workspace(x.dtype), Workspace("i32", 1)

    def strided(operand: Var | None, result: Var | None) -> tuple[Matrix, int]:
        matrix = Matrix(operand, result)
        return matrix, max(matrix.var.shape[-2], 1)

    a = strided(x, op.result)
    match name:
        case "getrf":
            return [m, n, *a, out[1], out[2]]
        case "potrf":
            return [flags["uplo"], n, *a, out[1]]
        case "trsm":
            how = [flags[key] for key in ("side", "uplo", "trans_x", "diag")]
            one = np.ones(1, DTYPES[x.dtype])
            return [*how, *last.shape[-2:], one, *strided(x, None), *strided(last, op.result)]
        case "geqrf":
            return [m, n, *a, out[1], work, info]
        case "orgqr" | "ungqr":
            return [m, n, last.shape[-1], *a, Matrix(last, None), work, info]
        case "ormqr" | "unmqr":
            side = b"L" if op.attrs["left"] else b"R"
            trans = (b"C" if real else b"T") if op.attrs["transpose"] else b"N"
            tau, c = op.operands[1], strided(last, op.result)
            sizes = *last.shape[-2:], tau.shape[-1]
            return [side, trans, *sizes, *strided(x, None), Matrix(tau, None), *c, work, info]
        case "syevd" | "heevd":
            spaces = [Workspace(dtype) for dtype in (x.dtype, real, "i32") if dtype]
            return [flags["mode"], flags["uplo"], n, *a, out[1], *spaces, out[2]]
    factors = out[1], *strided(None, op.results[2]), *strided(None, op.results[3])
    if name == "gesvd":
        spaces = [Workspace(real, 5 * k)] if real else []
        return [flags["mode"], flags["mode"], m, n, *a, *factors, work, *spaces, out[4]]
    spaces = [Workspace(real, k * max(5 * k + 7, 2 * max(m, n) + 2 * k + 1))] if real else []
    return [flags["mode"], m, n, *a, *factors, work, *spaces, Workspace("i32", 8 * k), out[4]]


def _literal(x: int | bytes) -> np.ndarray:
    return np.frombuffer(x, np.uint8) if isinstance(x, bytes) else np.array([x], np.int32)


def _is_asked(x: Argument) -> bool:
    return isinstance(x, Workspace) and x.size is None


def _dtype(x: Matrix | Workspace) -> np.dtype:
    return DTYPES[x.var.dtype if isinstance(x, Matrix) else x.dtype]


def _address(routine: str) -> int:
    library = "blas" if routine.endswith("trsm") else "lapack"
    capsule = importlib.import_module(f"scipy.linalg.cython_{library}").__pyx_capi__[routine]
    prototype, api = ctypes.PYFUNCTYPE, ctypes.pythonapi
    name = prototype(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    if b"int *" not in name.replace(b"_int *", b""):
        raise Unsupported("the fused engine needs a SciPy whose LAPACK takes 32-bit integers")
    pointer = prototype(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return pointer(("PyCapsule_GetPointer", api))(capsule, name)
