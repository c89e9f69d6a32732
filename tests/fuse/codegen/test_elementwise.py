"""Every elementwise operation against XLA, on random numbers and on all pairs of awkward ones."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tdl.fuse import GridMap, trace
from tdl.fuse.codegen.elementwise import OPERATIONS
from tdl.fuse.codegen.vector_math import FUNCTIONS
from tests.fuse.harness import GRID, LAYOUTS, check, one_layout, slow

pytestmark = pytest.mark.usefixtures("poisoned_scratch")

ON_CPU = jax.default_backend() == "cpu"
COMPARISONS = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge]
TYPES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float32",
    "float64",
]


def operands(dtype, awkward):
    rng, awkward = np.random.default_rng(0), np.array(awkward, dtype)
    pairs = np.stack(np.meshgrid(awkward, awkward)).reshape(2, -1)
    size = -(-(pairs.shape[1] + 200) // np.prod(GRID))
    shape = (2, size * np.prod(GRID) - pairs.shape[1])
    if np.dtype(dtype).kind == "f":
        random = rng.normal(size=shape) * 10.0 ** rng.integers(-2, 3, shape)
    else:
        random = rng.integers(0, 2**64, shape, np.uint64) >> rng.integers(0, 64, shape, np.uint64)
    return np.concatenate([pairs, random.astype(dtype)], 1).reshape(2, *GRID, size)


def floats(dtype):
    ties = [0.5, -0.5, 1.5, 2.5, -2.5]
    edges = [127.9, 128, -129, 255.5, 256, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 2.0**64, -1e30]
    return operands(dtype, [0.0, -0.0, 1, -1, 3, np.inf, -np.inf, np.nan, *ties, *edges])


def integers(dtype):
    info = np.iinfo(dtype)
    awkward = [0, 1, 2, 7, info.bits - 1, info.bits, info.max, info.min] + [-1, -7] * (info.min < 0)
    return operands(dtype, awkward)


def exact_on_floats(x, y):
    binary = [lax.add, lax.sub, lax.mul, lax.max, lax.min, *COMPARISONS]
    unary = [lax.abs, lax.neg, lax.sign, lax.floor, lax.ceil, lax.is_finite, lax.round, jnp.round]
    return {
        **{f.__name__: f(x, y) for f in binary},
        **{f"{i} {f.__name__}": f(x) for i, f in enumerate(unary)},
        **{name: x.astype(name) for name in TYPES},
        "clamp": lax.clamp(x.dtype.type(-1), x, y),
        "select": lax.select(x < y, x, y),
        "bits": lax.bitcast_convert_type(y, f"uint{8 * x.itemsize}"),
        "signs of zeros": jnp.signbit(jnp.nan_to_num(jnp.stack([lax.neg(x), lax.sign(x)]))),
        "total order": jax.extend.core.primitives.lt_to_p.bind(x, y),
    }


def rounded_on_floats(x, y):
    unary = [lax.exp, lax.expm1, lax.log, lax.log1p, lax.sin, lax.cos, lax.tan, lax.tanh, lax.cbrt]
    unary += [lax.sqrt, lax.rsqrt, lax.logistic, lax.erf, lax.erf_inv, lax.asin, lax.square]
    return {
        **{f.__name__: f(x) for f in unary},
        **{f.__name__: f(x, y) for f in (lax.div, lax.rem, lax.atan2, lax.pow)},
        "multiply_add": abs(x) * abs(y) + 1,
        **({"fma": lax.fma(x, y, -x * y)} if hasattr(lax, "fma") else {}),
    }


def on_complex_numbers(z, w):
    unary = [lax.exp, lax.expm1, lax.log, lax.log1p, lax.sin, lax.cos, lax.tan, lax.tanh, lax.sqrt]
    unary += [lax.rsqrt, lax.logistic, lax.neg, lax.sign, lax.abs, lax.conj, jnp.angle, lax.square]
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.pow, lax.max, lax.eq, lax.ne]
    return {
        **{f.__name__: f(z) for f in unary},
        **{f.__name__: f(z, w) for f in binary},
        "conversions": [x.astype(t) for x in (z, z.real, z == w) for t in ("complex64", complex)],
        "far from 1": (abs(z * 1e30), z * 1e30 / (w * 1e30), lax.log1p(z * 1e-20) * 1e20),
    }


def on_integers(x, y):
    binary = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, *COMPARISONS]
    binary += [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor]
    binary += [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
    unary = [lax.neg, lax.bitwise_not, lax.population_count, lax.clz, lax.sign, jnp.abs]
    return {
        **{f.__name__: f(x, y) for f in binary},
        **{f.__name__: f(x) for f in unary},
        **{name: x.astype(name) for name in TYPES},
        "clamp": lax.clamp(x.dtype.type(1), x, y),
        "by constants": (x >> 3, x << 2, x // 7, x % 5),
    }


def on_booleans(x, y):
    binary = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.max, lax.min, *COMPARISONS]
    return [f(x, y) for f in binary], ~x, [x.astype(name) for name in TYPES]


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [
        ("float32", LAYOUTS[:1] + LAYOUTS[2:3]),
        ("float64", one_layout(1)),
        *(slow(dtype, LAYOUTS) for dtype in ("float32", "float64")),
    ],
)
def test_floats(dtype, layouts):
    rtol = {"float32": 2e-6, "float64": 1e-13}[dtype]
    check(exact_on_floats, *floats(dtype), layouts=layouts)
    check(rounded_on_floats, *floats(dtype), layouts=layouts, rtol=rtol, atol=1e-37)


@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [
        *((dtype, one_layout(n)) for n, dtype in enumerate(["int8", "int32", "uint32", "uint64"])),
        *(slow(x, LAYOUTS) for x in ("int8", "uint16", "int32", "uint32", "int64", "uint64")),
    ],
)
def test_integers(dtype, layouts):
    check(on_integers, *integers(dtype), layouts=layouts)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vector_math_is_within_one_rounding_of_float64(name):
    rng = np.random.default_rng(0)
    wide = rng.choice([-1, 1], 20_000) * 10 ** rng.uniform(-30, 30, 20_000)
    x = np.r_[wide, rng.normal(size=20_000) * 20, np.arange(-400, 400) * np.pi / 2]
    x = x.astype(np.float32)[None]
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x.astype(float)).astype(np.float32)
    got = GridMap(getattr(jnp, name), [x], 1)(x)
    np.testing.assert_allclose(got, want, rtol=1.2e-7 if ON_CPU else 4e-7, atol=2e-38)


@pytest.mark.parametrize(
    ("dtype", "layouts"),
    [
        ("complex64", one_layout(2)),
        ("complex128", one_layout(0)),
        *(slow(x, LAYOUTS) for x in "FD"),
    ],
)
def test_complex_numbers(dtype, layouts):
    rng, awkward = np.random.default_rng(0), [1, -3, 0.5j, -2j, 1 + 1j, -4]
    z, w = rng.normal(size=(2, *GRID, 9)) + 1j * rng.normal(size=(2, *GRID, 9))
    z[0, 0, :8], w[0, 0, :8], w[0, 1] = [0, 0, *awkward], [2, 1j + 1, *awkward], z[0, 1]
    close = 30 * np.finfo(dtype).eps
    args = z.astype(dtype), w.astype(dtype)
    check(on_complex_numbers, *args, layouts=layouts, rtol=close, atol=close)


def test_complex_zeros_and_infinities():
    def function(x, y):
        z = lax.complex(x, y)
        results = [f(z) for f in (lax.abs, lax.exp, lax.log, lax.sqrt, lambda z: 1 / z)]
        return [(w.real, w.imag) for w in results]

    parts = [[0, np.inf, 1, -np.inf, -1, -1], [0, 0, np.inf, 0, 0, -0.0]]
    x, y = np.tile(np.float32(parts)[:, None, None], (*GRID, 1))
    check(function, x, y, layouts=one_layout(1), rtol=1e-6, atol=1e-7)


def test_booleans():
    check(on_booleans, *operands(bool, [False, True]), layouts=LAYOUTS[1:3])


def test_these_tests_cover_every_operation():
    x, n = np.zeros(3, np.float32), np.zeros(3, np.int32)
    cases = [(exact_on_floats, x), (rounded_on_floats, x), (on_integers, n)]
    cases += [(on_complex_numbers, x * 1j)]
    covered = {op.name for f, x in cases for op in trace(f, [x, x]).main.walk()}
    assert set(OPERATIONS) - covered == (set() if hasattr(lax, "fma") else {"fma"})
