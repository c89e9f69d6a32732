"""Stage 4: walk the graph, and decide when a recipe is computed and which buffer it goes into.

Everything rests on one rule: a buffer is overwritten only when no live array still reads it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from tdl.fuse.codegen import arrays
from tdl.fuse.codegen.arrays import SMALL, Array, Reader
from tdl.fuse.codegen.builder import Builder, Value
from tdl.fuse.codegen.elementwise import MATH_COST
from tdl.fuse.codegen.gpu import barriers
from tdl.fuse.codegen.gpu.builder import GpuBuilder
from tdl.fuse.codegen.gpu.memory import GpuMemory, PrivateMemory
from tdl.fuse.codegen.gpu.team import Team, Thread
from tdl.fuse.codegen.index import Index, Point
from tdl.fuse.codegen.loops import Loops
from tdl.fuse.codegen.memory import Buffer, Memory
from tdl.fuse.ir.graph import DTYPES, Block, Op, Var, failing_as_unsupported
from tdl.fuse.layout import Layout

Rule: TypeAlias = Callable[["Emitter", Op], Array | list[Array]]
"""Emits an operation. It calls `stored`, `cheap` and `claim` before it takes any operand's array,
because those may move the arrays of other variables."""

CHEAP = 3
"""Up to this cost, computing an element again is better than storing and loading it."""
DEEPEST = 24
BACKWARDS = 2**13
"""An array of this many numbers crowds a first-level cache, and is written from its end."""
STORING = {"dynamic_update_slice", "reduce_window", "scatter", "sort"}
"""The operations that store their results even if those are small."""


class Emitter:
    """Generates the code of one run, or of as many runs as the layout has lanes."""

    def __init__(
        self,
        b: Builder,
        layout: Layout,
        rules: Mapping[str, Rule],
        varying: set[Var],
        shared: set[Var],
        poll: Callable[[], None],
    ) -> None:
        self.b, self.layout, self.rules, self.poll = b, layout, rules, poll
        self.varying, self.shared = varying, shared
        self.memory, self.loops = Memory(b, layout.fast_bytes), Loops(b)
        if isinstance(b, GpuBuilder):
            self.memory = GpuMemory(b, layout.fast_bytes)
            self.loops = Team(b, b.team, self.memory) if b.team > 1 else Thread(b)
        self.frames: list[dict[Var, Array]] = [{}]
        """The live arrays of each block that is being emitted, outermost first."""
        self.dying: set[Var] = set()
        """The variables that the current operation is the last to use."""
        self.reserved: list[Buffer] = []
        """The buffers that are being vacated."""
        self.deferred: set[Var] = set()
        """The variables that stay recipes for two iterations. See `tdl.fuse.ir.deferral`."""

    def __getitem__(self, var: Var) -> Array:
        return self.frames[-1][var]

    @property
    def team(self) -> Team | None:
        """The GPU threads that share the current operation, if several do."""
        return self.loops if isinstance(self.loops, Team) else None

    def finish(self) -> int:
        """Write the code that had to wait for all the rest. Returns the bytes of a run's arena."""
        if isinstance(self.memory, GpuMemory):
            buffers = self.memory.place()
            if self.team:
                barriers.emit_needed(self.team.b, buffers)
        return self.memory.arena_bytes

    def lanes(self, var: Var) -> int:
        return self.layout.lanes if var in self.varying else 1

    def width(self, dtype: str, lanes: int) -> int:
        """How many elements of an array one instruction can take."""
        return (
            1 if lanes > 1 else max(self.layout.vector_bytes // max(DTYPES[dtype].itemsize, 4), 1)
        )

    def block(self, block: Block, known: Mapping[Var, Array]) -> list[Array]:
        """Emit a block, given the arrays of its arguments and free variables."""
        inputs = [op.inputs() for op in block.ops]
        last_use = {var: i for i, used in enumerate([*inputs, block.results]) for var in used}
        frame, dying = {var: x for var, x in known.items() if var in last_use}, self.dying
        self.frames.append(frame)
        for i, op in enumerate(block.ops):
            self.dying = ended = {var for var in inputs[i] if last_use[var] == i}
            with failing_as_unsupported(op.origin or op.name):
                results = self._emit(op)
            for var in ended:
                frame.pop(var, None)
            pairs = zip(
                op.results, results if isinstance(results, list) else [results], strict=True
            )
            frame.update((var, array) for var, array in pairs if var in last_use)
            for var in op.results:
                if var in frame:
                    self._settle(var)
        self.frames.pop()
        self.dying = dying
        return [frame[var] for var in block.results]

    def apply(self, region: Block, xs: Sequence[Value]) -> list[Value]:
        """The results of a region that works on scalars, here for values of any width."""
        known = {var: self[var] for var in region.free()}
        known |= {arg: arrays.filled((), x) for arg, x in zip(region.args, xs, strict=True)}
        return [Reader(self.b).scalar(x) for x in self.block(region, known)]

    def stored(self, var: Var) -> None:
        """Compute `var` into a buffer now, unless it is in one."""
        if self[var].buffer is None:
            buffer = self._reusable(var, var, evict=False) or self.allocate(var)
            self.write([(buffer, self[var])])
            self.frames[-1][var] = arrays.in_buffer(var.shape, buffer)

    def cheap(self, var: Var, limit: int = CHEAP) -> None:
        """Prepare `var` for having its elements read more than once."""
        if self[var].cost > limit:
            self.stored(var)

    def claim(self, var: Var, op: Op) -> Buffer:
        """A buffer that holds the operand `var`, and that `op` may overwrite."""
        mine = var in self.dying and op.inputs().count(var) == 1
        buffer = (mine and self._reusable(var, op.result, evict=True)) or self.allocate(op.result)
        self.assign([(buffer, self[var])])
        return buffer

    def allocate(self, var: Var) -> Buffer:
        place = self.memory.private if var.size <= SMALL and not self.team else self.memory.allocate
        return place(var.dtype, var.size, self.lanes(var))

    def candidates(self, array: Array, var: Var) -> list[Buffer]:
        """The buffers that `array` could overwrite as `var`, element by element."""
        wanted = (var.dtype, var.size, self.lanes(var), True)
        return [
            buffer
            for buffer, aligned in array.reads.items()
            if aligned and (buffer.dtype, buffer.size, buffer.lanes, buffer.writable) == wanted
        ]

    def is_unread(self, buffer: Buffer, frames: Iterable[dict[Var, Array]] | None = None) -> bool:
        frames = self.frames if frames is None else frames
        return not any(buffer in x.reads for frame in frames for x in frame.values())

    def is_sole_reader(self, var: Var) -> bool:
        """Whether `var` is in a buffer that only small arrays still read, and computes those."""
        buffer = self[var].buffer
        return bool(buffer and var in self.dying and self.vacate(buffer, (var,), evict=False))

    def vacate(self, buffer: Buffer, ignored: Iterable[Var], *, evict: bool) -> bool:
        """Whether `buffer` can be overwritten. Its lazy readers are computed if that pays."""
        *outer, frame = self.frames
        if buffer in self.reserved or not self.is_unread(buffer, outer):
            return False
        readers = [var for var, x in frame.items() if buffer in x.reads and var not in ignored]
        # One eviction must not set off another, which could move the array that asked for it.
        most = 0 if self.reserved else 2 * buffer.size if evict else buffer.size // 2
        if sum(var.size for var in readers) > most or any(frame[var].buffer for var in readers):
            return False
        self.reserved.append(buffer)
        for var in readers:
            self.stored(var)
        self.reserved.pop()
        return True

    def assign(self, pairs: Sequence[tuple[Buffer, Array]]) -> None:
        """Write arrays to buffers as if all at once, although they may read those buffers."""
        pending = [(buffer, x) for buffer, x in pairs if x.buffer is not buffer and x.size]
        while pending:
            groups: dict[tuple[tuple[int, ...], int], list[tuple[Buffer, Array]]] = {}
            for buffer, x in pending:
                groups.setdefault((x.shape, buffer.lanes), []).append((buffer, x))
            for group in [*groups.values(), *([pair] for pair in pending)]:
                if not _hazards(group, pending):
                    self.write(group)
                    pending = [pair for pair in pending if pair not in group]
                    break
            else:
                # No order works, as in a swap. Copy the smallest array that is in the way.
                blockers = [pair for group in groups.values() for pair in _hazards(group, pending)]
                buffer, x = pair = min(blockers, key=lambda pair: pair[1].size)
                copy = self.memory.allocate(buffer.dtype, buffer.size, buffer.lanes)
                self.write([(copy, x)])
                pending[pending.index(pair)] = buffer, arrays.in_buffer(x.shape, copy)

    def write(self, pairs: Sequence[tuple[Buffer, Array]]) -> None:
        """One loop that computes arrays of one shape, and stores them."""
        buffer, first = pairs[0]
        shape = (first.size,) if all(x.flat for _, x in pairs) else first.shape

        patches = dict.fromkeys(patch for _, x in pairs for patch in x.patches)

        def compute(point: Point, left_out: Iterable[Value] = ()) -> tuple[Index, list[Value]]:
            reader = Reader(self.b, {(point.flat, patch) for patch in left_out})
            return point.flat, [reader.at(x, point) for _, x in pairs]

        def store(flat: Index, values: list[Value]) -> None:
            for (buffer, _), value in zip(pairs, values, strict=True):
                buffer.store(self.b, flat, value)

        def body(at: list[Index]) -> None:
            # Folds go forwards. So each pass begins in what the last one left in the cache.
            if buffer.size * buffer.lanes >= BACKWARDS and not isinstance(self.b, GpuBuilder):
                at = [i.from_end(n) for i, n in zip(at, shape, strict=True)]
            store(*compute(Point.at(at, shape), patches))

        # These come first, because the loop overwrites what they are computed from.
        mended = [compute(Point.unravel(self.b, patch, shape)) for patch in patches]
        self.update(shape, buffer, body)
        for flat, values in mended:
            store(flat, values)

    def update(
        self, shape: Sequence[int], buffer: Buffer, body: Callable[[list[Index]], None]
    ) -> None:
        """A loop over the points of `shape`, whose body stores into `buffer`."""
        self.loops.sync()
        self.loops.each(shape, self.width(buffer.dtype, buffer.lanes), body)
        self.loops.sync()

    def in_registers(self, array: Array) -> Array:
        return arrays.in_registers(array.shape, array.dtype, Reader(self.b).all(array))

    def _emit(self, op: Op) -> Array | list[Array]:
        rule, shared = self.rules[op.name], (self.memory, self.loops)
        if (
            self.team
            and op.name in STORING
            and all(x.size <= SMALL for x in op.operands + op.results)
        ):
            # Like scalars, these are computed by every thread, in its own registers.
            self.memory, self.loops = PrivateMemory(self.b, 0), Thread(self.b)
        results = rule(self, op)
        self.memory, self.loops = shared
        return results

    def _settle(self, var: Var) -> None:
        """Compute a new array now, if that is better than leaving it to its users."""
        array = self[var]
        if array.buffer and array.buffer.lanes != self.lanes(var):
            # It is a shared operand, passed on as a result that has a place for each lane.
            array = self.frames[-1][var] = dataclasses.replace(array, buffer=None)
        if var.size <= SMALL:
            if self._pays_as_vector(var):
                x = Reader(self.b).at(array, Point((), Index().spread(var.size)))
                xs = self.b.elements(self.b.splat(x, var.size))
                self.frames[-1][var] = arrays.in_registers(var.shape, var.dtype, xs)
            elif array.operands or array.reads or array.depth or not array.flat:
                self.frames[-1][var] = self.in_registers(array)
        elif array.depth > DEEPEST:
            self.stored(var)
        elif var in self.shared and var not in self.deferred:
            self.cheap(var)

    def _pays_as_vector(self, var: Var) -> bool:
        """Whether a small array fills a vector, or is so costly that a part of one will do."""
        array = self[var]
        fits = 1 < var.size <= self.width(var.dtype, self.lanes(var))
        elementwise = bool(array.operands) and array.flat
        return fits and elementwise and (var.size == SMALL or array.cost >= MATH_COST)

    def _reusable(self, var: Var, like: Var, *, evict: bool) -> Buffer | None:
        """A buffer that `var` is computed from, and that nothing else needs."""
        for buffer in self.candidates(self[var], like):
            if self.vacate(buffer, (var,), evict=evict):
                return buffer
        return None


def _hazards(
    group: Sequence[tuple[Buffer, Array]], pending: Sequence[tuple[Buffer, Array]]
) -> list[tuple[Buffer, Array]]:
    """The pending arrays that writing `group` in one loop would spoil."""
    return [
        pair
        for pair in pending
        for buffer, _ in group
        if buffer in pair[1].reads and not (pair in group and pair[1].reads[buffer])
    ]
