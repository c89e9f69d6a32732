"""`tdl.jit` against `jax.jit`, alone and under JAX's transformations."""

import functools

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import tdl
from tdl import fuse
from tdl._jax.buffers import Buffer, repeat
from tdl._jax.identity import identify
from tdl.fuse import lowering
from tdl.fuse.targets import ffi, llvm

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="kernels run on a CPU")

demanded = functools.partial(tdl.jit, engine="fused")
X = np.linspace(0.1, 0.9, 6, dtype=np.float32)


def decay(x, rate):
    last, sums = lax.scan(lambda x, t: (jnp.sin(x) * rate + t, x.sum()), x, jnp.arange(5.0))
    return {"last": last, "sums": sums}


def loss(x, rate):
    return decay(x, rate)["sums"].sum()


def halve(x):
    return lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert jax.typeof(x) == jax.typeof(y)
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x, y = map(jax.random.key_data, (x, y))
        np.testing.assert_allclose(x, y, rtol=1e-12 if x.dtype == np.float64 else 2e-5)


def check(use, function, *args, kernels=1):
    """`use(tdl.jit(function))` is `use(jax.jit(function))`, and has so many kernels."""
    ours, theirs = use(demanded(function)), use(jax.jit(function))
    assert jax.jit(ours).lower(*args).as_text().count(ffi.TARGET) == kernels
    assert_same(ours(*args), theirs(*args))


def itself(f):
    return f


def test_pytrees_keys_and_weak_types():
    def draw(state, *, scale):
        def step(carry, _):
            key, new = jax.random.split(carry[0])
            return (key, carry[1] * 2), jax.random.uniform(new) < 0.5

        (key, weak), coins = lax.scan(step, (state["key"], scale), length=6)
        return [key, {"weak": weak, "same": state["n"], "again": weak}, None, coins, 3, np.ones(2)]

    state = {"key": jax.random.key(0), "n": np.int8(3), "unused": X}
    assert_same(demanded(draw)(state, scale=0.5), jax.jit(draw)(state, scale=0.5))
    keys = jax.random.split(state["key"], (2, 3))
    check(
        lambda f: jax.vmap(lambda keys: f({"key": keys[0], "n": 1}, scale=2.0), 1, out_axes=0),
        draw,
        keys,
    )


def test_a_decorator_with_static_and_donated_arguments():
    @tdl.jit(static_argnums=1, static_argnames="how", donate_argnums=0)
    def power(x, n, how="up"):
        """Doubles or halves."""
        return lax.fori_loop(0, n, lambda i, x: x * {"up": 2, "down": 0.5}[how], x)

    x = jnp.array(X)
    assert tdl.explain(power, x, 3, how="down") == [fuse.Choice("fused")]
    assert_same(power(x, 3, how="down"), jnp.array(X / 8))
    assert x.is_deleted()
    assert_same(power(X, 2), jnp.array(X * 4))
    assert (power.__name__, power.__doc__) == ("power", "Doubles or halves.")


def test_methods_and_copies():
    class Halver:
        @functools.partial(tdl.jit, static_argnums=0)
        def __call__(self, x):
            return halve(x)

    assert Halver()(9.0) == cloudpickle.loads(cloudpickle.dumps(tdl.jit(halve)))(9.0) == 9 / 16
    assert tdl.jit(halve).eval_shape(9.0).shape == ()


def test_float64():
    with jax.enable_x64():
        check(lambda f: jax.vmap(f, (None, 0)), decay, X.astype(float), np.linspace(0, 1, 3))


def test_nothing_to_compute():
    check(itself, decay, X[:0], 0.5)
    check(jax.vmap, halve, X[:0], kernels=0)
    check(itself, lambda x: None, X, kernels=0)
    check(itself, lambda x: x, X, kernels=0)
    check(itself, lambda: halve(9.0))


