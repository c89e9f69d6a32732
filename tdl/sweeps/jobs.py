"""The functions of one run that the engines map over a block."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from tdl import fuse
from tdl._jax.authorship import is_stock
from tdl._jax.buffers import buffers_in
from tdl._jax.compiling import anew, current
from tdl._jax.identity import Identity, identify
from tdl._jax.memo import remembered_by_shapes
from tdl.core import Record, Struct, field
from tdl.core.random import seed_key
from tdl.loop import Budget, Carry, Loop
from tdl.sweeps import xla
from tdl.sweeps.states import STATE, plain, size_in_bytes, typed


class Job(Struct):
    """A block of runs, as a grid tree."""

    loop: Loop
    seeds: Any
    keep_state: bool = field(static=True)


class Footprint(NamedTuple):
    """The bytes that one run needs."""

    state: int  # touched at every step
    buffers: int  # mostly idle
    measures: int


class Program:
    """The functions of one kind of run. Each is traced once, and keeps its compiled code.

    Attributes:
        traced: The trace of `whole`, which both identifies the program and is what runs.
    """

    def __init__(self, example: Job) -> None:
        self.start = jax.jit(anew(_start))
        self.whole = jax.jit(self._whole, keep_unused=True)
        self.advance = jax.jit(self._advance)
        self.any_progress = jax.jit(self._any_progress)
        self.start_grid = jax.jit(self._start_grid, static_argnames="rank")
        self.advance_grid = jax.jit(
            self._advance_grid, static_argnames="rank", donate_argnames="carry"
        )
        self.example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)

    @functools.cached_property
    def traced(self) -> Any:
        return self.whole.trace(self.example)

    @functools.cached_property
    def identity(self) -> Identity:
        return identify(self.traced)[0]

    @functools.cached_property
    def carry(self) -> Carry:
        """The shapes and types of one run's carry."""
        return self.start.eval_shape(self.example)

    @functools.cached_property
    def footprint(self) -> Footprint:
        carry = self.carry
        total, buffers, measures = map(size_in_bytes, (carry, buffers_in(carry), carry.table))
        kept = size_in_bytes(carry.measures)
        return Footprint(total - buffers - measures, buffers + measures - kept, kept)

    @functools.cached_property
    def survey(self) -> tuple[str, int]:
        """Why the fused engine cannot run it, or else the size of its largest matrix product."""
        try:
            return "", fuse.trace(self.whole, [self.example]).largest_matrix_product
        except fuse.Unsupported as error:
            return str(error), 0

    def check(self) -> None:
        """Raise if the agent and the environment do not fit together."""
        self.any_progress.eval_shape(self.example)

    def begin(self, job: Job) -> Carry:
        """The first carry. Between pieces a carry is plain arrays, which a file can hold."""
        return plain(self.start(job))

    def _any_progress(self, job: Job) -> Carry:
        """A carry that varies over all that it will come to depend on, as `advance` is a loop."""
        return self.advance(job, self.begin(job), Budget(*map(np.int32, (0, 1, 1))))

    def _whole(self, job: Job) -> Record:
        carry, measures = job.loop.advance(self.start(job))
        return Record(measures, **{STATE: plain(carry.learner)}) if job.keep_state else measures

    def _advance(self, job: Job, carry: Carry, budget: Budget) -> Carry:
        return plain(job.loop.advance(typed(carry, self.carry), budget)[0])

    def _start_grid(self, job: Job, rank: int) -> Carry:
        return xla.grid_map(self.begin, rank, xla.grid_shapes(self.any_progress, rank, job), job)

    def _advance_grid(self, job: Job, carry: Carry, budget: Budget, rank: int) -> Carry:
        return xla.grid_map(self.advance, rank, carry, job, carry, budget)


@remembered_by_shapes
def program_of(example: Job) -> Program:
    """The program of jobs like this one cell, for their code as it is now."""
    if is_stock(example):
        return Program(example)
    return current(lambda: Program(example), lambda program: program.traced, Program)


def _start(job: Job) -> Carry:
    return job.loop.start(seed_key(job.seeds))
