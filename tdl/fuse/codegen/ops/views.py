"""Operations that only say where each element comes from, and so move no data."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from tdl.fuse.codegen import arrays, elementwise
from tdl.fuse.codegen.arrays import Array, Reader
from tdl.fuse.codegen.builder import Builder, Value, constant
from tdl.fuse.codegen.emitter import Emitter, Rule
from tdl.fuse.codegen.index import Index, Point
from tdl.fuse.ir.graph import DTYPES, Op, Var

Coordinates = Sequence[Index]


def pointwise(e: Emitter, op: Op) -> Array:
    operation, shape = elementwise.operation(op), op.result.shape
    assert operation is not None
    emit, cost = operation
    # A scalar operand, such as a select's choice, stands for every element.
    xs = [
        e[x] if x.shape == shape else arrays.filled(shape, Reader(e.b).scalar(e[x]))
        for x in op.operands
    ]
    return arrays.pointwise(shape, op.result.dtype, functools.partial(emit, e.b, op), xs, cost)


def literal(e: Emitter, op: Op) -> Array:
    values, shape, dtype = op.attrs["value"], op.result.shape, op.result.dtype
    if values.ndim == 0:
        return arrays.filled(shape, constant(dtype, values))
    if values.size <= arrays.SMALL:
        return arrays.in_registers(shape, dtype, [constant(dtype, x) for x in values.flat])
    return arrays.in_buffer(shape, e.memory.constant(dtype, values))


def blank(e: Emitter, op: Op) -> Array:
    """Whatever the arena holds. Unlike a fresh stack's contents, that is no undefined value."""
    var = op.result
    return arrays.in_buffer(var.shape, e.memory.in_arena(var.dtype, var.size, e.lanes(var)))


def iota(e: Emitter, op: Op) -> Array:
    def element(reader: Reader, point: Point) -> Value:
        index, dtype = point.coordinates[op.attrs["iota_dimension"]].value(e.b), op.result.dtype
        # JAX's generator counts in unsigned numbers.
        return elementwise.convert(e.b, e.b.opaque(index) if dtype[0] == "u" else index, dtype)

    return arrays.derived(op.result.shape, op.result.dtype, element, [])


