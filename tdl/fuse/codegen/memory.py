"""Buffers, and where they live."""

import functools
from dataclasses import dataclass

import numpy as np

from tdl.fuse.codegen.builder import Builder, Value, constant, llvm_type
from tdl.fuse.codegen.index import Index
from tdl.fuse.ir.graph import DTYPES, Unsupported

ALIGNMENT = 64
FEW = 16
"""Up to this size, lanes that want different elements do best to look at them all."""
PERMUTED, LARGEST_TABLE = 16, 128
"""The elements of an AVX-512 vector, and of the largest array that is read by permuting such."""


@dataclass(eq=False)
class Buffer:
    """`size` elements in memory. With several lanes, each element is a vector across the runs."""

    pointer: str
    dtype: str
    size: int
    lanes: int = 1
    writable: bool = True
    mask: Value | None = None
    """The mask that it was made under. Under a narrower one, a store spares the other lanes."""

    def load(self, b: Builder, index: Index) -> Value:
        if index.is_regular and index.step in (0, 1):
            x = self._load(b, index.first().value(b), index.width if index.step else self.lanes)
        elif self.lanes > 1 and self.size <= FEW:
            return functools.reduce(
                lambda x, k: b.select(is_at(b, index, k), self.load(b, Index(k)), x),
                range(1, self.size),
                self.load(b, Index()),
            )
        elif self._is_table(b, index):
            x = self._look_up(b, index.value(b))
        else:
            scalars = self.by_lane()
            x = b.vector([scalars._load(b, i, 1) for i in self._positions(b, index)])
        return b.binary("icmp ne", x, constant("i8", 0)) if self.dtype == "i1" else x

    def store(self, b: Builder, index: Index, x: Value) -> None:
        if self.lanes > 1 and self.size <= FEW and not index.is_regular:
            for k in range(self.size):
                with b.masked(is_at(b, index, k)):
                    self.store(b, Index(k), x)
            return
        if self.lanes > 1 and b.mask is not None and b.mask is not self.mask:
            x = b.select(b.mask, x, self.load(b, index))
        x = b.splat(x, max(index.width, self.lanes))
        x = b.cast("zext", x, "i8") if self.dtype == "i1" else x
        if index.is_regular and index.step in (0, 1):
            self._store(b, index.first().value(b), x)
        else:
            for i, part in zip(self._positions(b, index), b.elements(x), strict=True):
                self.by_lane()._store(b, i, part)

    def by_lane(self) -> "Buffer":
        """The same memory as scalars: lane l of element i is at i · lanes + l."""
        return Buffer(self.pointer, self.dtype, self.size * self.lanes)

    @property
    def _itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def _alignment(self) -> int:
        return DTYPES[self.dtype].alignment

    def _is_table(self, b: Builder, index: Index) -> bool:
        vector = any(term.width == PERMUTED for term, _ in index.terms)
        small = self.lanes == 1 and self._itemsize == 4 and 0 < self.size <= LARGEST_TABLE
        return b.permutes and vector and small

    def _look_up(self, b: Builder, i: Value) -> Value:
        """Elements by permuting each pair of vectors, where loads would take them one by one."""

        def vector(first: int) -> Value:
            if (n := min(self.size - first, PERMUTED)) <= 0:
                return b.splat(constant("i32", 0), PERMUTED)
            x = b.cast("bitcast", self._load(b, constant("i32", first), n), "i32")
            picks = [min(k, n - 1) for k in range(PERMUTED)]
            return b.shuffle(x, x, picks) if n > 1 else b.splat(x, PERMUTED)

        x = constant("i32", 0)
        for first in range(0, self.size, 2 * PERMUTED):
            pair = vector(first), i, vector(first + PERMUTED)
            found = b.call("llvm.x86.avx512.vpermi2var.d.512", "i32", *pair, width=PERMUTED)
            x = b.select(b.binary("icmp uge", i, constant("i32", first)), found, x)
        return b.cast("bitcast", x, self.dtype)

    def _positions(self, b: Builder, index: Index) -> list[Value]:
        """Each scalar's place in `by_lane`."""
        if self.lanes > 1:
            index = index.times(self.lanes).spread(self.lanes)
        if not index.is_regular:
            return b.elements(index.value(b))
        first = Index.of(index.first().value(b))
        return [first.plus(i * index.step).value(b) for i in range(index.width)]

    def _address(self, b: Builder, i: Value) -> str:
        element = f"[{self._itemsize * self.lanes} x i8]"
        i = b.cast("zext nneg", i, "i64")
        return b.emit("ptr", 1, f"getelementptr inbounds {element}, ptr {self.pointer}, {i}").name

    def _load(self, b: Builder, i: Value, width: int) -> Value:
        dtype, address = stored_type(self.dtype), self._address(b, i)
        text = f"load {llvm_type(dtype, width)}, ptr {address}, align {self._alignment}"
        return b.emit(dtype, width, text)

    def _store(self, b: Builder, i: Value, x: Value) -> None:
        b.do(f"store {x}, ptr {self._address(b, i)}, align {self._alignment}")


class Memory:
    """Gives out buffers: on the stack while `fast_bytes` last, and then in the caller's arena."""

    shared = False
    """Whether several threads use the buffers."""

    def __init__(self, b: Builder, fast_bytes: int) -> None:
        self.b = b
        self.largest_fast, self.fast_left = fast_bytes // 2, fast_bytes
        self.arena_bytes = 0

    def allocate(self, dtype: str, size: int, lanes: int) -> Buffer:
        size_in_bytes = _padded(dtype, size * lanes)
        if size_in_bytes > min(self.largest_fast, self.fast_left):
            return self.in_arena(dtype, size, lanes)
        self.fast_left -= size_in_bytes
        return self.private(dtype, size, lanes)

    def private(self, dtype: str, size: int, lanes: int) -> Buffer:
        """A buffer on this thread's own stack."""
        kind = f"[{max(size * lanes, 1)} x {llvm_type(stored_type(dtype))}]"
        alignment = f", align {ALIGNMENT}" * (size * lanes >= 16)
        return Buffer(
            self.b.at_entry(f"alloca {kind}{alignment}"), dtype, size, lanes, mask=self.b.mask
        )

    def in_arena(self, dtype: str, size: int, lanes: int) -> Buffer:
        if size * lanes >= 2**31:
            raise Unsupported(f"{lanes} lanes of {size} elements are too many to index")
        pointer = self.b.at_entry(f"getelementptr inbounds i8, ptr %arena, i64 {self.arena_bytes}")
        self.arena_bytes += _padded(dtype, size * lanes)
        return Buffer(pointer, dtype, size, lanes, mask=self.b.mask)

    def constant(self, dtype: str, values: np.ndarray) -> Buffer:
        name, kind = self.b.fresh("@table"), llvm_type(stored_type(dtype))
        items = ", ".join(str(constant(stored_type(dtype), x)) for x in values.flat)
        self.b.declarations[f"{name} = internal constant [{values.size} x {kind}] [{items}]"] = None
        return Buffer(name, dtype, values.size, writable=False)


def is_at(b: Builder, index: Index, k: int) -> Value:
    return b.binary("icmp eq", index.value(b), constant("i32", k))


def stored_type(dtype: str) -> str:
    return "i8" if dtype == "i1" else dtype


def _padded(dtype: str, size: int) -> int:
    return -(-max(size, 1) * DTYPES[dtype].itemsize // ALIGNMENT) * ALIGNMENT
