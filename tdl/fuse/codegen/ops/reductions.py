"""Operations that fold many elements into each result."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tdl.fuse.codegen import arrays
from tdl.fuse.codegen.arrays import SMALL, Array, Reader
from tdl.fuse.codegen.builder import Value, constant
from tdl.fuse.codegen.emitter import Emitter, Rule
from tdl.fuse.codegen.gpu.builder import WARP
from tdl.fuse.codegen.gpu.team import Team
from tdl.fuse.codegen.index import Index, Point, last_axis
from tdl.fuse.codegen.loops import ACCUMULATORS, BLOCK, Combine, Values
from tdl.fuse.codegen.memory import Buffer
from tdl.fuse.ir.graph import DTYPES, Block, Op

COMMUTATIVE = {"add", "multiply", "maximum", "minimum", "and", "or", "xor"}
NEUTRAL = {"add": 0, "multiply": 1, "maximum": -math.inf, "minimum": math.inf}
TOTALS = 16
"""The vectors of totals in a tile, which leave half of AVX-512's registers for its operands."""
FEWEST_SHARED = 8
"""The items of a fold that GPU threads share."""
SHUFFLES, STRIDED = 15, 4
"""As so many items: a warp's merging of its totals, and an item that does not coalesce."""


@dataclass
class Fold:
    """Each result element is `first`, combined with an item for each point of the shape `inner`."""

    inner: Sequence[int]
    first: Values
    accumulate: Callable[[Values | None, list[Index], list[Index]], Values]
    """Takes the totals or None, a result's coordinates and an item's."""
    combine: Combine | None
    """Merges two totals. None if the items must come in order."""
    result_axis: int | None
    """The result's axis along which items are neighbours in memory, if it is not an inner one."""
    neutral: bool = True
    """Whether `first` can be left out if there are items."""
    is_sum: bool = False
    narrow: bool = False
    """Whether too few results are computed at once to keep the adders busy."""
    join: Combine | None = None
    """Where there is no `combine`, this may merge the totals of neighbouring stretches of items."""

    @property
    def rounds(self) -> bool:
        return self.is_sum and DTYPES[self.first[0].dtype].kind in "fc"


def reduce(e: Emitter, op: Op) -> list[Array]:
    count, dims = len(op.results), sorted(op.attrs["dimensions"])
    xs, shape = [e[x] for x in op.operands[:count]], op.operands[0].shape
    kept = [d for d in range(len(shape)) if d not in dims]
    whole = op.result.size == 1 and all(x.flat for x in xs)

    def items(outer: list[Index], inner: list[Index]) -> Values:
        if whole:
            point = Point((), inner[0])
        else:
            at = dict(zip(kept + dims, outer + inner, strict=True))
            point = Point.at([at[d] for d in range(len(shape))], shape)
        reader = Reader(e.b)
        return [reader.at(x, point) for x in xs]

    inner = [xs[0].size] if whole else [shape[d] for d in dims]
    first = [Reader(e.b).scalar(e[x]) for x in op.operands[count:]]
    last = last_axis(shape)
    axis = kept.index(last) if last in kept else None
    return emit_fold(e, op, fold_by(e, op.regions[0], inner, first, items, axis))


def fold_by(
    e: Emitter,
    region: Block,
    inner: Sequence[int],
    first: Values,
    items: Callable[[list[Index], list[Index]], Values],
    result_axis: int | None,
) -> Fold:
    """The fold that combines `items` by a region."""

    def combine(totals: Values, others: Values) -> Values:
        return e.apply(region, totals + others)

    def accumulate(totals: Values | None, outer: list[Index], within: list[Index]) -> Values:
        return items(outer, within) if totals is None else combine(totals, items(outer, within))

    if not _commutes(region):
        return Fold(inner, first, accumulate, None, result_axis, neutral=False, join=combine)
    neutral, is_sum = _is_neutral(region, *first), region.ops[0].name == "add"
    return Fold(inner, first, accumulate, combine, result_axis, neutral, is_sum)


def emit_fold(e: Emitter, op: Op, fold: Fold, shape: tuple[int, ...] = ()) -> list[Array]:
    """The results. To the fold they may have another `shape`, of the same size."""
    results = _emit_fold(e, op, fold, shape or op.result.shape)
    return [replace(x, shape=op.result.shape) for x in results]


