"""Kernels for the host: a thread on each core, taking items from a common counter."""

import concurrent.futures
import ctypes
import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as binding
import numpy as np

from tdl.fuse.codegen import kernel
from tdl.fuse.codegen.builder import Builder, Value, constant
from tdl.fuse.codegen.kernel import Signature
from tdl.fuse.codegen.memory import ALIGNMENT
from tdl.fuse.devices import affinity, cores
from tdl.fuse.ir.graph import failing_as_unsupported
from tdl.fuse.layout import Layout
from tdl.fuse.program import Flags, Program
from tdl.fuse.targets import llvm

STOP = 16
"""A sweep's counter of items is at word 0, and its stop flag here, two cache lines on."""
CACHE_BYTES = 2**15
"""What the first-level data cache of any current core holds."""
LANE_WIDTHS = (4, 8, 16, 32, 64, 128)
SHARED_COST = 24
"""The work that lanes share, such as random numbers, as so many lanes' worth."""
SHARED_BYTES = 2**23

SMALL_STATE, LARGE_STATE = 3 * 2**10, 24 * 2**10


class Host:
    """The CPU that this process runs on."""

    platform = "cpu"

    def layout(
        self, program: Program, runs: int, alike: int, within: Flags, among: Flags
    ) -> Layout:
        """The layout for `runs` runs, in groups of `alike` that follow the same path.

        `within` and `among` flag the arguments that differ within a group, and among all runs.
        """
        vector_bytes = _vector_bytes()
        # A step passes over a few arrays of this size, such as weights and their trace.
        hot = 2 * program.hot_bytes(within)
        least = vector_bytes // 4
        apart = alike < 3 and _lanes_pay_apart(program, runs / least / cores(), among)
        if apart and _fits(program, least, among):
            return Layout(least, vector_bytes, divergent=True)
        fitting = [n for n in LANE_WIDTHS if n <= least or n * hot <= CACHE_BYTES]
        fitting = [n for n in fitting if _fits(program, n, within)] or [1]
        if program.defers_passes:  # Two iterations' factors must fit in the registers.
            fitting = [n for n in fitting if n <= 4 * least]

        def duration(lanes: int) -> float:
            items = runs // alike * -(-alike // lanes)
            return max(items / cores(), 1) * (max(lanes, least) + SHARED_COST)

        lanes = min(fitting, key=duration)
        # One run with big arrays fills the vectors itself, and stays in the cache.
        if alike == 1 or (lanes * hot > CACHE_BYTES and (hot <= CACHE_BYTES or alike < lanes)):
            lanes = 1
        return Layout(lanes, vector_bytes)

    def layouts(self) -> dict[str, Layout]:
        """One of each kind that `layout` gives, by name."""
        width = _vector_bytes()
        return {
            "a run at a time": Layout(1, width),
            "lanes": Layout(4, width),
            "lanes with masks": Layout(width // 4, width, divergent=True),
        }

    def describe(self) -> dict[str, str]:
        return {"processor": binding.get_host_cpu_name(), "cores": str(cores())}

    def compile(self, program: Program, signature: Signature) -> "Kernel":
        return Kernel(program, signature)

    def put(self, x: Any) -> np.ndarray:
        return np.asarray(x, order="C")

    def empty(self, likes: Sequence[Any]) -> list[np.ndarray]:
        """Several middling arrays share an allocation: apart, their page faults cost as much as a
        short kernel. Large and small ones do not, since whoever keeps one keeps all that share."""
        sizes = [x.size * x.dtype.itemsize for x in likes]
        least = sum(sizes) / 8 if sum(sizes) <= SHARED_BYTES else math.inf
        starts = np.cumsum([0, *((n + -n % ALIGNMENT) * (n > least) for n in sizes)]).tolist()
        memory = np.empty(starts.pop(), np.uint8)
        return [
            np.ndarray(x.shape, x.dtype, memory, start) if n > least else np.empty(x.shape, x.dtype)
            for x, n, start in zip(likes, sizes, starts, strict=True)
        ]

    def addresses(self, arrays: Sequence[np.ndarray]) -> list[int]:
        return [x.ctypes.data for x in arrays]


class Kernel:
    @failing_as_unsupported()
    def __init__(self, program: Program, signature: Signature) -> None:
        triple = binding.get_process_triple()
        text, self.arena_bytes = source(program, signature, triple, _features())
        code = llvm.build(text, triple, binding.get_host_cpu_name(), _features())
        self.digest = hashlib.sha256(text.encode()).digest()
        self.address, self._owner = llvm.load(code, "kernel")
        self._function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(self.address)

    def run(
        self, table: np.ndarray, report: Callable[[float], None], operands: Sequence[Any] = ()
    ) -> None:
        """Run every item. The calling thread only waits, and so stays free for Ctrl-C."""
        items, control = int(table[0]), np.zeros(2 * STOP, np.int64)
        threads = min(cores(), items)

        def work(operands: Sequence[Any] = operands) -> None:  # They must outlive the kernel.
            # The system provides zeroed pages only as they are touched.
            arena = np.zeros(self.arena_bytes + ALIGNMENT, np.uint8)
            aligned = arena.ctypes.data + -arena.ctypes.data % ALIGNMENT
            self._function(
                table.ctypes.data, control.ctypes.data, control[STOP:].ctypes.data, aligned
            )

        workers = []
        try:
            for _ in range(threads):
                workers.append(_pool(affinity()).submit(work))
            while concurrent.futures.wait(workers, timeout=0.1).not_done:
                report(max(int(control[0]) - threads, 0) / items)
        finally:
            control[STOP] = 1
            concurrent.futures.wait(workers)
        for worker in workers:
            worker.result()


@functools.cache
def _pool(affinity: object) -> concurrent.futures.ThreadPoolExecutor:
    """Threads with this affinity, kept because starting them takes as long as a short kernel."""
    return concurrent.futures.ThreadPoolExecutor(sys.maxsize, "tdl-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def source(
    program: Program, signature: Signature, triple: str, features: str = ""
) -> tuple[str, int]:
    """The LLVM IR of a kernel for any CPU, and the bytes of arena that each thread needs."""
    b = Builder(simd=signature.layout.vector_bytes > 0, permutes="+avx512f" in features.split(","))
    restore = _flush_denormals(b, triple)

    def next_item() -> Value:
        return b.emit("i64", 1, "atomicrmw add ptr %next, i64 1 monotonic")

    def poll(done: str) -> None:
        stop = b.emit("i64", 1, "load volatile i64, ptr %stop")
        b.leave_unless(b.binary("icmp eq", stop, constant("i64", 0)), done, odds=2000)

    arena_bytes = kernel.emit_items(b, program, signature, next_item, poll)
    restore()
    b.do("ret void")
    bits = 8 * signature.layout.vector_bytes
    attributes = f'"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    arguments = "ptr noalias %table, ptr %next, ptr %stop, ptr noalias %arena"
    return b.module(f"void @kernel({arguments})", attributes), arena_bytes


def _fits(program: Program, lanes: int, varying: Flags) -> bool:
    """Whether there is memory for so many runs at once. Scratch space is mostly never touched."""
    filled, reserved = program.largest_bytes(varying)
    return lanes * filled <= 2**25 and lanes * reserved < 2**31


def _lanes_pay_apart(program: Program, vectors_per_core: float, among: Flags) -> bool:
    """Whether runs that go their own ways are still faster as lanes than one at a time.

    Lanes vectorise all the arithmetic, but look up elements one by one, wait for the longest of
    their loops, and need the cache to hold them all.
    """
    state = program.carried_bytes(among)
    if state <= SMALL_STATE:
        return vectors_per_core >= 0.5
    mostly_arithmetic = 4 * program.hot_bytes(among) >= state
    in_step = not program.loops_differ(among)
    return vectors_per_core >= 1 and state <= LARGE_STATE and mostly_arithmetic and in_step


def _flush_denormals(b: Builder, triple: str) -> Callable[[], object]:
    """Treat denormals as 0, as XLA does: decaying traces are full of them, and they are slow.

    Returns what emits the code that restores the thread's mode.
    """
    if triple.startswith("x86_64"):
        old, new = (Value("ptr", 1, b.at_entry("alloca i32")) for _ in range(2))
        b.call("llvm.x86.sse.stmxcsr", "void", old)
        mode = b.binary("or", b.emit("i32", 1, f"load i32, {old}"), constant("i32", 0x8040))
        b.do(f"store {mode}, {new}")
        b.call("llvm.x86.sse.ldmxcsr", "void", new)
        return lambda: b.call("llvm.x86.sse.ldmxcsr", "void", old)
    if triple.startswith(("aarch64", "arm64")):
        mode = b.call("llvm.aarch64.get.fpcr", "i64")
        b.call("llvm.aarch64.set.fpcr", "void", b.binary("or", mode, constant("i64", 1 << 24)))
        return lambda: b.call("llvm.aarch64.set.fpcr", "void", mode)
    return lambda: None


@functools.cache
def _features() -> str:
    return binding.get_host_cpu_features().flatten()


def _vector_bytes() -> int:
    features = _features().split(",")
    return 64 if "+avx512f" in features else 32 if "+avx" in features else 16
