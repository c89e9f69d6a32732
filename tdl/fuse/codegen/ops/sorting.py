"""Sorting by Batcher's bitonic network, whose comparisons do not depend on the data.

So lanes sort side by side, at a cost of O(n log² n).
"""

from collections.abc import Callable

import numpy as np

from tdl.fuse.codegen import arrays
from tdl.fuse.codegen.arrays import Array
from tdl.fuse.codegen.builder import Value, constant, ramp
from tdl.fuse.codegen.emitter import Emitter, Rule
from tdl.fuse.codegen.index import Index, Point
from tdl.fuse.codegen.memory import Buffer
from tdl.fuse.ir.graph import Op


def sort(e: Emitter, op: Op) -> list[Array]:
    """Always stable: each element carries its first place, which breaks ties."""
    b, shape, axis = e.b, op.result.shape, op.attrs["dimension"]
    n, masks = shape[axis], _masks(shape[axis])
    if not (masks and op.result.size):
        return [e[x] for x in op.operands]
    buffers = [e.allocate(x) for x in op.results]
    e.assign([(buffer, e[x]) for buffer, x in zip(buffers, op.operands, strict=True)])
    width = e.width("i32", e.lanes(op.result))
    lines = [1 if d == axis else size for d, size in enumerate(shape)]

    def flat(at: list[Index], i: Index) -> Index:
        return Point.at([*at[:axis], i, *at[axis + 1 :]], shape).flat

    if 1 < width <= n // 4:
        e.loops.nest(lines, None, 1, _InVectors(e, op, width, buffers, flat).sort, unroll=False)
        return [arrays.in_buffer(shape, buffer) for buffer in buffers]
    places = e.memory.allocate("i32", op.result.size, e.lanes(op.result))
    table = e.memory.constant("i32", np.array(masks))

    def order(low: Index, high: Index) -> None:
        pairs = [(x.load(b, low), x.load(b, high)) for x in (*buffers, places)]
        swap = _out_of_order(e, op, pairs)
        for buffer, (x, y) in zip((*buffers, places), pairs, strict=True):
            buffer.store(b, low, b.select(swap, y, x))
            buffer.store(b, high, b.select(swap, x, y))

    def number(at: list[Index], i: Index) -> None:
        places.store(b, flat(at, i), i.value(b))

    def meet(at: list[Index], i: Value, stage: Value) -> None:
        j = b.binary("xor", i, table.load(b, Index.of(stage)))
        inside = b.binary("icmp ult", j, constant("i32", n))
        with b.only_if(b.binary("and", inside, b.binary("icmp ult", i, j))):
            order(flat(at, Index.of(i)), flat(at, Index.of(j)))

    def line(at: list[Index]) -> None:
        e.loops.serial(n, lambda i: number(at, i))
        with b.count(len(masks)) as stage, b.count(n) as i:
            meet(at, i, stage)

    if e.team:  # A stage's pairs are disjoint, so a GPU's threads can share them.
        e.update(shape, places, lambda at: number(at, at[axis]))
        with b.count(len(masks)) as stage:
            e.update(shape, places, lambda at: meet(at, at[axis].value(b), stage))
    else:
        e.update(lines, buffers[0], line)
    return [arrays.in_buffer(shape, buffer) for buffer in buffers]


