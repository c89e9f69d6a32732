"""The fused engine as sweeps use it: sharing, limits, refusals and interruption."""

import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tdl
from tdl import fuse
from tdl.fuse import mapping
from tdl.fuse.codegen.kernel import Signature
from tdl.fuse.targets import cpu, llvm
from tdl.testing.parity import operations
from tdl.testing.parity.grids import assert_agree
from tests.my_td import MyTD

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="concerns the CPU's kernels")
AXES = {"lam": [0, 0.5, 0.9], "alpha": np.linspace(0.05, 0.4, 7)}


class Spectral(MyTD):
    def predict(self, state, obs):
        return jnp.fft.fft(state.w).real[obs]


@pytest.fixture
def maps(monkeypatch):
    """Every `GridMap` that runs."""
    seen, compile_it = [], mapping.GridMap.compile
    monkeypatch.setattr(
        mapping.GridMap, "compile", lambda self: seen.append(self) or compile_it(self)
    )
    return seen


def walk(agent, axes=AXES, env=None, **options):
    return tdl.sweep(agent, env or tdl.envs.RandomWalk(), axes, seeds=3, episodes=4, **options)


def test_a_users_agent_runs_unchanged():
    mine, reference = walk(MyTD(), engine="fused"), walk(tdl.TDLambda(), engine="xla")
    assert mine.attrs["engine"] == "fused"
    np.testing.assert_allclose(mine.rms_error, reference.rms_error, rtol=1e-4)
    np.testing.assert_array_equal(mine.episode_length, reference.episode_length)