def test_within_scan_and_cond_and_closing_over_tracers():
    def outer(jit, x, rate):
        def step(x, t):
            inner = jit(lambda x: decay(x, rate * t)["last"])
            return lax.cond(t > 0, inner, jnp.cos, x), None

        return lax.scan(step, x, jnp.arange(3.0))[0]

    ours, theirs = (jax.vmap(functools.partial(outer, jit), (None, 0)) for jit in (tdl.jit, itself))
    assert [(x.engine, x.runs) for x in tdl.explain(ours, X, X)] == [("fused", (6,))]
    assert_same(ours(X, X), theirs(X, X))


def test_nested_vmaps_are_one_kernel_on_lanes():
    def grid(f):
        return jax.vmap(jax.vmap(jax.vmap(f, (None, 0)), (1, None), 1))

    x, rates = np.random.default_rng(0).random((2, 6, 3), np.float32), np.stack([X, 1 - X])
    check(grid, decay, x, rates)
    (choice,) = tdl.explain(grid(tdl.jit(decay)), x, rates)
    assert choice.runs == (2, 3, 6)
    assert choice.lanes >= 4


def test_runs_that_loop_for_different_times():
    check(jax.vmap, halve, np.arange(100, dtype=np.float32))


def test_a_result_that_no_mapped_argument_reaches_stays_unmapped():
    def pair(x, y):
        def step(carry, _):
            a, b, c = carry
            return (a * 2, lax.cond(c > 1, lambda: a, lambda: b), halve(c * 3)), None

        _, b, c = lax.scan(step, (x, 0.0, y), length=4)[0]
        return b, c, jax.nn.relu(y) + 0 * lax.optimization_barrier((x, y))[1]

    check(lambda f: jax.vmap(f, (0, None), (0, None, 0)), pair, X, 5.0)


def test_one_within_another_is_one_kernel():
    def outer(x):
        return jax.vmap(demanded(decay), (None, 0))(x, x)["last"] * halve(9 * x[0])

    check(itself, outer, X)
    got = fuse.GridMap(outer, [X[None]], 1)(X[None])
    np.testing.assert_allclose(got[0], outer(X), rtol=2e-5)


def test_unused_results_are_not_computed():
    def both(x):
        return halve(x), lax.fori_loop(0, 3, lambda i, x: x * 2, x.astype(jnp.float8_e5m2))

    check(lambda f: jax.jit(jax.vmap(lambda x: f(x)[0])), both, 9 * X)


def test_large_constants():
    table = np.random.default_rng(0).random(1000, np.float32)
    look_up = jax.jit(lambda i: jnp.asarray(table)[i] + (table > 0.5)[::-1].astype(int) @ table)

    def total(i):
        return lax.fori_loop(0, i, lambda i, x: x + look_up(i) * jnp.asarray(table)[i], 0.0)

    check(jax.vmap, total, np.arange(5))


def test_buffers_under_vmap_come_back_with_zeros_in_their_spare_rows():
    def squares(n):
        return repeat(0, n, lambda i, b: b.push(i * i + 1.0), Buffer.empty(40, 0.0))

    lengths = np.tile([40, 0, 3, 7], 20)
    got = jax.vmap(demanded(squares))(lengths)
    i = np.arange(41)
    np.testing.assert_array_equal(got.rows, (i * i + 1) * (i < lengths[:, None]))


def test_denormals_are_flushed_as_on_xla_and_only_there():
    def shrink(x):
        return lax.fori_loop(0, 130, lambda i, x: x / 2, x)

    check(jax.vmap, shrink, np.ones(200, np.float32))
    assert demanded(shrink)(1.0) == 0
    assert np.float32(1e-38) / np.float32(4) > 0


@pytest.mark.parametrize(
    "use",
    [
        lambda f: jax.jacfwd(f, (0, 1)),
        lambda f: lambda x, r: jax.jvp(lambda x: jax.vmap(f, (None, 0))(x, r * X), [x], [x]),
        lambda f: jax.jacfwd(jax.jacfwd(f, 1), 1),
    ],
    ids=["jacfwd", "of a vmap", "twice"],
)
def test_forward_derivatives_are_fused(use):
    check(use, loss, X, 0.5)


def test_a_tangent_that_is_zero_stays_symbolic():
    def use(f):
        return jax.jacfwd(lambda x: (lambda a, b, n: a + jnp.sqrt(b) + n)(*f(x)))

    check(use, lambda x: (halve(x), halve(0.0), x.astype(int)), 9.0)