def reshape(e: Emitter, op: Op) -> Array:
    (x,), shape = op.operands, op.result.shape
    if not e[x].flat and [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:

        def source(at: Coordinates) -> Coordinates:
            kept = iter([i for i, n in zip(at, shape, strict=True) if n != 1])
            return [Index() if n == 1 else next(kept) for n in x.shape]

        return _view(e, op, source, aligned=True)
    if not e[x].flat:
        e.stored(x)  # Cheaper than a division for each element, to find its coordinates.
    return dataclasses.replace(e[x], shape=shape)


def broadcast_in_dim(e: Emitter, op: Op) -> Array:
    (x,), shape, dims = op.operands, op.result.shape, op.attrs["broadcast_dimensions"]
    if x.size == 1:
        return arrays.filled(shape, Reader(e.b).scalar(e[x]))
    if x.size == op.result.size and list(dims) == sorted(dims):
        return reshape(e, op)
    e.cheap(x, 1)
    return _view(
        e, op, lambda at: [at[d] if n > 1 else Index() for d, n in zip(dims, x.shape, strict=True)]
    )


def transpose(e: Emitter, op: Op) -> Array:
    order = op.attrs["permutation"]
    return _view(e, op, lambda at: [at[order.index(d)] for d in range(len(order))])


def reverse(e: Emitter, op: Op) -> Array:
    shape, dims = op.result.shape, op.attrs["dimensions"]
    return _view(
        e,
        op,
        lambda at: [i.times(-1).plus(shape[d] - 1) if d in dims else i for d, i in enumerate(at)],
    )


def static_slice(e: Emitter, op: Op) -> Array:
    starts, strides = op.attrs["start_indices"], op.attrs["strides"]
    return _view(e, op, lambda at: [i.times(strides[d]).plus(starts[d]) for d, i in enumerate(at)])


def dynamic_slice(e: Emitter, op: Op) -> Array:
    starts = slice_starts(e, op.operands[1:], op.operands[0].shape, op.result.shape)
    return _view(e, op, lambda at: [i.plus(start) for i, start in zip(at, starts, strict=True)])


def gather(e: Emitter, op: Op) -> Array:
    (x, indices), a = op.operands, op.attrs
    if indices.size < op.result.size:
        e.cheap(indices)
    if x.size < op.result.size:
        e.cheap(x)
    source, starts = e[x], e[indices]
    dropped = a["collapsed_slice_dims"] + a["operand_batching_dims"]
    batching = zip(a["operand_batching_dims"], a["start_indices_batching_dims"], strict=True)
    addressing = Addressing(
        a["offset_dims"], dropped, tuple(batching), a["start_index_map"], a["index_vector_dim"]
    )

    def element(reader: Reader, point: Point) -> Value:
        at, offsets = addressing.split(reader, starts, point.coordinates, len(x.shape))
        for d, start in offsets.items():
            at[d] = at[d].plus(clamped(e.b, start, x.shape[d] - a["slice_sizes"][d], rarely=True))
        return reader.get(source, at)

    return arrays.derived(op.result.shape, x.dtype, element, [source, starts], cost=4)


def concatenate(e: Emitter, op: Op) -> Array:
    d, parts = op.attrs["dimension"], [e[x] for x in op.operands if x.size]

    def element(reader: Reader, point: Point) -> Value:
        at, first, chosen = list(point.coordinates), 0, None
        for part in parts:
            i, n = point.coordinates[d].plus(-first), part.shape[d]
            first += n
            known = [i.offset + k * i.step for k in range(i.width)] if not i.terms else None
            if known and all(0 <= k < n for k in known):
                return reader.get(part, [*at[:d], i, *at[d + 1 :]])
            if not known or any(0 <= k < n for k in known):
                position = i.value(e.b)
                x = reader.get(part, [*at[:d], clamped(e.b, position, n - 1), *at[d + 1 :]])
                reached = e.b.binary("icmp sge", position, constant("i32", 0))
                chosen = x if chosen is None else e.b.select(reached, x, chosen)
        assert chosen is not None
        return chosen

    return arrays.derived(op.result.shape, op.result.dtype, element, parts, cost=2 * len(parts))


def pad(e: Emitter, op: Op) -> Array:
    a, strides = op.attrs, [gap + 1 for gap in op.attrs["interior_padding"]]
    padding = Padding(a["edge_padding_low"], a["edge_padding_high"], strides)
    return padding.apply(e[op.operands[0]], Reader(e.b).scalar(e[op.operands[1]]))


@dataclasses.dataclass
class Padding:
    """Along each dimension, element i goes to low + i · stride, and `high` places follow."""

    lows: Sequence[int]
    highs: Sequence[int]
    strides: Sequence[int]

    def changes(self, shape: Sequence[int]) -> bool:
        spreads = (n > 1 and stride > 1 for n, stride in zip(shape, self.strides, strict=True))
        return any(self.lows) or any(self.highs) or any(spreads)

    def apply(self, source: Array, fill: Value) -> Array:
        axes = list(zip(source.shape, self.lows, self.highs, self.strides, strict=True))
        shape = tuple(max(low + max((n - 1) * k + 1, 0) + high, 0) for n, low, high, k in axes)
        if not source.size:
            return arrays.filled(shape, fill)

        def element(reader: Reader, point: Point) -> Value:
            b, at, inside = reader.b, list(point.coordinates), constant("i1", 1)
            for d, (n, low, high, stride) in enumerate(axes):
                if (low, high, stride) != (0, 0, 1):
                    position = at[d].plus(-low).value(b)
                    at[d] = clamped(b, b.binary("sdiv", position, constant("i32", stride)), n - 1)
                    hit = b.binary("icmp eq", at[d].times(stride).value(b), position)
                    inside = b.binary("and", inside, hit)
            return b.select(inside, reader.get(source, at), fill)

        return arrays.derived(shape, source.dtype, element, [source], cost=4)

    def stored(self, e: Emitter, x: Var, fill: Value) -> Array:
        """`x` with its padding written out, for windows that read each element several times."""
        if not self.changes(x.shape):
            return e[x]
        padded = self.apply(e[x], fill)
        buffer = e.memory.allocate(x.dtype, padded.size, max(e.lanes(x), fill.width))
        e.assign([(buffer, padded)])
        return arrays.in_buffer(padded.shape, buffer)


@dataclasses.dataclass
class Addressing:
    """The dimension numbers that gather and scatter have in common."""

    window_dims: Sequence[int]  # of the gathered result, or of the scattered updates
    dropped_dims: Sequence[int]  # of the operand, which a window lacks
    batching: Sequence[tuple[int, int]]  # pairs of an operand's dimension and the indices'
    indexed_dims: Sequence[int]  # of the operand, one for each component of an index
    vector_dim: int  # of the indices

    def split(
        self, reader: Reader, indices: Array, coordinates: Coordinates, rank: int
    ) -> tuple[list[Index], dict[int, Value]]:
        """A point's place in the operand were its window at 0, and where the window does start."""
        window = iter([coordinates[d] for d in self.window_dims])
        at = [Index() if d in self.dropped_dims else next(window) for d in range(rank)]
        batch = [i for d, i in enumerate(coordinates) if d not in self.window_dims]
        for d, paired in self.batching:
            at[d] = batch[paired - (paired > self.vector_dim)]
        v, explicit = self.vector_dim, self.vector_dim < len(indices.shape)
        starts = {
            d: reader.get(indices, [*batch[:v], Index(k), *batch[v:]] if explicit else batch)
            for k, d in enumerate(self.indexed_dims)
        }
        return at, starts


def clamped(b: Builder, x: Value, most: int, *, rarely: bool = False) -> Index:
    """An integer of any type, forced into 0..most. `rarely` says that it is usually there."""
    if most == 0:
        return Index()
    if x.dtype not in ("i32", "ui32", "i64", "ui64"):
        x = elementwise.convert(b, x, "i32")
    limit = constant(x.dtype, most)

    def forced() -> Value:
        signed = DTYPES[x.dtype].kind == "i"
        positive = b.intrinsic("smax", x, constant(x.dtype, 0)) if signed else x
        return b.intrinsic("umin", positive, limit)

    if x.width > 1 or not (rarely and b.predicts_branches):
        return Index.of(elementwise.convert(b, forced(), "i32"))
    # A branch that is never taken keeps the clamp out of the address's latency.
    result = b.variable(x)
    with b.only_if(b.binary("icmp ugt", x, limit), rarely=True):
        b.set(result, forced())
    return Index.of(elementwise.convert(b, b.get(result), "i32"))


def slice_starts(
    e: Emitter, starts: Sequence[Var], shape: Sequence[int], sizes: Sequence[int]
) -> list[Index]:
    """The start of a slice, moved so that all of it lies within the array."""
    triples = zip(starts, shape, sizes, strict=True)
    return [clamped(e.b, Reader(e.b).scalar(e[x]), n - size, rarely=True) for x, n, size in triples]


def _view(
    e: Emitter, op: Op, source: Callable[[Coordinates], Coordinates], *, aligned: bool = False
) -> Array:
    x = e[op.operands[0]]

    def element(reader: Reader, point: Point) -> Value:
        return reader.get(x, source(point.coordinates))

    return arrays.derived(op.result.shape, x.dtype, element, [x], aligned=aligned)


RULES: dict[str, Rule] = {
    **dict.fromkeys(elementwise.OPERATIONS, pointwise),
    "blank": blank,
    "broadcast_in_dim": broadcast_in_dim,
    "concatenate": concatenate,
    "constant": literal,
    "dynamic_slice": dynamic_slice,
    "gather": gather,
    "iota": iota,
    "pad": pad,
    "reshape": reshape,
    "reverse": reverse,
    "slice": static_slice,
    "transpose": transpose,
}
