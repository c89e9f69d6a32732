"""Operations that change part of an array, in place if its old value is no longer needed."""

import math

from tdl.fuse.codegen import arrays, elementwise
from tdl.fuse.codegen.arrays import SMALL, Array, Reader
from tdl.fuse.codegen.builder import Value, constant
from tdl.fuse.codegen.emitter import Emitter, Rule
from tdl.fuse.codegen.index import Index, Point
from tdl.fuse.codegen.ops.views import Addressing, clamped, slice_starts
from tdl.fuse.ir.graph import Op


def dynamic_update_slice(e: Emitter, op: Op) -> Array:
    x, update, *indices = op.operands
    buffer = e.claim(x, op)
    starts, source = slice_starts(e, indices, x.shape, update.shape), e[update]

    def body(at: list[Index]) -> None:
        target = Point.at([i.plus(start) for i, start in zip(at, starts, strict=True)], x.shape)
        buffer.store(e.b, target.flat, Reader(e.b).get(source, at))

    e.update(update.shape, buffer, body)
    return arrays.in_buffer(x.shape, buffer)


def scatter(e: Emitter, op: Op) -> Array:
    """Apply the updates in order. As in XLA, a window that is not wholly inside is skipped."""
    b, a, (x, indices, updates) = e.b, op.attrs, op.operands
    e.cheap(indices)
    e.cheap(updates)
    buffer = None if x in e.deferred and not e.is_sole_reader(x) else e.claim(x, op)
    if buffer and not x.size:
        return arrays.in_buffer(x.shape, buffer)
    dropped = a["inserted_window_dims"] + a["input_batching_dims"]
    batching = zip(a["input_batching_dims"], a["scatter_indices_batching_dims"], strict=True)
    indexed = a["scattered_dims_to_operand_dims"]
    addressing = Addressing(
        a["update_window_dims"], dropped, tuple(batching), indexed, a["index_vector_dim"]
    )
    # Along a dimension that no index moves, a window's elements are distinct and within bounds.
    kept = (d for d in range(len(x.shape)) if d not in dropped)
    spans = dict(zip(a["update_window_dims"], kept, strict=True))
    free = {d: target for d, target in spans.items() if target not in indexed}
    window = {target: updates.shape[d] for d, target in spans.items()}

    def locate(coordinates: list[Index]) -> tuple[list[Index], Value]:
        at, starts = addressing.split(Reader(b), e[indices], coordinates, len(x.shape))
        inside = constant("i1", 1)
        for d, start in starts.items():
            if start.dtype == "ui64":
                start = clamped(b, start, x.shape[d]).value(b)
            start = elementwise.convert(b, start, "i64")
            places = constant("i64", x.shape[d] - window.get(d, 1) + 1)
            inside = b.binary("and", inside, b.binary("icmp ult", start, places))
            at[d] = at[d].plus(Index.of(b.cast("trunc", start, "i32")))

        if inside.width > 1:  # Lanes that are masked off still need an address.
            for d in starts:
                at[d] = Index.of(b.select(inside, at[d].value(b), constant("i32", 0)))
        return at, inside

    def prepare(coordinates: list[Index]) -> list[Value]:
        at, inside = locate(coordinates)
        return [inside, Point.at(at, x.shape).flat.value(b), Reader(b).get(e[updates], coordinates)]

    if buffer is None:
        patches = []
        for i in range(updates.size):
            inside, place, update = prepare(list(Point.number(i, updates.shape).coordinates))
            patches.append((inside, b.select(inside, place, constant("i32", 0)), update))
        return arrays.patched(e[x], patches, lambda *pair: e.apply(op.regions[0], pair)[0])

    def one_place(coordinates: list[Index]) -> None:
        at, inside = locate(coordinates)

        def combine(window: list[Index]) -> None:
            for (d, target), i in zip(free.items(), window, strict=True):
                coordinates[d] = at[target] = i
            flat = Point.at(at, x.shape).flat
            pair = [buffer.load(b, flat), Reader(b).get(e[updates], coordinates)]
            buffer.store(b, flat, *e.apply(op.regions[0], pair))

        with b.only_if(inside) if inside.width == 1 else b.masked(inside):
            e.loops.each([updates.shape[d] for d in free], e.width(x.dtype, buffer.lanes), combine)

    def apply(place: Value, update: Value) -> None:
        flat = Index.of(place)
        buffer.store(b, flat, *e.apply(op.regions[0], [buffer.load(b, flat), update]))

    places = [1 if d in free else n for d, n in enumerate(updates.shape)]
    e.loops.sync()
    if (team := e.team) and math.prod(places) == updates.size > SMALL:
        team.in_turn(updates.size, lambda i: prepare(team.warp.unravel(i, places)), apply)
    else:
        e.loops.nest(places, None, 1, one_place)
    e.loops.sync()
    return arrays.in_buffer(x.shape, buffer)


RULES: dict[str, Rule] = {"dynamic_update_slice": dynamic_update_slice, "scatter": scatter}
