"""float32 functions on whole vectors, where the C library would take one element at a time.

Each reduces its argument and sums a Taylor series in float64, which leaves only the last rounding.
"""

import math
from collections.abc import Callable, Sequence

from tdl.fuse.codegen.builder import Builder, Value, constant

PI_REST = math.sin(math.pi)
"""π − float(π)."""
LARGEST_ANGLE = 2.0**20


def call(b: Builder, name: str, *xs: Value, in_vectors: bool = False) -> Value:
    """The function with this C name. `in_vectors` has a scalar rounded as vectors are."""
    x = xs[0]
    if name not in FUNCTIONS or x.dtype != "f32" or not (in_vectors or x.width > 1):
        return _library(b, name, *xs)
    wide = b.cast("fpext", x, "f64")
    y = b.cast("fptrunc", FUNCTIONS[name](b, wide), "f32")
    if name not in ("sin", "cos"):
        return y
    huge = b.binary("fcmp ogt", b.intrinsic("fabs", wide), _number(LARGEST_ANGLE))
    result = b.variable(y)
    with b.only_if(b.any(huge), rarely=True):
        b.set(result, b.select(huge, _library(b, name, x), y))
    return b.get(result)


def _library(b: Builder, name: str, *xs: Value) -> Value:
    function = name + "f" * (xs[0].dtype == "f32")
    columns = zip(*map(b.elements, b.match(*xs)), strict=True)
    return b.vector([b.call(function, xs[0].dtype, *column) for column in columns])


def _number(x: float) -> Value:
    return constant("f64", x)


def _bits(n: int) -> Value:
    return constant("i64", n)


def _polynomial(b: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    y = _number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        y = b.intrinsic("fmuladd", y, x, _number(coefficient))
    return y


def _nearest(b: Builder, x: Value, scale: float, shift: float = 0) -> tuple[Value, Value]:
    """The whole number nearest to scale · x + shift: as a float, and in the low bits of an i64."""
    magic = _number(1.5 * 2**52)  # Adding it leaves no room for a fraction.
    shifted = b.binary("fadd", b.intrinsic("fmuladd", x, _number(scale), _number(shift)), magic)
    return b.binary("fsub", shifted, magic), b.cast("bitcast", shifted, "i64")


def _exp_parts(b: Builder, x: Value) -> tuple[Value, Value]:
    """2^k and e^r − 1, where x = k ln 2 + r."""
    x = b.select(b.binary("fcmp ogt", x, _number(200)), _number(200), x)
    x = b.select(b.binary("fcmp olt", x, _number(-200)), _number(-200), x)
    k, bits = _nearest(b, x, 1 / math.log(2))
    r = b.intrinsic("fmuladd", k, _number(-math.log(2)), x)
    power = b.binary("shl", b.binary("add", bits, _bits(1023)), _bits(52))
    series = _polynomial(b, r, [1 / math.factorial(n) for n in range(1, 9)])
    return b.cast("bitcast", power, "f64"), b.binary("fmul", r, series)


def _exp(b: Builder, x: Value) -> Value:
    power, rest = _exp_parts(b, x)
    return b.intrinsic("fmuladd", power, rest, power)


def _expm1(b: Builder, x: Value) -> Value:
    power, rest = _exp_parts(b, x)
    return b.intrinsic("fmuladd", power, rest, b.binary("fsub", power, _number(1)))


def _tanh(b: Builder, x: Value) -> Value:
    y = _expm1(b, b.binary("fadd", x, x))
    return b.binary("fdiv", y, b.binary("fadd", y, _number(2)))


def _log(b: Builder, x: Value) -> Value:
    """k ln 2 + 2 artanh((m − 1) / (m + 1)), where x = 2^k m, and m is within √2 of 1."""
    bits = b.cast("bitcast", x, "i64")
    least = b.cast("bitcast", _number(math.sqrt(0.5)), "i64")
    k = b.binary("ashr", b.binary("sub", bits, least), _bits(52))
    m = b.cast("bitcast", b.binary("sub", bits, b.binary("shl", k, _bits(52))), "f64")
    s = b.binary("fdiv", b.binary("fsub", m, _number(1)), b.binary("fadd", m, _number(1)))
    series = _polynomial(b, b.binary("fmul", s, s), [2 / n for n in range(1, 12, 2)])
    whole = b.cast("sitofp", b.cast("trunc", k, "i32"), "f64")
    y = b.intrinsic("fmuladd", whole, _number(math.log(2)), b.binary("fmul", s, series))
    y = b.select(b.binary("fcmp oeq", x, _number(0)), _number(-math.inf), y)
    y = b.select(b.binary("fcmp oeq", x, _number(math.inf)), x, y)
    return b.select(b.binary("fcmp ult", x, _number(0)), _number(math.nan), y)


def _log1p(b: Builder, x: Value) -> Value:
    tiny = b.binary("fcmp olt", b.intrinsic("fabs", x), _number(2.0**-26))
    return b.select(tiny, x, _log(b, b.binary("fadd", x, _number(1))))


def _sine(b: Builder, x: Value, turn: float) -> Value:
    """sin(x + turn · π) = (−1)^k sin r, where x + turn · π = k π + r."""
    k, bits = _nearest(b, x, 1 / math.pi, turn)
    k = b.binary("fsub", k, _number(turn))
    r = b.intrinsic(
        "fmuladd", k, _number(-PI_REST), b.intrinsic("fmuladd", k, _number(-math.pi), x)
    )
    coefficients = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    y = b.binary("fmul", r, _polynomial(b, b.binary("fmul", r, r), coefficients))
    signed = b.binary("xor", b.cast("bitcast", y, "i64"), b.binary("shl", bits, _bits(63)))
    return b.cast("bitcast", signed, "f64")


FUNCTIONS: dict[str, Callable[[Builder, Value], Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "sin": lambda b, x: _sine(b, x, 0),
    "cos": lambda b, x: _sine(b, x, 0.5),
}