def mapped_loss(f):
    return lambda x, rate: jax.vmap(f, (None, 0))(x, rate * X).sum()


def in_scan(f):
    return lambda x, rate: lax.scan(lambda r, _: (f(x, r) / 99, None), rate, length=2)[0]


@pytest.mark.parametrize("around", [itself, mapped_loss, in_scan, jax.checkpoint])
def test_reverse_derivatives(around):
    check(lambda f: jax.value_and_grad(around(f), (0, 1)), loss, X, 0.5, kernels=0)


def test_reverse_of_forward_and_transposes():
    check(lambda f: jax.grad(jax.jacfwd(f, 1), 1), loss, X, 0.5, kernels=0)

    def filtered(x):
        return lax.scan(lambda y, x: (0.5 * y + x,) * 2, 0.0, x)[1]

    def doubled(x):
        return 2 * x[::-1]

    check(lambda f: lambda x: jax.vjp(f, x)[1](x), filtered, X, kernels=0)
    check(lambda f: jax.linear_transpose(f, X), doubled, X, kernels=0)
    check(itself, jax.grad(loss), X, 0.5)


def test_custom_rules_hold():
    @jax.custom_vjp
    def clipped(x):
        return x

    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    rounded.defjvp(lambda xs, ts: (rounded(*xs), jnp.array(X).sum() * ts[0]))

    def through(rule):
        return lambda x, rate: lax.fori_loop(0, 3, lambda i, x: rule(x * rate), x).sum()

    check(lambda f: jax.grad(mapped_loss(f)), through(clipped), X, 0.5, kernels=0)
    check(lambda f: jax.jacfwd(mapped_loss(f)), through(rounded), X, 0.5)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(tdl.jit(through(clipped)))(X, 0.5)


def test_reverse_mode_fails_where_it_does_in_jax():
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        jax.grad(tdl.jit(halve))(9.0)
    # A loop of unknown length that the derivative does not pass through is no obstacle.
    assert jax.grad(tdl.jit(lambda x, y: x * halve(y)))(1.0, 3.0) == 0.75


def printing(x):
    jax.debug.callback(lambda: None)
    return halve(x)


def calling_back(x):
    return jax.pure_callback(np.sqrt, jax.typeof(x), halve(x), vmap_method="expand_dims")


@pytest.mark.parametrize(
    ("function", "why"), [(printing, "side effects"), (calling_back, "callback")]
)
def test_what_is_unsupported_is_ordinary_jax(function, why):
    fast = jax.vmap(tdl.jit(function))
    assert_same(fast(9 * X), jax.vmap(function)(9 * X))
    (choice,) = tdl.explain(fast, X)
    assert choice.engine == "xla"
    assert why in choice.reason
    with pytest.raises(fuse.Unsupported, match=why):
        demanded(function)(X[0])


def test_collectives_over_a_vmap():
    def share(x):
        return halve(x) / lax.psum(x, "runs") + lax.axis_index("runs")

    ours, theirs = (jax.vmap(jit(share), axis_name="runs") for jit in (tdl.jit, jax.jit))
    assert_same(ours(9 * X), theirs(9 * X))


