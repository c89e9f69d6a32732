"""The engines: two ways to run one `Loop` on a block of the grid."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from tdl import fuse
from tdl.core import Record
from tdl.fuse.targets.cpu import cores
from tdl.loop import Budget, Carry
from tdl.sweeps.grid import extent, lift
from tdl.sweeps.jobs import Footprint, Job, Program
from tdl.sweeps.states import STATE, size_in_bytes
from tdl.sweeps.threads import Stopped

if TYPE_CHECKING:
    from tdl.sweeps.directory import Checkpoint

Report: TypeAlias = Callable[[float], None]
"""Takes the share of a job that is done. It may raise, to end the job."""

ENGINES = ("auto", "fused", "xla")
LARGE_PRODUCT = 256**3
"""From this many multiplications on, XLA's blocked and threaded matrix products win."""

CARRY_BYTES = 2**27
"""The most that the runs of a block hold between pieces, on a CPU."""


class Engine:
    """Runs jobs of one shape in pieces. Between two pieces, the carry is all that a job has."""

    name: str
    piece_seconds = 0.1, 0.5
    """A piece is long enough to hide the cost of a call, and short enough for Ctrl-C."""

    def __init__(self, program: Program, rank: int, device: Any = None) -> None:
        self.program, self.rank, self.keep_state = program, rank, program.example.keep_state
        self.device = device or jax.local_devices()[0]
        self.on_cpu = self.device.platform == "cpu"
        self._compiling = threading.Lock()

    def most_runs(self, run: Footprint) -> int:
        """How many runs a block should hold at most."""
        raise NotImplementedError

    def room(self) -> int:
        """The bytes that a block's carry may take."""
        if self.on_cpu:
            return CARRY_BYTES
        return min(2**31, (self.device.memory_stats() or {}).get("bytes_limit", 2**34) // 8)

    def workers(self, runs: int) -> int:
        """How many blocks of this many runs keep the device busy."""
        raise NotImplementedError

    def start(self, job: Job) -> Carry:
        raise NotImplementedError

    def advance(self, job: Job, carry: Carry, budget: Budget) -> Carry:
        """Go on from `carry`, which must not be used again."""
        raise NotImplementedError

    def put(self, tree: Any) -> Any:
        """A job or a carry, where the engine reads it from."""
        return jax.device_put(tree, self.device)

    def run(self, job: Job, report: Report, checkpoint: "Checkpoint | None" = None) -> Record:
        """The measures, as a grid tree. A checkpoint is saved when due, and on `Stopped`."""
        horizon, job = job.loop.horizon, self.put(job)
        carry = self.start(job)
        if checkpoint and (saved := checkpoint.load(carry)):
            carry = self.put(saved)
        first, span, steps = int(np.asarray(carry.row).min()), 1, 256
        while first < horizon.rows:
            stop, began = min(first + span, horizon.rows), time.perf_counter()
            carry = self.advance(job, carry, Budget(*map(np.int32, (first, stop, steps))))
            first = int(np.asarray(carry.row).min())
            carry.highest.check(job.loop.agent, job.loop.env)
            seconds = time.perf_counter() - began
            # The pieces' sizes change nothing in the results, so they can follow the clock.
            if seconds < self.piece_seconds[0]:
                span, steps = (span, min(steps * 4, 2**30)) if first < stop else (span * 4, steps)
            elif seconds > self.piece_seconds[1]:
                span, steps = (span // 2, steps) if span > 1 else (1, max(steps // 2, 1))
            if first < horizon.rows:
                within = (
                    np.asarray(carry.totals.steps).min() / horizon.every if horizon.steps else 0
                )
                _pause(carry, (first + float(within)) / horizon.rows, report, checkpoint)
        state = {STATE: carry.learner} if self.keep_state else {}
        return jax.device_get(Record(carry.results, **state))


def _pause(carry: Carry, share: float, report: Report, checkpoint: "Checkpoint | None") -> None:
    try:
        report(share)
    except Stopped:
        if checkpoint:
            checkpoint.save(carry)
        raise
    if checkpoint and checkpoint.due():
        checkpoint.save(carry)


class XLA(Engine):
    """`jit(vmap(...))`. It runs wherever JAX does, and is the reference.

    Its carry has the seeds first. The selects in their loops would transpose it otherwise.
    """

    name = "xla"

    def __init__(self, program: Program, rank: int, device: Any = None) -> None:
        super().__init__(program, rank, device)
        self._compiled: set[Any] = set()

    def most_runs(self, run: Footprint) -> int:
        most = self.room() // sum(run)
        if not self.on_cpu:
            return most
        # A batch's step passes over all its state, which should stay near one core's cache. A large
        # run gains nothing from a batch, and alone it touches only the features that are active.
        return 1 if run.state > 2**17 else min(most, 2**21 // run.state)

    def workers(self, runs: int) -> int:
        return cores() if self.on_cpu else 1

    def run(self, job: Job, report: Report, checkpoint: "Checkpoint | None" = None) -> Record:
        def moved(tree: Any, source: int, target: int) -> Any:
            return jax.tree.map(lambda x: np.moveaxis(x, source, target), tree)

        seeds = self.rank - 1
        return moved(super().run(moved(job, seeds, 0), report, checkpoint), 0, seeds)

    def start(self, job: Job) -> Carry:
        with self._first(self.program.start_grid):
            return self.program.start_grid(job, self.rank)

    def advance(self, job: Job, carry: Carry, budget: Budget) -> Carry:
        with self._first(self.program.advance_grid):
            return self.program.advance_grid(job, carry, lift(budget, self.rank), self.rank)

    @contextlib.contextmanager
    def _first(self, function: Any) -> Iterator[None]:
        """Lets one thread make the first call, so that the others do not compile it too."""
        with self._compiling:
            if function not in self._compiled:
                yield
                self._compiled.add(function)
                return
        yield


class Fused(Engine):
    """The whole loop as one kernel. See `tdl.fuse`.

    Attributes:
        layout: All that the results' bits depend on. The first job decides it, if it is not set.
        long: Whether jobs take so long that they run in pieces, when there is a checkpoint.
    """

    name = "fused"
    piece_seconds = 0.25, 1.0
    layout: fuse.Layout | None = None
    long = False

    def __init__(self, program: Program, rank: int, device: Any = None) -> None:
        super().__init__(program, rank, device)
        self._maps: dict[Any, Any] = {}

    def most_runs(self, run: Footprint) -> int:
        # A run's state lives only as long as the run, so a block holds nothing but measures.
        return self.room() // 2 // (sum(run) if self.keep_state else run.measures + 1)

    def workers(self, runs: int) -> int:
        """A kernel takes every core that it has work for. One more covers the gaps between them."""
        if not self.on_cpu:
            return 1
        return 1 + -(-cores() // -(-runs // (self.layout.lanes if self.layout else 1)))

    def put(self, tree: Any) -> Any:
        return tree if self.on_cpu else super().put(tree)

    def run(self, job: Job, report: Report, checkpoint: "Checkpoint | None" = None) -> Record:
        """In one piece, with no carry in memory, unless it proves too long to risk losing."""
        with self._compiling:
            (whole := self.whole(job)).compile()
        if checkpoint is None:
            return jax.device_get(whole(job, report=report))
        began = time.perf_counter()

        def watch(share: float) -> None:
            report(share)
            patience = checkpoint.seconds * max(share or 0.5, 0.1)
            if share < 0.5 and time.perf_counter() - began > patience and self._can_pause(job):
                self.long = True
                raise _TooLong

        if not ((self.long or checkpoint.exists()) and self._can_pause(job)):
            with contextlib.suppress(_TooLong):
                return jax.device_get(whole(job, report=watch))
        return super().run(job, report, checkpoint)

    def whole(self, job: Job) -> fuse.GridMap:
        whole = self._map(self.program.whole, job)
        self.layout = whole.layout
        return whole

    def start(self, job: Job) -> Carry:
        begin, _, shapes = self._in_pieces(job)
        return self._widen(begin(job), shapes)

    def advance(self, job: Job, carry: Carry, budget: Budget) -> Carry:
        _, go_on, shapes = self._in_pieces(job)
        return self._widen(go_on(job, carry, lift(budget, self.rank)), shapes)

    def _widen(self, carry: Carry, shapes: Carry) -> Carry:
        xp: Any = np if self.on_cpu else jnp
        return jax.tree.map(lambda x, like: xp.broadcast_to(x, like.shape), carry, shapes)

    def _map(self, function: Callable[..., Any], *args: Any) -> fuse.GridMap:
        return fuse.GridMap(function, args, self.rank, device=self.device, layout=self.layout)

    def _in_pieces(self, job: Job) -> tuple[fuse.GridMap, fuse.GridMap, Carry]:
        leaves, structure = jax.tree.flatten(job)
        key = structure, tuple(x.shape for x in leaves)
        with self._compiling:
            if key not in self._maps:
                self.whole(job)  # The pieces follow its layout.
                budget = lift(Budget(*np.zeros(3, np.int32)), self.rank)
                begin = self._map(self.program.begin, job)
                shapes, wider = None, begin.results
                while wider != shapes:  # Until the carry varies over all that it depends on.
                    shapes = wider
                    carry = jax.tree.unflatten(begin.program.structure, shapes)
                    go_on = self._map(self.program.advance, job, carry, budget)
                    wider = list(map(_wider, shapes, go_on.results))
                begin.compile()
                go_on.compile()
                self._maps[key] = begin, go_on, carry
        return self._maps[key]

    def _can_pause(self, job: Job) -> bool:
        """Whether the job's carry fits in memory, and pieces round as one piece does."""
        _, go_on, shapes = self._in_pieces(job)
        runs = math.prod(extent(job, self.rank))
        fits = runs == 1 or size_in_bytes(shapes) <= 2 * self.room()
        return fits and go_on.layout == self.layout


def _wider(x: Any, y: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.broadcast_shapes(x.shape, y.shape), x.dtype)


class _TooLong(Exception):
    pass


def select(
    wanted: str, program: Program, device: Any, *, by_size: bool
) -> tuple[type[Engine], str]:
    """The engine for a program, and why "auto" took XLA, if it did.

    Unless `by_size` is set, it takes XLA only where it must.
    """
    if wanted == "xla":
        return XLA, ""
    try:
        fuse.check_device(device, proven=wanted == "auto")
        unsupported, product = program.survey
        if unsupported:
            raise fuse.Unsupported(unsupported)
    except fuse.Unsupported as error:
        if wanted == "fused":
            raise
        return XLA, str(error)
    if by_size and wanted == "auto" and product >= LARGE_PRODUCT:
        return XLA, f"XLA is faster at matrix products of {product:,} multiplications"
    return Fused, ""
