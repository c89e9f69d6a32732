"""Kernels for NVIDIA GPUs: PTX, launched on JAX's buffers through the CUDA driver."""

import ctypes
import functools
import hashlib
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import llvmlite.binding as binding
import numpy as np

from tdl.fuse.codegen import kernel
from tdl.fuse.codegen.builder import Builder, Value, constant
from tdl.fuse.codegen.cooperative import WARP
from tdl.fuse.codegen.elementwise import LIBRARY
from tdl.fuse.codegen.kernel import Signature
from tdl.fuse.ir.graph import Unsupported, failing_as_unsupported
from tdl.fuse.layout import Layout
from tdl.fuse.program import Flags, Program
from tdl.fuse.targets import llvm

PASSED_PARITY = False
"""Whether `tests/fuse` has passed on a real GPU. Until it has, only `engine="fused"` uses one."""

TRIPLE = "nvptx64-nvidia-cuda"
ARCHITECTURES = (70, 75, 80, 86, 89, 90)
"""The driver compiles PTX for any GPU that is at least as new as the architecture it names."""
THREADS = 64
"""Per block, where each thread has a run of its own."""
MOST_WORKERS = 2**20
MOST_ARENA_BYTES = 2**32
POLL_EVERY = 256


class Device:
    """One NVIDIA GPU that JAX is using."""

    platform = "cuda"

    def __init__(self, device: Any, capability: str) -> None:
        self.device = device
        major, minor = map(int, capability.split("."))
        self.capability = 10 * major + minor

    def layout(
        self, program: Program, runs: int, alike: int, within: Flags, among: Flags
    ) -> Layout:
        """A thread for each run. A warp if runs are big, or too few to fill the GPU. Or a block."""
        hot = program.hot_bytes(among)
        if hot <= 256 and runs > 4096:
            return Layout(fast_bytes=4096)
        # 48 KiB is all the shared memory that needs no opting in.
        return Layout(gpu_threads=WARP if hot <= 16 * 1024 else 8 * WARP, fast_bytes=48 * 1024)

    def compile(self, program: Program, signature: Signature) -> "Kernel":
        return Kernel(self, program, signature)

    def put(self, x: Any) -> jax.Array:
        return jax.device_put(x, self.device)

    def empty(self, likes: Sequence[Any]) -> list[jax.Array]:
        return [jnp.zeros(x.shape, x.dtype, device=self.device) for x in likes]

    def addresses(self, arrays: Sequence[jax.Array]) -> list[int]:
        return [x.unsafe_buffer_pointer() for x in jax.block_until_ready(arrays)]