def test_auto_leaves_to_xla_what_a_kernel_would_not_win(monkeypatch):
    monkeypatch.setattr("tdl.fuse.choice.cores", lambda: 2)

    def powers(x):
        return lax.fori_loop(0, 3, lambda i, y: y @ x, x)

    def why(function, *shape):
        return tdl.explain(tdl.jit(function), jax.ShapeDtypeStruct(shape, np.float32))[0].reason

    assert "no loop" in why(jnp.sin, 3)
    assert "matrix products" in why(powers, 256, 256)
    assert why(powers, 8, 8) == ""
    for side, engine in ((256, "fused"), (1024, "xla")):  # With a run for each core.
        both = jax.ShapeDtypeStruct((2, side, side), np.float32)
        assert tdl.explain(jax.vmap(tdl.jit(powers)), both)[0].engine == engine
    assert why(lambda x: lax.fori_loop(0, 3, lambda i, y: y @ x[:64], x), 8192, 64) == ""
    assert "matrix products" in why(lambda x: halve((x @ x).sum()), 1024, 1024)
    assert why(lambda x: halve((x @ x).sum()), 256, 256) == ""

    def iterate(x, matrix):
        return lax.fori_loop(0, 3, lambda i, x: x @ matrix, x)

    def engine(runs, size):
        x, matrix = (jax.ShapeDtypeStruct((n, size), np.float32) for n in (runs, size))
        return tdl.explain(jax.vmap(tdl.jit(iterate), (0, None)), x, matrix)[0].engine

    assert [engine(512, 512), engine(4, 512), engine(10_000, 64)] == ["xla", "fused", "fused"]
    assert tdl.explain(tdl.jit(halve, engine="xla"), 9.0)[0].engine == "xla"


@pytest.mark.parametrize(
    ("module", "name", "stand_in", "why"),
    [
        (ffi, "api_version", lambda: (1, 0), "version 1.0 of XLA's FFI"),
        (llvm, "build", lambda *args: 1 / 0, "ZeroDivisionError"),
        (lowering, "Program", lambda *args: [][0], "IndexError"),
    ],
)
def test_any_failure_leaves_ordinary_jax(monkeypatch, module, name, stand_in, why):
    monkeypatch.setattr(module, name, stand_in)
    assert why in tdl.explain(tdl.jit(halve), 9.0)[0].reason
    assert tdl.jit(halve)(9.0) == 9 / 16


def test_code_that_llvm_optimises_into_nonsense_is_compiled_plainly(monkeypatch, tmp_path):
    optimize, tries = llvm.optimize, []

    def spoil(module, target, fully):
        tries.append(fully)
        optimize(module, target, fully)
        if fully:
            module.get_function("kernel").linkage = "common"  # Which only a variable may have.

    demanded(halve)(9.0)  # The handler is built once, and is not to be spoilt.
    monkeypatch.setenv("TDL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(llvm, "optimize", spoil)
    assert_same(demanded(decay)(X, 0.5), jax.jit(decay)(X, 0.5))
    assert tries == [True, False]


def test_other_platforms_and_exports_get_ordinary_jax():
    text = tdl.jit(halve).trace(9.0).lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.while" in text
    with pytest.raises(fuse.Unsupported, match="not on tpu"):
        demanded(halve).trace(9.0).lower(lowering_platforms=("tpu",))
    assert jax.export.export(tdl.jit(halve))(9.0).call(9.0) == 9 / 16


def test_debugging_modes():
    seen = []
    with jax.disable_jit():
        tdl.jit(lambda x: seen.append(float(halve(x))))(jnp.float32(9))
    assert seen == [9 / 16]
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="log"):
        tdl.jit(lambda x: jnp.log(-halve(x)))(9.0)
    checked = checkify.checkify(tdl.jit(lambda x: jnp.log(-halve(x))), checkify.float_checks)
    assert "log" in checked(9.0)[0].get()


def test_bad_arguments():
    with pytest.raises(ValueError, match="engine must be one of"):
        tdl.jit(engine="fast")
    with pytest.raises(TypeError, match="expected a function"):
        tdl.jit("fused")


def test_fresh_traces_of_one_program_have_one_identity():
    def identity(table=X, engine="auto", axes=(0, None)):
        def run(x, rate):
            return decay(x * table, rate)

        return identify(jax.jit(jax.vmap(fuse.fused(run, engine=engine), axes)).trace(X, X))[0]

    assert identity() == identity()
    assert identity().reusable
    others = identity(2 * X), identity(engine="fused"), identity(axes=(None, 0))
    assert len({identity(), *others}) == 4


def test_the_unjitted_form_sees_edits():
    settings = {"rate": 0.5}
    run = fuse.fused(lambda x: loss(x, settings["rate"]), engine="fused")
    for settings["rate"] in (0.5, 0.25):
        np.testing.assert_allclose(run(X), loss(X, settings["rate"]), rtol=2e-5)