class _InVectors:
    """Sorts one line at a time, in a copy where element lane · rows + row is in that lane and row.

    Most stages then compare two rows. In the few others, one row's lanes are exchanged first.
    """

    def __init__(
        self, e: Emitter, op: Op, width: int, buffers: list[Buffer], flat: Callable[..., Index]
    ) -> None:
        self.e, self.op, self.width, self.buffers, self.flat = e, op, width, buffers, flat
        self.n = op.result.shape[op.attrs["dimension"]]
        self.rows = (1 << (self.n - 1).bit_length()) // width
        dtypes = [*(buffer.dtype for buffer in buffers), "i32"]
        self.copies = [e.memory.allocate(dtype, self.rows * width, 1) for dtype in dtypes]

    def sort(self, at: list[Index]) -> None:
        b, n, masks = self.e.b, self.n, _masks(self.n)
        table = self.e.memory.constant("i32", np.array(masks))
        with b.count(self.rows * self.width) as i:
            place = self.flat(at, Index.of(b.intrinsic("umin", i, constant("i32", n - 1))))
            for copy, x in zip(
                self.copies, [*(x.load(b, place) for x in self.buffers), i], strict=True
            ):
                copy.store(b, self._position(i), x)
        with b.count(len(masks)) as stage:
            mask = table.load(b, Index.of(stage))
            of_lanes = b.binary("udiv", mask, constant("i32", self.rows))
            for known in sorted({x // self.rows for x in masks}):
                with b.only_if(b.binary("icmp eq", of_lanes, constant("i32", known))):
                    self._stage(mask, [lane ^ known for lane in range(self.width)])
        with b.count(n) as i:
            for buffer, copy in zip(self.buffers, self.copies, strict=False):
                buffer.store(b, self.flat(at, Index.of(i)), copy.load(b, self._position(i)))

    def _position(self, i: Value) -> Index:
        lane, row = (self.e.b.binary(x, i, constant("i32", self.rows)) for x in ("udiv", "urem"))
        return Index.of(row).times(self.width).plus(Index.of(lane))

    def _stage(self, mask: Value, partners: list[int]) -> None:
        b, width, rows = self.e.b, self.width, constant("i32", self.rows)
        of_rows = b.binary("urem", mask, rows)
        # The first row of a pair has 0 at the mask's top bit. With no bit, a row meets itself.
        alone = b.binary("icmp eq", of_rows, constant("i32", 0))
        zeros = b.intrinsic("ctlz", b.select(alone, rows, of_rows), flags=[constant("i1", 1)])
        upper = b.binary("ashr", constant("i32", -(2**31)), zeros)
        with b.count(b.select(alone, rows, constant("i32", self.rows // 2))) as pair:
            row = b.binary("add", pair, b.binary("and", pair, upper))
            other = b.binary("xor", row, of_rows)
            here, there = (Index.of(x).times(width).spread(width) for x in (row, other))
            pairs = [(x.load(b, here), x.load(b, there)) for x in self.copies]
            pairs = [(x, b.shuffle(y, y, partners)) for x, y in pairs]
            i = b.binary("add", ramp(0, self.rows, width), row)
            j = b.binary("xor", i, mask)
            swap = _out_of_order(self.e, self.op, pairs)
            if partners[0]:
                swap = b.binary("xor", swap, b.binary("icmp ugt", i, j))
            if self.n < self.rows * width:
                inside = b.binary("icmp ult", b.intrinsic("umax", i, j), constant("i32", self.n))
                swap = b.binary("and", swap, inside)
            for copy, (x, y) in zip(self.copies, pairs, strict=True):
                copy.store(b, here, b.select(swap, y, x))
                theirs = b.select(swap, x, y)
                copy.store(b, there, b.shuffle(theirs, theirs, partners))


def _out_of_order(e: Emitter, op: Op, pairs: list[tuple[Value, Value]]) -> Value:
    """Whether the second of two elements goes first. The last pair is their first places."""
    b = e.b
    (rises,) = e.apply(op.regions[0], [x for pair in pairs[:-1] for x in pair])
    (falls,) = e.apply(op.regions[0], [x for pair in pairs[:-1] for x in pair[::-1]])
    tie = b.select(rises, constant("i1", 0), b.binary("icmp ugt", *pairs[-1]))
    return b.binary("or", falls, tie)


def _masks(n: int) -> list[int]:
    """At each stage, element i meets element i xor the mask, and the lesser goes first.

    A merge begins by folding each block onto itself, so every comparison points the same way.
    Missing elements are then like infinities at the end, which never move.
    """
    levels = range(max(n - 1, 0).bit_length())
    return [2**k if k < top else 2 ** (k + 1) - 1 for top in levels for k in range(top, -1, -1)]


RULES: dict[str, Rule] = {"sort": sort}
