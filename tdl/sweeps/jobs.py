"""The functions of one run that the engines map over a block."""

from typing import Any, NamedTuple

import jax
import numpy as np

from tdl.buffers import buffers_in
from tdl.core import Record
from tdl.core.memo import remembered_by_shapes
from tdl.core.random import seed_key
from tdl.loop import Budget, Carry, Loop
from tdl.sweeps.states import STATE, plain, size_in_bytes, typed


class Job(NamedTuple):
    """A block of runs, as a grid tree."""

    loop: Loop
    seeds: Any


class Footprint(NamedTuple):
    """The bytes that one run needs."""

    state: int  # touched at every step
    buffers: int  # mostly idle
    measures: int


@jax.jit
def start(job: Job) -> Carry:
    return job.loop.start(seed_key(job.seeds))


def whole(job: Job) -> Record:
    return job.loop.advance(start(job))[1]


def whole_with_state(job: Job) -> Record:
    carry, measures = job.loop.advance(start(job))
    return Record(measures, **{STATE: plain(carry.learner)})


def begin(job: Job) -> Carry:
    """The first carry. Between pieces a carry is plain arrays, which a file can hold."""
    return plain(start(job))


@jax.jit
def advance(job: Job, carry: Carry, budget: Budget) -> Carry:
    return plain(job.loop.advance(typed(carry, start.eval_shape(job)), budget)[0])


@remembered_by_shapes
def footprint(job: Job) -> Footprint:
    """What one run of a job needs. `job` is one cell."""
    carry = start.eval_shape(job)
    total, buffers, measures = map(size_in_bytes, (carry, buffers_in(carry), carry.table))
    return Footprint(total - buffers - measures, buffers, measures)


@jax.jit
def any_progress(job: Job) -> Carry:
    """A carry that varies over all that it will come to depend on, since `advance` is a loop."""
    return advance(job, begin(job), Budget(*map(np.int32, (0, 1, 1))))
