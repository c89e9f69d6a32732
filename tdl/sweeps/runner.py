"""Runs the blocks of a sweep on threads, devices and hosts, and gathers them in a fixed order."""

import contextlib
import functools
import importlib
import itertools
import math
import queue
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeAlias

import jax
import numpy as np

from tdl.core import memory
from tdl.loop.ranges import HIGHEST
from tdl.sweeps import plan, repeat, states, threads, variables
from tdl.sweeps.blocks import Block, blocks
from tdl.sweeps.engines import Engine, Report
from tdl.sweeps.files import Arrays
from tdl.sweeps.jobs import Job
from tdl.sweeps.plan import Part
from tdl.sweeps.progress import Progress, Wanted
from tdl.sweeps.request import Means, Request
from tdl.sweeps.results import Results

Chunked: TypeAlias = Generator[tuple[Block, Arrays], None, None]


class Runner:
    def __init__(self, request: Request, means: Means, check: Callable[[], None] | None) -> None:
        """`check` is called often, and raises if the sweep must end."""
        self.request, self.means, self.check = request, means, check
        self.progress = Progress(False, 0)
        self.under_way: dict[int, float] = {}

    def run(self, parts: Sequence[Part], results: Results | None, progress: Wanted) -> None:
        """Compute, or read, this shard's chunks of each part."""
        total = sum(block.runs for i, part in enumerate(parts) for block in self._own(part, i))
        if self.means.hosts > 1:
            from tdl.sweeps import hosts

            frame = self.request.frame
            shapes = [(part.work.shape, tuple(part.plan.block)) for part in parts]
            values = [
                x.tolist() for d in frame.dims for x in d.columns.values() if x.dtype != object
            ]
            hosts.agree(str((frame.configuration, frame.seeds, values, shapes, total)))
            if jax.process_index() and not callable(progress):
                progress = False
        with Progress(progress, total) as self.progress:
            for i, part in enumerate(parts):
                if results:
                    results.described |= variables.attributes(part.work.variables)
                gather = self._from_hosts if self.means.hosts > 1 else self._chunks
                with contextlib.closing(gather(part, self._own(part, i))) as chunks:
                    for block, chunk in chunks:
                        if results:
                            results.put(block.places, chunk)
                        self.under_way.pop(block.number, None)
                        self.progress.add(block.runs, found="note:found" in chunk)
                        self._tick()

    def recompute(self, part: Part, wanted: Sequence[Block]) -> Chunked:
        """Some blocks' chunks, without reading or writing any file."""
        return self._chunks(part._replace(chunks=None), iter(wanted))

    def _own(self, part: Part, offset: int) -> Iterator[Block]:
        index, count = self.means.shard
        every = blocks(part.places, part.plan.block)
        return (block for block in every if (block.number + offset) % count == index)

    def _tick(self) -> None:
        if self.check:
            self.check()
        self.progress.show(sum(self.under_way.copy().values()))

    def _from_hosts(self, part: Part, wanted: Iterator[Block]) -> Chunked:
        """The hosts take turns at blocks, and each receives them all."""
        from tdl.sweeps import hosts

        me, count = jax.process_index(), self.means.hosts
        wanted, ahead = itertools.tee(wanted)
        with contextlib.closing(
            self._chunks(part, itertools.islice(ahead, me, None, count))
        ) as own:
            while turn := list(itertools.islice(wanted, count)):
                chunks = hosts.exchange(next(own)[1] if me < len(turn) else {})
                for block, chunk in zip(turn, chunks, strict=False):
                    assert chunk is not None
                    yield block, chunk

    def _chunks(self, part: Part, wanted: Iterator[Block]) -> Chunked:
        work, shape = part.work, part.plan.block
        engines = plan.engines_for(part, self.means)
        # One block needs no threads, unless this one can import xarray while a kernel compiles.
        overlap = part.plan.engine == "fused" and "xarray" not in sys.modules
        if part.chunks is None and tuple(shape) == work.shape and not overlap:
            for block in wanted:
                report = functools.partial(self._report, block, self._tick)
                yield (
                    block,
                    self._compute(part, block, work.job(block.cut, shape), engines[0], report),
                )
            return
        free, stop = self._slots(part, engines), threading.Event()

        def watch() -> None:
            if stop.is_set():
                raise threads.Stopped

        def compute(block: Block, job: Job) -> tuple[Block, Arrays]:
            engine = free.get()
            try:
                report = functools.partial(self._report, block, watch)
                return block, self._compute(part, block, job, engine, report)
            finally:
                free.put(engine)

        def call(block: Block) -> Callable[[], tuple[Block, Arrays]]:
            if part.chunks and (chunk := part.chunks.read(block)) is not None:
                return lambda: (block, chunk | {"note:found": np.array("")})
            return functools.partial(compute, block, work.job(block.cut, shape))

        def while_waiting() -> None:
            importlib.import_module("xarray")
            self._tick()

        yield from threads.in_order(map(call, wanted), free.qsize(), stop, while_waiting)

    def _slots(self, part: Part, engines: Sequence[Engine]) -> "queue.SimpleQueue[Engine]":
        """An engine for each block that may run at once, from each device in turn."""
        runs, run, first = math.prod(part.plan.block), part.work.footprint, engines[0]
        carried = first.name == "xla" or (part.chunks is not None and plan.is_long(part.work))
        each = sum(run) if carried or first.keep_state else run.measures
        # A block is held as a carry and its successor, and its results wait for their turn.
        count = memory.how_many_fit(4 * runs * each, max(first.workers(runs), len(engines)))
        slots: queue.SimpleQueue[Engine] = queue.SimpleQueue()
        for engine in itertools.islice(itertools.cycle(engines), count):
            slots.put(engine)
        return slots

    def _report(self, block: Block, then: Callable[[], None], share: float) -> None:
        self.under_way[block.number] = share * block.runs
        then()

    def _compute(
        self, part: Part, block: Block, job: Job, engine: Engine, report: Report
    ) -> Arrays:
        work, stored = part.work, part.chunks
        seconds = self.means.checkpoint_seconds
        checkpoint = None
        if stored:
            maker = f"{engine.name} {work.program.identity.digest}"
            checkpoint = stored.checkpoint(block, maker, seconds)
        measured = engine.run(job, report, checkpoint)
        measured.pop(HIGHEST).check(job.loop.agent, job.loop.env)
        self.under_way[block.number] = block.runs
        if states.STATE in measured:
            measured[states.STATE] = states.pack(measured[states.STATE], work.rank)
        real = tuple(map(slice, block.sizes))  # The rest of a short block is padding.
        chunk = {name: values[real] for name, values in variables.flat(measured).items()}
        chunk = self.request.frame.reduction.apply(chunk, block.sizes, work.variables, work.horizon)
        notes = {"engine": engine.name, "engine_reason": part.plan.reason} | work.notes
        notes["execution"] = repeat.describe(work, job, engine, part.plan.block)
        chunk |= {f"note:{name}": np.array(text) for name, text in notes.items()}
        if stored:
            stored.write(block, chunk)
        return chunk
