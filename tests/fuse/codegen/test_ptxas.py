"""GPU kernels as NVIDIA's assembler sees them."""

import functools
import re
import shutil
import subprocess
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import tdl
from benchmarks import cases as benchmarks
from tdl import fuse
from tdl.fuse import mapping
from tdl.fuse.codegen.kernel import Signature
from tdl.fuse.targets import ptx
from tdl.testing.parity import elementwise
from tests.fuse.codegen.test_gpu_code import THREAD, cases
from tests.fuse.harness import slow

pytestmark = pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not on PATH")

REGISTERS, SHARED_BYTES, RESERVED_BYTES = 2**16, 228 * 1024, 1024
"""Of an H100's multiprocessor, and the shared memory that CUDA adds to each block's."""
TASKS = {name: task for name, (task, _) in benchmarks.MAIN.items()} | {
    "stream_q": benchmarks.Task(
        lambda: (tdl.stream_q(2024), benchmarks.cartpole()),
        {"lam": [0.5, 0.8]},
        benchmarks.steps(1000),
        "reward",
    )
}


@pytest.fixture
def assemble(tmp_path, monkeypatch):
    if nvcc := shutil.which("nvcc"):  # A toolkit on PATH has libdevice, and can say where.
        plan = subprocess.run([nvcc, "--dryrun", "-c", "none.cu"], capture_output=True, text=True)
        monkeypatch.setenv("CUDA_HOME", str(Path(re.search("TOP=(.*)", plan.stderr)[1]).resolve()))

    def assemble(program, layout, capability=90, rank=2, level=0):
        """The PTX, and what ptxas says of it."""
        signature = Signature(layout, rank, (False,) * len(program.main.args))
        code, _ = ptx.build(program, signature, capability)
        (tmp_path / "k.ptx").write_text(code)
        command = ["ptxas", "-v", f"-O{level}", f"-arch=sm_{capability}", "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "k.cubin").stat().st_size
        return code, done.stderr

    return assemble


class Traced(BaseException):
    pass


@functools.cache
def traced(name):
    """What a GPU is asked for the layout of this sweep: its program, and what varies in it."""

    def layout(program, runs, alike, within, among):
        raise Traced(program, among)

    task, target = TASKS[name], types.SimpleNamespace(platform="cuda", layout=layout)
    with pytest.MonkeyPatch.context() as patch:
        for module in (fuse, mapping):  # Left alone, `fuse` could load the fake, and keep it.
            patch.setattr(module, "target", lambda device: target)
        with pytest.raises(Traced) as caught:
            tdl.sweep(*task.make(), task.axes, seeds=2, engine="fused", **task.horizon)
    return caught.value.args


@pytest.mark.parametrize(("family", "layout"), cases(1))
@pytest.mark.slow
def test_operations_assemble(assemble, family, layout):
    function, *args = family(2)
    assemble(fuse.trace(function, args, 2, "cuda"), layout)


@pytest.mark.parametrize(("dtype", "capability"), [("float32", 75), slow("float64", 100)])
def test_elementwise_operations_assemble(assemble, dtype, capability):
    def function(x, n):
        floats = elementwise.exact_on_floats(*x), elementwise.rounded_on_floats(*x)
        return floats, elementwise.on_integers(*n), elementwise.on_booleans(*(n > 0))

    with jax.enable_x64():
        args = np.zeros(2, dtype), np.zeros(2, dtype.replace("float", "int"))
        assemble(fuse.trace(function, args), THREAD, capability)


def assert_lean(code, report, layout):
    threads = layout.gpu_threads if layout.gpu_threads > 1 else ptx.THREADS
    assert f".reqntid {threads}\n" in code
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
    registers = -(-int(re.search(r"Used (\d+) registers", report)[1]) // 8) * 8
    assert 2 * threads * registers <= REGISTERS, report
    assert 2 * (int(re.search(r"(\d+) bytes smem", report)[1]) + RESERVED_BYTES) <= SHARED_BYTES
    # Only the sine and cosine of a huge angle use the stack.
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= 32, report
    assert not re.findall(r"\b(?:ld|st)\.(?:v\d\.)?[bsuf]\d+", code), "generic addresses"


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("walk", (25_600, 2_560_000)),
        ("dyna", (1024, 65_536)),
        ("car", (1024, 65_536)),
        ("net", (1024, 16_384)),
        slow("stream_q", (1, 1024, 16_384)),
    ],
)
def test_the_main_workloads_do_not_spill_and_leave_room_for_two_blocks(assemble, name, sizes):
    program, among = traced(name)
    for layout in {ptx.layout(program, runs, among) for runs in sizes}:
        assert_lean(*assemble(program, layout, rank=len(TASKS[name].axes) + 1, level=3), layout)


@pytest.mark.slow
def test_stream_q_leaves_room_for_two_blocks_of_256_threads(assemble):
    block = ptx.LAYOUTS["block"]
    assert_lean(*assemble(traced("stream_q")[0], block, level=3), block)