class Kernel:
    @failing_as_unsupported()
    def __init__(self, target: Device, program: Program, signature: Signature) -> None:
        cu = _driver()
        self.target, self.gpu_threads = target, signature.layout.gpu_threads
        _checked(cu.cuInit(0))
        device = _checked(cu.cuDeviceGet(target.device.local_hardware_id))
        self.context = _checked(cu.cuDevicePrimaryCtxRetain(device))  # The one that JAX uses.
        _checked(cu.cuCtxSetCurrent(self.context))
        code, self.arena_bytes = ptx(program, signature, target.capability)
        module = _checked(cu.cuModuleLoadData(code.encode() + b"\0"))
        self.function = _checked(cu.cuModuleGetFunction(module, b"kernel"))
        # Two streams, so that the stop flag can be set while the kernel runs.
        self.streams = [
            _checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)) for _ in range(2)
        ]

    def run(self, table: np.ndarray, report: Callable[[float], None]) -> None:
        cu, (stream, side_stream) = _driver(), self.streams
        threads, per_block = (self.gpu_threads, 1) if self.gpu_threads > 1 else (THREADS, THREADS)
        workers = min(
            int(table[0]), MOST_WORKERS, MOST_ARENA_BYTES // max(self.arena_bytes, 1) or 1
        )
        blocks = -(-workers // per_block)
        flag = jax.ShapeDtypeStruct((1,), np.uint32)
        arenas = jax.ShapeDtypeStruct((blocks * per_block, self.arena_bytes or 1), np.uint8)
        # JAX would narrow the table's 64-bit integers.
        memory = [self.target.put(table.view(np.uint32)), *self.target.empty([flag, arenas])]
        addresses = self.target.addresses(memory)
        arguments = tuple(addresses), (ctypes.c_void_p,) * len(addresses)
        _checked(cu.cuCtxSetCurrent(self.context))
        _checked(
            cu.cuLaunchKernel(self.function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, 0)
        )
        began = time.perf_counter()
        try:
            while cu.cuStreamQuery(stream)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                time.sleep(min((time.perf_counter() - began) / 50, 0.1))
                report(0)
        except BaseException:
            # Unlike a memset, this needs no room on the multiprocessors, which may be full.
            _checked(cu.cuStreamWriteValue32(side_stream, addresses[1], 1, 0))
            _checked(cu.cuStreamSynchronize(side_stream))
            raise
        finally:
            _checked(cu.cuStreamSynchronize(stream))


def source(program: Program, signature: Signature) -> tuple[str, int]:
    """The LLVM IR of a kernel, and the bytes of arena that each worker needs.

    A worker is a thread or a block. Worker i of n takes items i, i + n, i + 2n and so on.
    """
    if calls := {op.origin: None for op in program.main.walk() if op.name == "lapack"}:
        raise Unsupported(f"on a GPU, the fused engine does not support {', '.join(calls)}")
    b = Builder()

    def register(name: str) -> Value:
        return b.cast("zext", b.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", "i32"), "i64")

    worker, workers = register("ctaid"), register("nctaid")
    if signature.layout.gpu_threads == 1:
        size = constant("i64", THREADS)
        worker = b.binary("add", b.binary("mul", worker, size), register("tid"))
        workers = b.binary("mul", workers, size)
    prologue, b.lines = b.lines, []
    item, ticks = b.variable(worker), b.variable(constant("i32", POLL_EVERY - 1))

    def next_item() -> Value:
        current = b.get(item)
        b.set(item, b.binary("add", current, workers))
        return current

    def poll(done: str) -> None:
        count = b.binary("add", b.get(ticks), constant("i32", 1))
        b.set(ticks, count)
        phase = b.binary("urem", count, constant("i32", POLL_EVERY))
        with b.only_if(b.binary("icmp eq", phase, constant("i32", 0))):
            stop = b.emit("i32", 1, "load volatile i32, ptr %control")
            b.leave_unless(b.binary("icmp eq", stop, constant("i32", 0)), done)

    arena_bytes = kernel.emit_items(b, program, signature, next_item, poll)
    b.do("ret void")
    b.entry[:0] = [*prologue, f"%arena = getelementptr [{arena_bytes} x i8], ptr %arenas, {worker}"]
    arguments = "ptr noalias %table, ptr %control, ptr %arenas"
    return b.module(f"ptx_kernel void @kernel({arguments})", "convergent"), arena_bytes


def ptx(program: Program, signature: Signature, capability: int) -> tuple[str, int]:
    """The PTX for a GPU of this compute capability, such as 90, and each worker's arena size."""
    if capability < ARCHITECTURES[0]:
        raise Unsupported(
            f"the fused engine needs a GPU of compute capability {ARCHITECTURES[0] / 10}"
        )
    architecture = max(known for known in ARCHITECTURES if known <= capability)
    text, arena_bytes = source(program, signature)
    text, library_calls = re.subn(rf"@((?:{'|'.join(LIBRARY)})f?)\(", r"@__nv_\1(", text)
    library = _libdevice() if library_calls else b""
    link = functools.partial(_link, library) if library else None
    digest = hashlib.sha256(library).hexdigest()
    code = llvm.build(text, TRIPLE, f"sm_{architecture}", "+ptx80", link, digest)
    return code.decode(), arena_bytes


def _libdevice() -> bytes:
    """NVIDIA's mathematical functions, as LLVM bitcode."""
    from cuda import pathfinder

    try:
        return Path(pathfinder.find_bitcode_lib("device")).read_bytes()
    except pathfinder.BitcodeLibNotFoundError as error:
        raise Unsupported(f"the fused engine needs CUDA's libdevice: {error}") from None


def _link(bitcode: bytes, module: binding.ModuleRef) -> None:
    library = binding.parse_bitcode(bitcode, module._context)
    library.triple, library.data_layout = module.triple, module.data_layout
    module.link_in(library)
    for function in module.functions:
        if function.name != "kernel" and not function.is_declaration:
            function.linkage = "internal"


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise Unsupported("the fused engine needs cuda-bindings: install the cuda extra") from None
    return driver


def _checked(answer: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    if answer[0] != 0:
        raise RuntimeError(f"CUDA driver error: {answer[0]!r}")
    return answer[-1]
