"""The GPU path as far as it can be checked without a GPU. With one, the other tests run on it."""

import functools
import re
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import tdl
from tdl import fuse
from tdl.fuse import mapping
from tdl.fuse.codegen.kernel import Signature
from tdl.fuse.targets import gpu
from tests.fuse.codegen import test_elementwise as elementwise
from tests.fuse.codegen import test_operations as operations
from tests.fuse.harness import GPU_LAYOUTS, assert_agree, by_xla, slow

needs_ptxas = pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not on PATH")
THREAD, WARP, BLOCK = GPU_LAYOUTS


def cases(shift):
    """Each family of operations in one layout, and in the others among the slow tests."""
    return [
        (family, layout) if (i + shift) % 3 == k else slow(family, layout)
        for i, family in enumerate(operations.FAMILIES)
        for k, layout in enumerate(GPU_LAYOUTS)
    ]


@pytest.fixture
def fake(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("there is a real device to test on")
    pytest.importorskip("cuda.bindings")
    from tests.fuse.fake_gpu import Driver

    monkeypatch.setattr(mapping, "target", lambda device: gpu.Device(device, "9.0"))
    mapping._programs.clear()
    yield functools.partial(Driver, monkeypatch)
    mapping._programs.clear()


@pytest.fixture
def assemble(tmp_path, monkeypatch):
    if nvcc := shutil.which("nvcc"):  # A toolkit on PATH has libdevice, and can say where.
        plan = subprocess.run([nvcc, "--dryrun", "-c", "none.cu"], capture_output=True, text=True)
        monkeypatch.setenv("CUDA_HOME", str(Path(re.search("TOP=(.*)", plan.stderr)[1]).resolve()))

    def assemble(program, layout, capability=90):
        signature = Signature(layout, 2, (False,) * len(program.main.args))
        (tmp_path / "k.ptx").write_text(gpu.ptx(program, signature, capability)[0])
        command = ["ptxas", "-O0", f"-arch=sm_{capability}", "k.ptx", "-o", "k.cubin"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert (tmp_path / "k.cubin").stat().st_size

    return assemble


def sweep(agent, env, engine, **horizon):
    return tdl.sweep(agent, env, {"alpha": [0.05, 0.1]}, seeds=1, engine=engine, **horizon)


def car():
    value = tdl.Linear(tdl.features.Tiles(tilings=8, tiles=2))
    return tdl.SarsaLambda(value=value, trace="replacing"), tdl.envs.MountainCar(time_limit=9)


@pytest.mark.parametrize(("family", "layout"), cases(0))
def test_operations_on_an_emulated_gpu(fake, family, layout):
    function, *args = family(2)
    want = jax.tree.map(lambda x: x[1:, :1], by_xla(function, *args))
    args = [x[1:, :1] for x in args]
    fake(order=-1 if layout == BLOCK else 1)
    assert_agree(fuse.GridMap(function, args, 2, layout=layout)(*args), want)


def test_workers_take_several_runs_each_with_an_arena_of_their_own(fake, monkeypatch):
    monkeypatch.setattr(gpu, "MOST_WORKERS", 100)
    driver, x = fake(), np.random.default_rng(0).integers(9, size=(3, 70, 2000), dtype=np.int32)
    got = fuse.GridMap(lambda x: x.at[x[0]].add(1).cumsum()[-1], [x], 2, layout=THREAD)(x)
    np.testing.assert_array_equal(got, x.sum(-1) + 1)
    assert driver.launches == [(2, 64)]


def test_sweeps_on_an_emulated_gpu(fake):
    driver = fake()
    for agent, env in (car(), (tdl.OfflineLambdaReturn(), tdl.envs.RandomWalk(states=5))):
        got, want = (sweep(agent, env, engine, episodes=2) for engine in ("fused", "xla"))
        for name in want:
            np.testing.assert_allclose(got[name], want[name], rtol=1e-5)
    assert driver.launches == [(2, 32)] * 2


def test_an_interruption_sets_the_stop_flag(fake):
    driver, calls, x = fake(), [], np.ones((1, 2), np.float32)
    driver.cuStreamQuery = lambda stream: (driver.CUresult.CUDA_ERROR_NOT_READY,)
    write = driver.cuStreamWriteValue32
    driver.cuStreamWriteValue32 = lambda *args: calls.append(args[2]) or write(*args)
    with pytest.raises(ZeroDivisionError):
        fuse.GridMap(lambda x: x + 1, [x], 1, layout=THREAD)(x, report=lambda share: 1 / 0)
    assert calls == [1]


def test_auto_waits_for_parity_on_a_real_gpu(fake, monkeypatch):
    fake()
    run = functools.partial(
        sweep, tdl.TDLambda(), tdl.envs.RandomWalk(states=3), "auto", episodes=1
    )
    monkeypatch.setattr(gpu, "PASSED_PARITY", False)
    assert run().attrs["engine"] == "xla"
    assert "parity" in run().attrs["engine_reason"]
    monkeypatch.setattr(gpu, "PASSED_PARITY", True)
    assert run().attrs["engine"] == "fused"


@needs_ptxas
@pytest.mark.parametrize(("family", "layout"), cases(1))
def test_operations_assemble(assemble, family, layout):
    function, *args = family(2)
    assemble(fuse.trace(function, args, 2), layout)


@needs_ptxas
@pytest.mark.parametrize(("dtype", "capability"), [("float32", 75), slow("float64", 100)])
def test_elementwise_operations_assemble(assemble, dtype, capability):
    def function(x, n):
        floats = elementwise.exact_on_floats(*x), elementwise.rounded_on_floats(*x)
        return floats, elementwise.on_integers(*n), elementwise.on_booleans(*(n > 0))

    with jax.enable_x64():
        args = np.zeros(2, dtype), np.zeros(2, dtype.replace("float", "int"))
        assemble(fuse.trace(function, args), THREAD, capability)


@needs_ptxas
def test_sweeps_assemble(assemble, monkeypatch):
    programs = []
    monkeypatch.setattr(
        mapping.GridMap, "compile", lambda self: programs.append(self.program) or 1 / 0
    )
    walk = tdl.envs.RandomWalk()
    pairs = (tdl.TDLambda(), walk), car(), (tdl.OfflineLambdaReturn(), walk)
    for (agent, env), layout in zip(pairs, GPU_LAYOUTS, strict=True):
        with pytest.raises(ZeroDivisionError):
            sweep(agent, env, "fused", episodes=2)
        assemble(programs[-1], layout)
