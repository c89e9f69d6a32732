"""Arrays as recipes for their elements, so that chains of operations need no memory."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace

from tdl.fuse.codegen.builder import Builder, Value, constant
from tdl.fuse.codegen.index import Index, Point
from tdl.fuse.codegen.memory import Buffer

SMALL = 4
"""Arrays of up to this many elements are computed at once, and held in registers."""


@dataclass(eq=False)
class Array:
    """An array during code generation.

    `element` takes a reader and a point, then the `operands`' elements at that same point.
    """

    shape: tuple[int, ...]
    dtype: str
    element: Callable[..., Value]
    operands: Sequence["Array"] = ()
    reads: dict[Buffer, bool] = field(default_factory=dict)
    """The buffers behind it, and for each whether an element reads only its own position."""
    cost: int = 0
    """The work for one element, roughly in additions."""
    depth: int = 0
    """How many calls of `Reader.at` nest to compute an element."""
    flat: bool = True
    """Whether `element` needs only a point's flat index, and not its coordinates."""
    buffer: Buffer | None = None
    """Set if the array is exactly this buffer's contents."""
    patches: tuple[Value, ...] = ()
    """The flat positions of the scatters in its recipe, which a pass can leave out and mend."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Reader:
    """Emits the code for elements, each once. Use a new one after any store or branch.

    Attributes:
        unpatched: Pairs of a position and a patch that is to be left out there.
    """

    def __init__(self, b: Builder, unpatched: Container[tuple[Index, Value]] = ()) -> None:
        self.b, self.unpatched = b, unpatched
        self._known: dict[tuple[Array, Index], Value] = {}

    def at(self, array: Array, point: Point) -> Value:
        known, flat, stack = self._known, point.flat, [array]
        while stack:  # Not recursion: a hash function is a chain of hundreds of operations.
            top = stack[-1]
            if (top, flat) in known:
                stack.pop()
            elif missing := [x for x in top.operands if (x, flat) not in known]:
                stack += missing
            else:
                known[top, flat] = top.element(self, point, *(known[x, flat] for x in top.operands))
        return known[array, flat]

    def get(self, array: Array, coordinates: Sequence[Index]) -> Value:
        return self.at(array, Point.at(coordinates, array.shape))

    def all(self, array: Array) -> list[Value]:
        return [self.at(array, Point.number(i, array.shape)) for i in range(array.size)]

    def scalar(self, array: Array) -> Value:
        return self.at(array, Point.number(0, array.shape))


def in_buffer(shape: tuple[int, ...], buffer: Buffer) -> Array:
    def element(reader: Reader, point: Point) -> Value:
        return buffer.load(reader.b, point.flat)

    return Array(shape, buffer.dtype, element, reads={buffer: True}, buffer=buffer)


def filled(shape: tuple[int, ...], x: Value) -> Array:
    return Array(shape, x.dtype, lambda reader, point: x)


def in_registers(shape: tuple[int, ...], dtype: str, xs: Sequence[Value]) -> Array:
    if len(xs) <= 1:
        return filled(shape, xs[0] if xs else constant(dtype, 0))

    def element(reader: Reader, point: Point) -> Value:
        b, index = reader.b, point.flat
        if not index.terms:
            return b.vector([xs[index.offset + i * index.step] for i in range(index.width)])
        i, chosen = index.value(b), xs[0]
        for k, x in enumerate(xs[1:], 1):
            chosen = b.select(b.binary("icmp eq", i, constant("i32", k)), x, chosen)
        return chosen

    return Array(shape, dtype, element)


def pointwise(
    shape: tuple[int, ...],
    dtype: str,
    combine: Callable[..., Value],
    xs: Sequence[Array],
    cost: int,
) -> Array:
    """The array of `combine` applied to the elements of arrays of the same size."""
    array = derived(
        shape, dtype, lambda reader, point, *values: combine(*values), xs, cost, aligned=True
    )
    array.operands, array.flat, array.depth = xs, all(x.flat for x in xs), array.depth - 1
    array.patches = tuple(dict.fromkeys(patch for x in xs for patch in x.patches))
    return array


def patched(
    source: Array, updates: Sequence[Sequence[Value]], combine: Callable[[Value, Value], Value]
) -> Array:
    """`source` after a scatter. Each update has whether it applies, a flat position and a value."""

    def element(reader: Reader, point: Point, x: Value) -> Value:
        b = reader.b
        for applies, place, update in updates:
            if (point.flat, place) not in reader.unpatched:
                hit = b.binary("and", applies, b.binary("icmp eq", point.flat.value(b), place))
                x = b.select(hit, combine(x, update), x)
        return x

    patches = (*source.patches, *(place for _, place, _ in updates))
    return replace(source, element=element, operands=[source], buffer=None, patches=patches)


def derived(
    shape: tuple[int, ...],
    dtype: str,
    element: Callable[..., Value],
    sources: Sequence[Array],
    cost: int = 0,
    *,
    aligned: bool = False,
) -> Array:
    """An array whose `element` reads `sources`: at the same flat index only, if `aligned`."""
    reads: dict[Buffer, bool] = {}
    for source in sources:
        for buffer, own_position in source.reads.items():
            reads[buffer] = aligned and own_position and reads.get(buffer, True)
    cost = min(cost + sum(source.cost for source in sources), 1000)
    depth = 1 + max((source.depth for source in sources), default=0)
    return Array(shape, dtype, element, (), reads, cost, depth, flat=False)
