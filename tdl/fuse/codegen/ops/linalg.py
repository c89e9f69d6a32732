"""Solves and factorisations, as calls of LAPACK on one run's matrix at a time."""

import math

import numpy as np

from tdl.fuse.codegen import arrays, complex_math, lapack
from tdl.fuse.codegen.arrays import Array
from tdl.fuse.codegen.builder import Builder, Value, constant
from tdl.fuse.codegen.emitter import Emitter, Rule
from tdl.fuse.codegen.index import Index
from tdl.fuse.codegen.lapack import Argument, Matrix
from tdl.fuse.codegen.memory import Buffer
from tdl.fuse.ir.graph import DTYPES, Op, Var

NAMES = {dtype: name for name, dtype in DTYPES.items()}


def call(e: Emitter, op: Op) -> list[Array]:
    b, routine, rank = e.b, op.attrs["routine"], len(op.operands[0].shape) - 2
    for var in op.operands:
        e.stored(var)
    homes = {x: e[x].buffer for x in op.operands} | {y: e.allocate(y) for y in op.results}
    arguments = lapack.arguments(op)
    spaces = [_space(e, x, rank) for x in arguments]
    matrices = [(x, s) for x, s in zip(arguments, spaces, strict=True) if isinstance(x, Matrix)]

    def copy(var: Var, space: Buffer, item: Index, lane: Index, *, inward: bool) -> None:
        """Between an array in rows, with its lanes, and a matrix in columns."""
        home, (m, n) = homes[var], (1, 1, *var.shape[rank:])[-2:]
        assert home is not None
        if m * n == 0:
            return
        with b.count(n) as column, b.count(m) as row:
            i, j = Index.of(row), Index.of(column)
            flat = item.times(m).plus(i).times(n).plus(j)
            ours = home.by_lane(), flat.times(home.lanes).plus(lane) if home.lanes > 1 else flat
            theirs = space, j.times(m).plus(i)
            (target, to), (source, of) = (theirs, ours) if inward else (ours, theirs)
            target.store(b, to, source.load(b, of))

    if batch := math.prod(op.operands[0].shape[:rank]):
        with b.count(batch) as item, b.count(e.lanes(op.result)) as lane:
            at, wanted = (Index.of(item), Index.of(lane)), constant("i1", 1)
            for x, space in matrices:
                if x.operand:
                    copy(x.operand, space, *at, inward=True)
            if b.mask is not None and e.lanes(op.result) > 1:
                wanted = b.emit("i1", 1, f"extractelement {b.mask}, {lane}")
            if routine[1:] in ("gesdd", "gesvd"):  # They may never return from an infinity.
                wanted = b.binary("and", wanted, _is_finite(b, matrices[0][1]))
                spaces[-1].store(b, Index(), constant("i32", -1))  # A failure, unless it runs.
            with b.only_if(wanted):
                b.call(
                    lapack.symbol(routine), "void", *(Value("ptr", 1, x.pointer) for x in spaces)
                )
            for x, space in matrices:
                if x.result:
                    copy(x.result, space, *at, inward=False)
    return [arrays.in_buffer(y.shape, home) for y in op.results if (home := homes[y])]


def _space(e: Emitter, x: Argument, rank: int) -> Buffer:
    if isinstance(x, np.ndarray):
        return e.memory.constant(NAMES[x.dtype], x)
    if isinstance(x, Matrix):
        return e.memory.in_arena(x.var.dtype, math.prod(x.var.shape[rank:]), 1)
    return e.memory.in_arena(x.dtype, x.size or 0, 1)


def _is_finite(b: Builder, matrix: Buffer) -> Value:
    finite = b.variable(constant("i1", 1))
    with b.count(matrix.size) as i:
        x = matrix.load(b, Index.of(i))
        for part in complex_math.split(b, x) if x.dtype in complex_math.PARTS else [x]:
            small = b.binary("fcmp olt", b.intrinsic("fabs", part), constant(part.dtype, math.inf))
            b.set(finite, b.binary("and", b.get(finite), small))
    return b.get(finite)


RULES: dict[str, Rule] = {"lapack": call}