@on_cpu
@pytest.mark.parametrize(
    "agent",
    [
        MyTD(),
        tdl.TDLambda(),
        tdl.TrueOnlineTD(),
        tdl.OfflineLambdaReturn(),
        tdl.OnlineLambdaReturn(),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_settings_share_the_walk(maps, agent, monkeypatch):
    monkeypatch.setattr("tdl.fuse.targets.cpu.cores", lambda: 1)
    walk(agent, engine="fused")
    mapped = maps[-1]
    assert mapped.lane_axes == [0, 1]
    assert mapped.layout.lanes >= 21
    # Threefry's rotations are the program's only shifts, and none of them is done per lane.
    varying = mapped.program.varying(mapped.signature.by_lane)
    shifts = [op.result for op in mapped.program.main.walk() if op.name == "shift_left"]
    assert shifts
    assert varying.isdisjoint(shifts)


@on_cpu
def test_settings_that_steer_do_not_become_lanes(maps):
    walk(tdl.NStepTD(), {"n": [1, 2, 3], "alpha": np.linspace(0.1, 0.2, 16)}, engine="fused")
    assert maps[-1].lane_axes == [1]


@pytest.mark.parametrize(
    "agent", [tdl.OfflineLambdaReturn(), tdl.MonteCarlo(), tdl.OnlineLambdaReturn()]
)
@pytest.mark.skipif(sys.platform != "linux", reason="counts page faults")
@on_cpu
def test_unused_capacity_is_never_touched(agent):
    import resource

    def faults():
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

    env, axes = tdl.envs.RandomWalk(states=5, time_limit=3 * 10**6), {"alpha": [0.1, 0.2]}
    short = walk(agent, axes, env.replace(time_limit=1000), engine="fused")
    walk(agent, axes, env, engine="fused")
    before = faults()
    long = walk(agent, axes, env, engine="fused")
    assert faults() - before < 1000  # One pass over one buffer would touch 3,000 pages.
    np.testing.assert_array_equal(long.rms_error, short.rms_error)


@on_cpu
@pytest.mark.parametrize("horizon", [{"episodes": 4}, {"steps": 150, "every": 50}], ids=str)
@pytest.mark.parametrize("agent", [tdl.QLambda(), tdl.NStepSarsa()], ids=lambda x: type(x).__name__)
def test_runs_that_go_their_own_ways_can_be_lanes_too(maps, monkeypatch, agent, horizon):
    def sweep(cores):
        monkeypatch.setattr(cpu, "cores", lambda: cores)
        env, axes = tdl.envs.RandomMDP(states=6), {"alpha": [0.1, 0.3, 0.5]}
        return tdl.sweep(agent, env, axes, seeds=7, engine="fused", **horizon), maps[-1].layout

    (together, lanes), (apart, single) = sweep(1), sweep(64)
    assert lanes.divergent
    assert not single.divergent
    for name in apart:
        np.testing.assert_allclose(together[name], apart[name], rtol=1e-4, atol=1e-5)


@on_cpu
@pytest.mark.parametrize(("rows", "engine"), [(256, "xla"), (255, "fused"), (1, "fused")])
def test_auto_leaves_large_matrix_products_to_xla(rows, engine, monkeypatch):
    monkeypatch.setattr("tdl.fuse.choice.cores", lambda: 2)
    side = 256 if rows > 1 else 4096  # One row makes as many multiplications, but reuses nothing.

    class Multiplying(MyTD):
        def predict(self, state, obs):
            return (jnp.full((rows, side), state.w[obs]) @ jnp.ones((side, side)))[0, 0]

        target = None

    result = tdl.sweep(Multiplying(), tdl.envs.RandomWalk(states=3), seeds=1, episodes=2)
    assert result.attrs["engine"] == engine
    assert ("matrix products" in result.attrs.get("engine_reason", "")) == (engine == "xla")


@on_cpu
@pytest.mark.parametrize("episodes", [10, 2000])
def test_a_small_result_does_not_keep_the_others_in_memory(episodes):
    env = tdl.envs.RandomWalk(states=3)
    kept = tdl.sweep(tdl.TDLambda(), env, seeds=500, episodes=episodes).diverged.values
    assert (kept if kept.base is None else kept.base).nbytes == 500


def test_an_unsupported_operation_is_named():
    with pytest.raises(fuse.Unsupported, match="fft"):
        walk(Spectral(), engine="fused")
    result = walk(Spectral())
    assert result.attrs["engine"] == "xla"
    assert result.attrs["engine_reason"]
    assert jax.default_backend() != "cpu" or "fft" in result.attrs["engine_reason"]


def test_state_far_larger_than_a_stack():
    def function(x):
        big = lax.fori_loop(0, 3, lambda i, big: big[::-1].at[i].add(x), jnp.zeros(2**23))
        return big.sum()

    x = np.arange(3, dtype=np.float32)
    np.testing.assert_array_equal(fuse.GridMap(function, [x], 1)(x), 3 * x)


@on_cpu
def test_lanes_do_not_multiply_a_huge_state():
    def function(x):
        return lax.fori_loop(0, 9, lambda i, big: big.at[i].add(x), jnp.zeros(2 * 10**7))[3]

    assert fuse.GridMap(function, [np.ones(128, np.float32)], 1).layout.lanes == 1


@pytest.mark.parametrize("size", [5, 9, 17, 65])
def test_equal_elements_stay_equal(size):
    def function(x):
        return jnp.tanh(x), jnp.exp(x), jnp.arange(40.0) @ jnp.outer(jnp.arange(40.0) / 7, x)

    x = np.random.default_rng(0).normal(size=(50, 1)).astype(np.float32).repeat(size, 1)
    layout = fuse.Layout(vector_bytes=16) if jax.default_backend() == "cpu" else None
    for y in fuse.GridMap(function, [x], 1, layout=layout)(x):
        assert (y == y[:, :1]).all()


def test_one_scratch_array_serves_shared_and_varying_values():
    def function(x, shared):
        scratch = fuse.blank((8,), np.float32)
        return scratch.at[2].set(x)[2], scratch.at[2].set(shared)[2]

    args = np.arange(5, dtype=np.float32), np.full(1, 7, np.float32)
    assert_agree(fuse.GridMap(function, args, 1)(*args), args)


def test_jaxs_settings_are_part_of_a_program():
    def function(x):
        return x + jax.random.uniform(jax.random.key(0))

    x = np.zeros(1, np.float32)
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            assert fuse.GridMap(function, [x], 1)(x) == function(x)


def test_a_long_chain_of_views_does_not_exhaust_pythons_stack():
    def function(x):
        for _ in range(400):
            x = x[::-1] + 1
        return x

    x = np.arange(9, dtype=np.float32)[None]
    np.testing.assert_array_equal(fuse.GridMap(function, [x], 1)(x), x + 400)


def test_arguments_of_other_shapes_are_refused():
    x = np.ones((2, 6), np.float32)
    mapped = fuse.GridMap(jnp.sum, [x], 1)
    for other in (x[:, :3], np.ones((3, 6), np.float32), x.astype(np.int8)):
        with pytest.raises(ValueError, match="expected a grid"):
            mapped(other)


def test_results_keep_only_the_axes_that_they_vary_over():
    x, y = np.arange(3.0, dtype=np.float32)[:, None], np.arange(21.0, dtype=np.float32)[None]
    got = fuse.GridMap(lambda x, y: (x + 1, x * y), [x, y], 2)(x, y)
    assert [z.shape for z in got] == [(3, 1), (3, 21)]
    assert_agree(got, (x + 1, x * y))


@on_cpu
def test_denormals_are_flushed_as_in_xla():
    x = np.full(2, 1e-30, np.float32)
    assert not fuse.GridMap(lambda x: x * 1e-10, [x], 1)(x).any()
    assert not jax.jit(lambda x: x * 1e-10)(x).any()


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-macosx"])
def test_kernels_compile_for_other_processors(triple):
    function, *args = operations.control(1)
    program = fuse.trace(function, args, 2)
    signature = Signature(fuse.Layout(4, 16), 2, (True, True, False, False))
    target = llvm.machine(triple, "", "")
    assembly = target.emit_assembly(llvm.parse(cpu.source(program, signature, triple)[0], target))
    assert "fpcr" in assembly.lower()


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("engine", ["fused", "xla"])
@pytest.mark.slow
def test_ctrl_c_stops_a_sweep_that_would_take_hours(engine):
    script = f"""
import signal, tdl
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs inherit none.
calls = []
def progress(done, total):
    calls.append(done)
    if len(calls) == 5:
        print("running", flush=True)
tdl.sweep(tdl.TDLambda(), tdl.envs.RandomWalk(states=3000), seeds=64, steps=2 * 10**9,
          every=2 * 10**9, engine={engine!r}, progress=progress)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        try:
            assert child.stdout.readline() == "running\n"
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=60)[1]
        finally:
            child.kill()


def test_code_does_not_count_on_its_constants_being_near():
    """In a crowded address space they load further apart than a 32-bit offset reaches."""
    triple, program = "x86_64-unknown-linux-gnu", fuse.trace(lambda x: 1.7 * x, [np.float32(1)])
    text, _ = cpu.source(program, Signature(fuse.Layout(), 0, (False,)), triple)
    target = llvm.machine(triple, "", "")
    assembly = target.emit_assembly(llvm.parse(text, target))
    assert ".LCPI" in assembly
    assert "(%rip)" not in assembly


@on_cpu
@pytest.mark.parametrize("cores", [1, 2, 4])
def test_settings_that_share_one_seed_are_spread_over_the_cores(cores, monkeypatch):
    def halve(x):
        return jax.lax.fori_loop(0, 99, lambda i, x: x / 2, x)

    monkeypatch.setattr("tdl.fuse.targets.cpu.cores", lambda: cores)
    assert fuse.GridMap(halve, [np.ones(128, np.float32)], 1).layout.lanes == 128 // cores


@on_cpu
def test_the_number_of_lanes_changes_no_bit():
    def sums(x):
        return x.sum(), x.sum(0), x.sum(1), x[0] @ x.T, x.T @ x

    x = np.random.default_rng(0).normal(size=(130, 19, 24)).astype(np.float32)
    first, *others = (fuse.GridMap(sums, [x], 1, layout=fuse.Layout(n, 64))(x) for n in (8, 32, 64))
    for results in others:
        jax.tree.map(np.testing.assert_array_equal, results, first)
