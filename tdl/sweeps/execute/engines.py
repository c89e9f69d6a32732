"""The engines: two ways to run a program on a block of the grid."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from tdl import fuse
from tdl.core import Record, Tree
from tdl.fuse.targets.cpu import cores
from tdl.loop import Budget, Carry
from tdl.sweeps.execute.chunks import Checkpoint
from tdl.sweeps.execute.threads import Stopped, abandonable
from tdl.sweeps.grid.trees import extent, lift
from tdl.sweeps.programs.jitted import Footprint
from tdl.sweeps.programs.states import STATE, size_in_bytes

OnProgress: TypeAlias = Callable[[float], None]
"""Takes the share of a block that is done. It may raise, to end the block."""

CARRY_BYTES = 2**27
"""The most that the runs of a block hold between pieces, on a CPU."""


class Engine:
    """Runs blocks of one shape in pieces. Between two pieces, the carry is all that a block has."""

    name: str
    layout: fuse.Layout | None = None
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
        self.on_cpu = device.platform == "cpu"
        self._lock = threading.RLock()
        self._compiled: set[Any] = set()

    def most_runs(self, run: Footprint, keep_state: bool) -> int:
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

    def start(self, inputs: Tree) -> Carry:
        raise NotImplementedError

    def advance(self, inputs: Tree, carry: Carry, budget: Budget) -> Carry:
        """Go on from `carry`, which must not be used again."""
        raise NotImplementedError

    def put(self, tree: Any) -> Any:
        """Inputs or a carry, where the engine reads it from."""
        return jax.device_put(tree, self.device)

    def run(self, inputs: Tree, report: OnProgress, checkpoint: Checkpoint | None = None) -> Record:
        """The measures, as a grid tree. A checkpoint is saved when due, and on `Stopped`."""
        horizon, inputs = inputs.loop.horizon, self.put(inputs)
        carry = self.start(inputs)
        if checkpoint and (saved := checkpoint.load(carry)):
            carry = self.put(saved)
        first, span, steps = int(np.asarray(carry.row).min()), 1, 256
        while first < horizon.rows:
            stop, began = min(first + span, horizon.rows), time.perf_counter()
            carry = self.advance(inputs, carry, Budget(*map(np.int32, (first, stop, steps))))
            first = int(np.asarray(carry.row).min())
            carry.highest.check(inputs.loop.agent, inputs.loop.env)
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


def _pause(carry: Carry, share: float, report: OnProgress, checkpoint: Checkpoint | None) -> None:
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

    def most_runs(self, run: Footprint, keep_state: bool) -> int:
        if self.jitted.identity.varies_in_batches:
            return 1
        most = self.room() // sum(run)
        if not self.on_cpu:
            return most
        # A batch's step passes over all its state, which should stay near one core's cache. A large
        # run gains nothing from a batch, and alone it touches only the features that are active.
        return 1 if run.state > 2**17 else min(most, 2**21 // run.state)

    def workers(self, runs: int) -> int:
        return cores() if self.on_cpu else 1

    def run(self, inputs: Tree, report: OnProgress, checkpoint: Checkpoint | None = None) -> Record:
        def moved(tree: Any, source: int, target: int) -> Any:
            return jax.tree.map(lambda x: np.moveaxis(x, source, target), tree)

        seeds, run = self.rank - 1, super().run if self.jitted.pauses else self._at_once
        return moved(run(moved(inputs, seeds, 0), report, checkpoint), 0, seeds)

    def _at_once(self, inputs: Tree, report: OnProgress, checkpoint: Any) -> Record:
        whole, inputs = self.jitted.whole_grid, self.put(inputs)
        with self._first(whole):
            whole.lower(inputs, self.rank).compile()
        return abandonable(lambda: jax.device_get(whole(inputs, self.rank)), lambda: report(0))

    def start(self, inputs: Tree) -> Carry:
        with self._first(self.jitted.start_grid):
            return self.jitted.start_grid(inputs, self.rank)

    def advance(self, inputs: Tree, carry: Carry, budget: Budget) -> Carry:
        with self._first(self.jitted.advance_grid):
            return self.jitted.advance_grid(inputs, carry, lift(budget, self.rank), self.rank)


class Fused(Engine):
    """The whole loop as one kernel. See `tdl.fuse`.

    Attributes:
        layout: All that the results' bits depend on. The first block decides it, if it is not set.
        long: Whether blocks take so long that they run in pieces, when there is a checkpoint.
    """

    name = "fused"
    piece_seconds = 0.25, 1.0

    def __init__(self, *args: Any, layout: fuse.Layout | None = None, long: bool = False) -> None:
        super().__init__(*args)
        self.layout, self.long = layout, long
        self._maps: dict[Any, Any] = {}

    def most_runs(self, run: Footprint, keep_state: bool) -> int:
        # A run's state lives only as long as the run, so a block holds nothing but measures.
        return self.room() // 2 // (sum(run) if keep_state else run.measures + 1)

    def workers(self, runs: int) -> int:
        """A kernel takes every core that it has work for. One more covers the gaps between them."""
        if not self.on_cpu:
            return 1
        return 1 + -(-cores() // -(-runs // (self.layout.lanes if self.layout else 1)))

    def put(self, tree: Any) -> Any:
        return tree if self.on_cpu else super().put(tree)

    def run(self, inputs: Tree, report: OnProgress, checkpoint: Checkpoint | None = None) -> Record:
        """In one piece, with no carry in memory, unless it proves too long to risk losing."""
        with self._first(self.jitted.whole):
            (whole := self.whole(inputs)).compile()
        if checkpoint is None:
            return jax.device_get(whole(inputs, report=report))
        began = time.perf_counter()

        def watch(share: float) -> None:
            report(share)
            patience = checkpoint.seconds * max(share or 0.5, 0.1)
            if share < 0.5 and time.perf_counter() - began > patience and self._can_pause(inputs):
                self.long = True
                raise _TooLong

        if not ((self.long or checkpoint.exists()) and self._can_pause(inputs)):
            with contextlib.suppress(_TooLong):
                return jax.device_get(whole(inputs, report=watch))
        return super().run(inputs, report, checkpoint)

    def whole(self, inputs: Tree) -> fuse.GridMap:
        whole = self._map(self.jitted.whole, inputs)
        self.layout = whole.layout
        return whole

    def start(self, inputs: Tree) -> Carry:
        begin, _, shapes = self._in_pieces(inputs)
        return self._widen(begin(inputs), shapes)

    def advance(self, inputs: Tree, carry: Carry, budget: Budget) -> Carry:
        _, go_on, shapes = self._in_pieces(inputs)
        return self._widen(go_on(inputs, carry, lift(budget, self.rank)), shapes)

    def _widen(self, carry: Carry, shapes: Carry) -> Carry:
        xp: Any = np if self.on_cpu else jnp
        return jax.tree.map(lambda x, like: xp.broadcast_to(x, like.shape), carry, shapes)

    def _map(self, function: Callable[..., Any], *args: Any) -> fuse.GridMap:
        return fuse.GridMap(function, args, self.rank, device=self.device, layout=self.layout)

    def _in_pieces(self, inputs: Tree) -> tuple[fuse.GridMap, fuse.GridMap, Carry]:
        leaves, structure = jax.tree.flatten(inputs)
        key = structure, tuple(x.shape for x in leaves)
        with self._lock:
            if key not in self._maps:
                self.whole(inputs)  # The pieces follow its layout.
                budget = lift(Budget(*np.zeros(3, np.int32)), self.rank)
                begin = self._map(self.jitted.begin, inputs)
                shapes, wider = None, begin.results
                while wider != shapes:  # Until the carry varies over all that it depends on.
                    shapes = wider
                    carry = jax.tree.unflatten(begin.program.structure, shapes)
                    go_on = self._map(self.jitted.advance, inputs, carry, budget)
                    wider = list(map(_wider, shapes, go_on.results))
                with self.compiling():
                    begin.compile()
                    go_on.compile()
                self._maps[key] = begin, go_on, carry
        return self._maps[key]

    def _can_pause(self, inputs: Tree) -> bool:
        """Whether the block's carry fits in memory, and pieces round as one piece does."""
        try:
            _, go_on, shapes = self._in_pieces(inputs)
        except Exception:  # The compiler has failed, and the kernel in one piece will still do.
            return False
        runs = math.prod(extent(inputs, self.rank))
        fits = runs == 1 or size_in_bytes(shapes) <= 2 * self.room()
        return fits and go_on.layout == self.layout


def _wider(x: Any, y: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.broadcast_shapes(x.shape, y.shape), x.dtype)


class _TooLong(Exception):
    pass