def _emit_fold(e: Emitter, op: Op, fold: Fold, shape: tuple[int, ...]) -> list[Array]:
    lanes = e.lanes(op.result)
    if 0 in fold.inner:
        return [arrays.filled(shape, x) for x in fold.first]
    width = e.width(op.result.dtype, lanes)
    width *= ACCUMULATORS if width > 1 else 1
    at_once = lanes if fold.result_axis is None or lanes > 1 else shape[fold.result_axis]
    # Any number of lanes sums in one order, so that it can follow the cores and change no bit.
    fold = replace(fold, narrow=lanes > 1 or at_once <= 2 * e.width("f32", 1))
    few = op.result.size <= SMALL
    if few and (
        fold.result_axis is None or shape[fold.result_axis] != op.result.size or width == 1
    ):
        points = [list(Point.number(i, shape).coordinates) for i in range(op.result.size)]
        rows = [
            _shared_total(e, e.team, fold, at)
            if e.team
            else _total(e, fold, at, lanes, width if lanes == 1 else 0)
            for at in points
        ]
        return [
            arrays.in_registers(shape, x.dtype, [row[i] for row in rows])
            for i, x in enumerate(op.results)
        ]
    buffers = [e.allocate(x) for x in op.results]
    if e.team:
        _fold_in_team(e, e.team, fold, shape, buffers)
        return [arrays.in_buffer(shape, buffer) for buffer in buffers]
    axis = fold.result_axis
    across = axis is not None and width > 1
    # Several rows at once share their loads, and no row's additions wait for another's.
    register = e.width(op.result.dtype, 1)
    most = TOTALS if e.layout.vector_bytes >= 64 else TOTALS // 2
    tile_width = min(width, most * register // ACCUMULATORS)
    vectors = -(-min(at_once, tile_width if across else at_once) // register)
    rows_axis, height = _tile(shape, axis if across else None, max(most // max(vectors, 2), 4))
    if rows_axis is None or not (fold.combine and (lanes > 1 or across)):
        rows_axis = None
        width *= 2 if across else 1  # Wider stretches of each row, which memory delivers faster.
    else:
        fold, width = _tiled(fold, rows_axis, height), tile_width

    def body(at: list[Index]) -> None:
        wide, rows = max([lanes] + [i.width for i in at]), [at]
        if rows_axis is not None:
            at[rows_axis] = at[rows_axis].tile(e.b, height, shape[rows_axis])
            rows = _rows(at, rows_axis, height)
        totals = _total(e, fold, at, wide, 0 if across or lanes > 1 else width)
        for (row, buffer), x in zip(itertools.product(rows, buffers), totals, strict=True):
            buffer.store(e.b, Point.at(row, shape).flat, x)

    counts = [-(-n // height) if d == rows_axis else n for d, n in enumerate(shape)]
    if axis is None or not across:
        e.loops.nest(counts, None, width, body)
        return [arrays.in_buffer(shape, buffer) for buffer in buffers]
    for start, size, times in _stretches(shape[axis], width, e.width(op.result.dtype, 1)):

        def shifted(at: list[Index], start: int = start) -> None:
            body([i.plus(start) if d == axis else i for d, i in enumerate(at)])

        e.loops.nest([*counts[:axis], size * times, *counts[axis + 1 :]], axis, size, shifted)
    return [arrays.in_buffer(shape, buffer) for buffer in buffers]


def _fold_in_team(
    e: Emitter, team: Team, fold: Fold, shape: tuple[int, ...], buffers: Sequence[Buffer]
) -> None:
    """Each result goes to a thread, or to a warp if that takes fewer steps."""
    results, n = math.prod(shape), math.prod(fold.inner)
    apart, together = (STRIDED, 1) if fold.result_axis is None else (1, STRIDED)
    by_thread = -(-results // team.size) * n * apart
    by_warp = -(-results * WARP // team.size) * (n / WARP * together + SHUFFLES)

    def store(at: list[Index], totals: Values) -> None:
        for buffer, x in zip(buffers, totals, strict=True):
            buffer.store(e.b, Point.at(at, shape).flat, x)

    team.sync()
    if by_warp < by_thread and (fold.combine or fold.join):
        team.each_by_warp(shape, lambda at: store(at, _shared_total(e, team.warp, fold, at)))
    else:
        team.each(shape, 1, lambda at: store(at, _total(e, fold, at, 1, 0)))
    team.sync()


def _shared_total(e: Emitter, team: Team, fold: Fold, outer: list[Index]) -> Values:
    """One result, which all the threads of a team work on, and all get."""
    n, merge = math.prod(fold.inner), fold.combine or fold.join
    if merge is None or n < FEWEST_SHARED:
        return _total(e, fold, outer, 1, 0)

    def accumulate(totals: Values | None, i: Index) -> Values:
        return fold.accumulate(totals, outer, team.unravel(i, fold.inner))

    if fold.combine:
        totals = team.fold_unordered(n, 1, accumulate, merge, BLOCK if fold.rounds else 0)
    else:
        totals = team.fold_ordered(n, accumulate, merge)
    return totals if fold.neutral else merge(fold.first, totals)


def _stretches(n: int, most: int, register: int) -> list[tuple[int, int, int]]:
    """Vectors that cover n elements: their first element, their width, and how many there are.

    LLVM takes a loop's totals apart unless they fit one register or number a power of two. So the
    last vector is such a one, and overlaps the one before it.
    """
    if n <= register:
        return [(0, n, 1)]
    width = min(most, 1 << n.bit_length() - 1)
    last = 1 << (n % width - 1).bit_length()
    return [(0, width, n // width), *[(n - last, last, 1)] * (n % width > 0)]


def _tile(shape: Sequence[int], taken: int | None, most: int) -> tuple[int | None, int]:
    """The axis with the most rows for each tile, and the tiles' height. The last may overlap."""
    tiles = {d: -(-n // most) for d, n in enumerate(shape) if d != taken and n > 1}
    axis = max(tiles, key=lambda d: (shape[d] / tiles[d], d), default=None)
    return axis, 1 if axis is None else -(-shape[axis] // tiles[axis])


def _rows(at: list[Index], axis: int, height: int) -> list[list[Index]]:
    """The points of the tile that begins here."""
    return [[*at[:axis], at[axis].plus(k), *at[axis + 1 :]] for k in range(height)]


def _tiled(fold: Fold, axis: int, height: int) -> Fold:
    """A commutative fold of one array, as one of `height` neighbouring results at once."""
    combine = fold.combine
    assert combine is not None

    def accumulate(totals: Values | None, outer: list[Index], inner: list[Index]) -> Values:
        rows = enumerate(_rows(outer, axis, height))
        return [fold.accumulate(totals and [totals[k]], row, inner)[0] for k, row in rows]

    def combine_each(xs: Values, ys: Values) -> Values:
        return [combine([x], [y])[0] for x, y in zip(xs, ys, strict=True)]

    return replace(
        fold,
        first=fold.first * height,
        accumulate=accumulate,
        combine=combine_each,
        narrow=False,
    )


def _in_memory_order(fold: Fold, width: int) -> Fold:
    """With long rows cut into vectors, so that no vector makes its own pass over all the rows."""
    *rows, n = fold.inner
    if n <= width or n % width:
        return fold

    def accumulate(totals: Values | None, outer: list[Index], inner: list[Index]) -> Values:
        *row, vector, i = inner
        return fold.accumulate(totals, outer, [*row, vector.times(width).plus(i)])

    return replace(fold, inner=[*rows, n // width, width], accumulate=accumulate)


def _total(e: Emitter, fold: Fold, outer: list[Index], lanes: int, width: int) -> Values:
    """One result, of `lanes` elements. A `width` above 0 lets one inner axis be parallel."""
    if fold.combine and width > SMALL and math.prod(fold.inner[:-1]) > 1:
        fold = _in_memory_order(fold, width)
    axes, combine = list(range(len(fold.inner))), fold.combine
    if parallel := bool(combine and width and max(fold.inner, default=0) > SMALL):
        # It goes outermost, so that the vectors of totals are folded only once.
        axes.insert(0, axes.pop(e.loops.best_axis(fold.inner, SMALL + 1)))

    def level(totals: Values | None, at: dict[int, Index]) -> Values:
        if len(at) == len(axes):
            return fold.accumulate(totals, outer, [at[d] for d in sorted(at)])
        axis = axes[len(at)]
        n, wide = fold.inner[axis], max([lanes] + [i.width for i in at.values()])
        terms = math.prod(fold.inner[d] for d in axes[len(at) + 1 :])
        block = max(BLOCK // terms, 1) if fold.rounds else 0

        def deeper(totals: Values | None, i: Index) -> Values:
            return level(totals, at | {axis: i})

        if combine and parallel and not at:
            parts = [e.loops.fold_unordered(n, width, deeper, combine, block)]
        elif combine and n <= SMALL and axis == axes[-1]:
            parts = [deeper(None, Index(i)) for i in range(n)]
        elif combine and n >= 4 * ACCUMULATORS and axis == axes[-1] and fold.narrow:
            parts = e.loops.fold_interleaved(n, deeper, wide, block)
        else:
            return e.loops.fold(totals, n, deeper, wide, block)
        parts += [totals] if totals else []
        while len(parts) > 1:  # In pairs, which takes less time than in a row.
            parts = [*parts[2:], combine(*parts[:2])]
        return parts[0]

    return level(None if fold.neutral else fold.first, {})


def _is_neutral(region: Block, first: Value) -> bool:
    """Whether a commutative fold's first value is known to make no difference."""
    number = NEUTRAL.get(region.ops[0].name) if first.dtype.startswith("f") else None
    return number is not None and first == constant(first.dtype, number)


def _commutes(region: Block) -> bool:
    if len(region.ops) != 1:
        return False
    (op,) = region.ops
    return (
        op.name in COMMUTATIVE
        and set(op.operands) == set(region.args)
        and region.results == op.results
    )


RULES: dict[str, Rule] = {"reduce": reduce}
