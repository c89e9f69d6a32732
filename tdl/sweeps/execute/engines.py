"""What the two engines share: running a block of the grid in pieces."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
import numpy as np

from tdl import fuse
from tdl.core import Record, Tree
from tdl.fuse import devices
from tdl.loop import Budget, Carry
from tdl.sweeps.execute.chunks import Checkpoint
from tdl.sweeps.execute.threads import Stopped
from tdl.sweeps.programs.jitted import Footprint
from tdl.sweeps.programs.states import STATE

OnProgress: TypeAlias = Callable[[float], None]
"""Takes the share of a block that is done. It may raise, to end the block."""

CARRY_BYTES = 2**27
"""The most that the runs of a block hold between pieces, on a CPU."""


class Engine:
    """Runs blocks of one shape in pieces. Between two pieces, the carry is all that a block has."""

    name: str
    layout: fuse.Layout | None = None
    seeds_first = False
    """Whether its carry has the seeds as its first axis, and not as the grid's last."""
    piece_seconds = 0.1, 0.5
    """A piece is long enough to hide the cost of a call, and short enough for Ctrl-C."""

    def __init__(
        self,
        jitted: Any,
        rank: int,
        device: Any,
        compiling: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        """Whatever the engine compiles, it does within `compiling()`."""
        self.jitted, self.rank, self.device, self.compiling = jitted, rank, device, compiling
        self.on_cpu = devices.platform(device) == "cpu"
        self._lock = threading.RLock()
        self._compiled: set[Any] = set()

    def most_runs(self, run: Footprint, keep_state: bool) -> int:
        """How many runs a block should hold at most."""
        raise NotImplementedError

    def room(self) -> int:
        """The bytes that a block's carry may take."""
        if self.on_cpu:
            return CARRY_BYTES
        return min(2**31, devices.total_bytes(self.device) // 8)

    def workers(self, runs: int) -> int:
        """How many blocks of this many runs keep the device busy."""
        raise NotImplementedError

    def start(self, inputs: Tree) -> Carry:
        raise NotImplementedError

    def advance(self, inputs: Tree, carry: Carry, budget: Budget) -> Carry:
        """Go on from `carry`, which must not be used again."""
        raise NotImplementedError

    def pieces(self, inputs: Tree, carry: Carry, stop: int) -> Iterator[Carry]:
        """The carry after each piece, until every run has reached row `stop`."""
        first, span, steps = first_row(carry), 1, 256
        while first < stop:
            end, began = min(first + span, stop), time.perf_counter()
            carry = self.advance(inputs, carry, Budget(*map(np.int32, (first, end, steps))))
            first = first_row(carry)
            seconds = time.perf_counter() - began
            # The pieces' sizes change nothing in the results, so they can follow the clock.
            if seconds < self.piece_seconds[0]:
                span, steps = (span, min(steps * 4, 2**30)) if first < end else (span * 4, steps)
            elif seconds > self.piece_seconds[1]:
                span, steps = (span // 2, steps) if span > 1 else (1, max(steps // 2, 1))
            yield carry

    def put(self, tree: Any) -> Any:
        """Inputs or a carry, where the engine reads it from."""
        return jax.device_put(tree, self.device)

    def run(self, inputs: Tree, report: OnProgress, checkpoint: Checkpoint | None = None) -> Record:
        """The measures, as a grid tree. A checkpoint is saved when due, and on `Stopped`."""
        horizon, inputs = inputs.loop.horizon, self.put(inputs)
        carry = self.start(inputs)
        if checkpoint and (saved := checkpoint.load(carry)):
            carry = self.put(saved)
        keep_at = checkpoint.keep_at if checkpoint else 0
        for stop in (keep_at, horizon.rows):
            pieces = self.pieces(inputs, carry, stop)
            for carry in pieces:
                first = first_row(carry)
                carry.highest.check(inputs.loop.agent, inputs.loop.env)
                if checkpoint and first == stop == keep_at:
                    checkpoint.keep(carry)
                if first < horizon.rows:
                    within = first_step(carry) / horizon.every if horizon.steps else 0
                    _pause(carry, (first + within) / horizon.rows, report, checkpoint)
        state = {STATE: carry.learner} if inputs.keep_state else {}
        return jax.device_get(Record(carry.results, **state))

    @contextlib.contextmanager
    def _first(self, function: Any) -> Iterator[None]:
        """Lets one thread make the first call, so that the others do not compile it too."""
        with self._lock:
            if function not in self._compiled:
                with self.compiling():
                    yield
                self._compiled.add(function)
                return
        yield


def first_row(carry: Carry) -> int:
    """The row of the run that is furthest behind."""
    return int(np.asarray(carry.row).min())


def first_step(carry: Carry) -> int:
    """The fewest steps that a run has taken in its row."""
    return int(np.asarray(carry.totals.steps).min())


def _pause(carry: Carry, share: float, report: OnProgress, checkpoint: Checkpoint | None) -> None:
    try:
        report(share)
    except Stopped:
        if checkpoint:
            checkpoint.save(carry)
        raise
    if checkpoint and checkpoint.due():
        checkpoint.save(carry)
