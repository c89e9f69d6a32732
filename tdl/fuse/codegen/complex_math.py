"""Complex arithmetic. A complex value is an integer that holds both parts, as memory does.

So whatever only moves elements needs no rule of its own, and LLVM removes the packing between
one operation and the next.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from tdl.fuse.codegen import vector_math
from tdl.fuse.codegen.builder import Builder, Value, constant
from tdl.fuse.ir.graph import DTYPES

PARTS = {"complex<f32>": "f32", "complex<f64>": "f64"}


def split(b: Builder, z: Value) -> tuple[Value, Value]:
    """The real and imaginary parts."""
    bits = 4 * DTYPES[z.dtype].itemsize
    high = b.binary("lshr", z, Value(z.dtype, 1, str(bits)))
    x, y = (b.cast("bitcast", b.cast("trunc", v, f"i{bits}"), f"f{bits}") for v in (z, high))
    return x, y


def join(b: Builder, x: Value, y: Value) -> Value:
    """x + iy."""
    dtype, bits = f"complex<{x.dtype}>", x.dtype[1:]
    low, high = (b.cast("zext", b.cast("bitcast", v, f"i{bits}"), dtype) for v in (x, y))
    return b.binary("or", low, b.binary("shl", high, Value(dtype, 1, bits)))


def evaluate(b: Builder, name: str, *zs: Value) -> Value:
    """The StableHLO operation of this name."""
    parts = (split(b, z) for z in zs)
    result = FUNCTIONS[name](*((Real(b, x), Real(b, y)) for x, y in parts))
    return result.value if isinstance(result, Real) else join(b, *(x.value for x in result))


@dataclass
class Real:
    """A float whose operators emit code, so that the formulas below read as formulas."""

    b: Builder
    value: Value

    def like(self, other: "Real | float") -> "Real":
        return other if isinstance(other, Real) else Real(self.b, constant(self.value.dtype, other))

    def binary(self, opcode: str, other: "Real | float") -> "Real":
        return Real(self.b, self.b.binary(opcode, self.value, self.like(other).value))

    def __add__(self, other: "Real | float") -> "Real":
        return self.binary("fadd", other)

    def __sub__(self, other: "Real | float") -> "Real":
        return self.binary("fsub", other)

    def __mul__(self, other: "Real | float") -> "Real":
        return self.binary("fmul", other)

    def __truediv__(self, other: "Real | float") -> "Real":
        return self.binary("fdiv", other)

    def __lt__(self, other: "Real | float") -> "Real":
        return self.binary("fcmp olt", other)

    def equals(self, other: "Real | float") -> "Real":
        return self.binary("fcmp oeq", other)

    def __neg__(self) -> "Real":
        return self * -1

    def __abs__(self) -> "Real":
        return _call("fabs", self)


Complex: TypeAlias = tuple[Real, Real]


def _call(name: str, *xs: Real) -> Real:
    b, values = xs[0].b, [x.value for x in xs]
    if name in ("fabs", "sqrt"):
        return Real(b, b.intrinsic(name, *values))
    return Real(b, vector_math.call(b, name, *values, in_vectors=b.simd))


def _where(choice: Real, x: Real | float, y: Real) -> Real:
    return Real(y.b, y.b.select(choice.value, y.like(x).value, y.value))


def _equal(z: Complex, w: tuple[Real | float, Real | float]) -> Real:
    return z[0].equals(w[0]).binary("and", z[1].equals(w[1]))


def _abs(z: Complex) -> Real:
    """m √(1 + (n / m)²) for parts of sizes m ≥ n, whose squares could overflow."""
    x, y = map(abs, z)
    most, least = _where(x < y, y, x), _where(x < y, x, y)
    ratio = _where(least.equals(most), 1, least / most)
    return most * _call("sqrt", ratio * ratio + 1)


def _multiply(z: Complex, w: Complex) -> Complex:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


def _divide(z: Complex, w: Complex) -> Complex:
    """Smith's method: both are first scaled by the divisor's larger part."""
    larger = _where(abs(w[0]) < abs(w[1]), w[1], w[0])
    c, d = (_where(part.equals(larger), 1, part / larger) for part in w)  # Also if it is infinite.
    (x, y), size = _multiply(z, (c, -d)), w[0] * c + w[1] * d
    by_zero = larger.equals(0)
    return _where(by_zero, z[0] * math.inf, x / size), _where(by_zero, z[1] * math.inf, y / size)


def _exp(z: Complex) -> Complex:
    size, y = _call("exp", z[0]), z[1]
    return size * _call("cos", y), _where(y.equals(0), y, size * _call("sin", y))


def _expm1(z: Complex) -> Complex:
    """The real part is (eˣ − 1) cos y − 2 sin²(y / 2)."""
    x, y = z
    sine = _call("sin", y / 2)
    return _call("expm1", x) * _call("cos", y) - sine * sine * 2, _exp(z)[1]


def _log(z: Complex) -> Complex:
    return _call("log", _abs(z)), _call("atan2", z[1], z[0])


def _log1p(z: Complex) -> Complex:
    """Near 0, the real part is ½ log(1 + 2x + x² + y²)."""
    x, y = z
    far, angle = _log((x + 1, y))
    return _where(abs(x) + abs(y) < 0.5, _call("log1p", x * (x + 2) + y * y) / 2, far), angle


def _sqrt(z: Complex) -> Complex:
    """Its parts have the sizes t = √((|z| + |x|) / 2) and |y| / 2t."""
    x, y = z
    t = _call("sqrt", _abs(z) / 2 + abs(x) / 2)
    other = _where(t.equals(0), 0, _where(abs(y).equals(math.inf), math.inf, abs(y) / (t * 2)))
    size = _where(x < 0, t, other)
    return _where(x < 0, other, t), _where(y < 0, -size, size)  # As in XLA, y = −0 counts as +0.


def _power(z: Complex, w: Complex) -> Complex:
    """exp(w log z), but z⁰ = 1, and 0ʷ = 0 for a real w > 0."""
    x, y = _exp(_multiply(w, _log(z)))
    zero, one = _equal(z, (0, 0)).binary("and", _equal(w, (abs(w[0]), 0))), _equal(w, (0, 0))
    return _where(one, 1, _where(zero, 0, x)), _where(zero.binary("or", one), 0, y)


def _tangent(t: Real, u: Real) -> Complex:
    """tanh(x + iy), for t = tanh x and u = tan y."""
    return _divide((t, u), (t.like(1), t * u))


def _tan(z: Complex) -> Complex:
    y, x = _tangent(_call("tanh", z[1]), _call("tan", z[0]))
    return x, y


def _sign(z: Complex) -> Complex:
    size = _abs(z)
    return _where(size.equals(0), 0, z[0] / size), _where(size.equals(0), 0, z[1] / size)


FUNCTIONS: dict[str, Callable[..., Real | Complex]] = {
    "abs": _abs,
    "add": lambda z, w: (z[0] + w[0], z[1] + w[1]),
    "divide": _divide,
    "equal": _equal,
    "exponential": _exp,
    "exponential_minus_one": _expm1,
    "imag": lambda z: z[1],
    "log": _log,
    "log_plus_one": _log1p,
    "multiply": _multiply,
    "negate": lambda z: (-z[0], -z[1]),
    "power": _power,
    "real": lambda z: z[0],
    "rsqrt": lambda z: _divide((z[0].like(1), z[0].like(0)), _sqrt(z)),
    "sign": _sign,
    "sqrt": _sqrt,
    "subtract": lambda z, w: (z[0] - w[0], z[1] - w[1]),
    "tan": _tan,
    "tanh": lambda z: _tangent(_call("tanh", z[0]), _call("tan", z[1])),
}
"""JAX lowers the other functions of complex numbers to these, and to real ones."""
