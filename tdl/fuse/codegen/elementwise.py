"""Elementwise operations, with XLA's results wherever LLVM has none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tdl.fuse.codegen import complex_math, vector_math
from tdl.fuse.codegen.arrays import SMALL
from tdl.fuse.codegen.builder import Builder, Value, constant
from tdl.fuse.ir.graph import DTYPES, Op


class Operation(NamedTuple):
    emit: Callable[..., Value]  # (builder, op, *operands)
    cost: int = 1  # roughly, in additions


MATH = {
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log": "log",
    "log_plus_one": "log1p",
    "sine": "sin",
    "cosine": "cos",
    "tan": "tan",
    "tanh": "tanh",
    "atan2": "atan2",
    "cbrt": "cbrt",
}
"""Operations that call the C library, by its names. The GPU's has the same ones."""
LIBRARY = (*MATH.values(), "pow", "fmod")
MATH_COST = 50
_FALSE = constant("i1", 0)


def operation(op: Op) -> Operation | None:
    """How to emit an elementwise operation, for its operands' types."""
    if op.operands[0].dtype not in complex_math.PARTS or op.name in (
        "compare",
        "convert",
        "select",
    ):
        return OPERATIONS[op.name]
    if op.name not in complex_math.FUNCTIONS:
        return None
    cost = 4 * OPERATIONS[op.name].cost
    return Operation(lambda b, op, *zs: complex_math.evaluate(b, op.name, *zs), cost)


def convert(b: Builder, x: Value, dtype: str) -> Value:
    source, target = DTYPES[x.dtype], DTYPES[dtype]
    if dtype == x.dtype:
        return x
    if dtype == "i1":
        return compare(b, "NE", x, _like(x, 0))
    if target.kind == "c":
        parts = complex_math.split(b, x) if source.kind == "c" else (x, _like(x, 0))
        return complex_math.join(b, *(convert(b, y, complex_math.PARTS[dtype]) for y in parts))
    if source.kind == "c":
        return convert(b, complex_math.split(b, x)[0], dtype)
    if source.kind == "f" and target.kind != "f":
        return _saturate(b, x, dtype)
    if target.kind == "f" and source.kind != "f":
        return b.cast("sitofp" if source.kind == "i" else "uitofp", x, dtype)
    if _bits(x.dtype) == _bits(dtype):
        return x._replace(dtype=dtype)
    wider = {"f": "fpext", "i": "sext"}.get(source.kind, "zext")
    narrower = "fptrunc" if source.kind == "f" else "trunc"
    return b.cast(wider if _bits(dtype) > _bits(x.dtype) else narrower, x, dtype)


def compare(b: Builder, direction: str, x: Value, y: Value) -> Value:
    code = direction.lower()
    if _kind(x) == "c":
        equal = complex_math.evaluate(b, "equal", x, y)
        return {"eq": equal, "ne": b.binary("xor", equal, constant("i1", 1))}[code]
    if _kind(x) == "f":
        return b.binary("fcmp une" if code == "ne" else f"fcmp o{code}", x, y)
    sign = "" if code in ("eq", "ne") else "s" if _kind(x) == "i" else "u"
    return b.binary(f"icmp {sign}{code}", x, y)


def extreme(b: Builder, which: str, x: Value, y: Value) -> Value:
    """The "max" or the "min" of two values. NaN wins."""
    if _kind(x) != "f":
        return b.intrinsic(("s" if _kind(x) == "i" else "u") + which, x, y)
    # To order −0 and +0 as well would double the cost on x86.
    return b.intrinsic(which + "imum", x, y, fast="nsz")


def add(b: Builder, x: Value, y: Value) -> Value:
    if _kind(x) == "c":
        return complex_math.evaluate(b, "add", x, y)
    return b.binary({"f": "fadd", "b": "or"}.get(_kind(x), "add"), x, y)


def multiply(b: Builder, x: Value, y: Value) -> Value:
    if _kind(x) == "c":
        return complex_math.evaluate(b, "multiply", x, y)
    return b.binary("fmul" if _kind(x) == "f" else "mul", x, y)


def multiply_add(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return b.intrinsic("fmuladd", x, y, z) if _kind(x) == "f" else add(b, multiply(b, x, y), z)


def _kind(x: Value) -> str:
    return DTYPES[x.dtype].kind


def _bits(dtype: str) -> int:
    return int(dtype.lstrip("uif"))


def _like(x: Value, number: Any) -> Value:
    return constant(x.dtype, number)


def _saturate(b: Builder, x: Value, dtype: str) -> Value:
    """Truncate a float. As in XLA, what is out of range saturates, and NaN is 0."""
    limits = np.iinfo(DTYPES[dtype])
    whole = b.cast("fptosi" if limits.min else "fptoui", x, dtype)
    whole = b.select(compare(b, "GE", x, _like(x, limits.max + 1)), _like(whole, limits.max), whole)
    whole = b.select(compare(b, "LE", x, _like(x, limits.min)), _like(whole, limits.min), whole)
    return b.select(compare(b, "NE", x, x), _like(whole, 0), whole)


def _compare(b: Builder, op: Op, x: Value, y: Value) -> Value:
    if op.attrs.get("compare_type") == "TOTALORDER" and _kind(x) == "f":
        x, y = _ordinal(b, x), _ordinal(b, y)
    return compare(b, op.attrs["comparison_direction"], x, y)


def _ordinal(b: Builder, x: Value) -> Value:
    """A signed integer that sorts as the float does in IEEE 754's total order."""
    bits = b.cast("bitcast", x, f"i{_bits(x.dtype)}")
    flipped = b.binary("xor", bits, _like(bits, 2 ** (_bits(x.dtype) - 1) - 1))
    return b.select(compare(b, "LT", bits, _like(bits, 0)), flipped, bits)


def _divide(b: Builder, op: Op, x: Value, y: Value) -> Value:
    """Integers never trap. As in XLA, x / 0 has all bits set, x % 0 = x, and MIN / −1 = MIN."""
    quotient = op.name == "divide"
    if _kind(x) == "f":
        return b.binary("fdiv", x, y) if quotient else vector_math.call(b, "fmod", x, y)
    zero = unsafe = compare(b, "EQ", y, _like(y, 0))
    if signed := _kind(x) == "i":
        least = compare(b, "EQ", x, _like(x, np.iinfo(DTYPES[x.dtype]).min))
        unsafe = b.binary("or", zero, b.binary("and", least, compare(b, "EQ", y, _like(y, -1))))
    opcode = ("s" if signed else "u") + ("div" if quotient else "rem")
    result = b.binary(opcode, x, b.select(unsafe, _like(y, 1), y))
    return b.select(zero, _like(x, -1) if quotient else x, result)


def _power(b: Builder, op: Op, x: Value, y: Value) -> Value:
    if _kind(x) == "f":
        return vector_math.call(b, "pow", x, y)
    result, square = _like(x, 1), x
    for bit in range(_bits(x.dtype)):
        used = compare(b, "NE", b.binary("and", y, _like(y, 1 << bit)), _like(y, 0))
        result, square = (
            b.select(used, multiply(b, result, square), result),
            multiply(b, square, square),
        )
    if _kind(x) != "i":
        return result
    fraction = b.binary(
        "and", compare(b, "LT", y, _like(y, 0)), compare(b, "NE", _abs(b, op, x), _like(x, 1))
    )
    return b.select(fraction, _like(x, 0), result)


def _shift(opcode: str) -> Operation:
    """A shift by the width or more pushes every bit out."""

    def emit(b: Builder, op: Op, x: Value, by: Value) -> Value:
        bits = _bits(x.dtype)
        if by.name.isdigit() and int(by.name) < bits:
            return b.binary(opcode, x, by)
        if opcode == "ashr":
            return b.binary(opcode, x, b.intrinsic("umin", by, _like(by, bits - 1)))
        inside = b.binary("icmp ult", by, _like(by, bits))
        return b.select(inside, b.binary(opcode, x, by), _like(x, 0))

    return Operation(emit)


def _abs(b: Builder, op: Op, x: Value) -> Value:
    return b.intrinsic("fabs", x) if _kind(x) == "f" else b.intrinsic("abs", x, flags=[_FALSE])


def _negate(b: Builder, op: Op, x: Value) -> Value:
    if _kind(x) == "f":
        return b.emit(x.dtype, x.width, f"fneg {x}")
    return b.binary("sub", _like(x, 0), x)


def _sign(b: Builder, op: Op, x: Value) -> Value:
    """Zeros and NaN are their own signs."""
    rest = b.select(compare(b, "LT", x, _like(x, 0)), _like(x, -1), x)
    return b.select(compare(b, "GT", x, _like(x, 0)), _like(x, 1), rest)


def _is_finite(b: Builder, op: Op, x: Value) -> Value:
    return compare(b, "LT", b.intrinsic("fabs", x), _like(x, np.inf))


def _rsqrt(b: Builder, op: Op, x: Value) -> Value:
    return b.binary("fdiv", _like(x, 1), b.intrinsic("sqrt", x))


def _binary(floats: str, integers: str) -> Operation:
    return Operation(lambda b, op, x, y: b.binary(floats if _kind(x) == "f" else integers, x, y))


def _intrinsic(name: str, cost: int = 1, *flags: Value) -> Operation:
    return Operation(lambda b, op, x: b.intrinsic(name, x, flags=flags), cost)


def _math(name: str) -> Operation:
    def emit(b: Builder, op: Op, *xs: Value) -> Value:
        # Also for a lone element of a long array, so that equal elements stay equal.
        return vector_math.call(b, name, *xs, in_vectors=b.simd and op.result.size > SMALL)

    return Operation(emit, MATH_COST)


OPERATIONS: dict[str, Operation] = {
    "abs": Operation(_abs),
    "add": Operation(lambda b, op, x, y: add(b, x, y)),
    "and": _binary("", "and"),
    "bitcast_convert": Operation(lambda b, op, x: b.cast("bitcast", x, op.result.dtype), 0),
    "ceil": _intrinsic("ceil"),
    "clamp": Operation(lambda b, op, lo, x, hi: extreme(b, "min", extreme(b, "max", x, lo), hi), 2),
    "compare": Operation(_compare),
    "complex": Operation(lambda b, op, x, y: complex_math.join(b, x, y)),
    "convert": Operation(lambda b, op, x: convert(b, x, op.result.dtype)),
    "count_leading_zeros": _intrinsic("ctlz", 1, _FALSE),
    "divide": Operation(_divide, 8),
    "floor": _intrinsic("floor"),
    "fma": Operation(lambda b, op, x, y, z: b.intrinsic("fma", x, y, z)),
    "imag": Operation(lambda b, op, x: _like(x, 0), 0),
    "is_finite": Operation(_is_finite),
    "maximum": Operation(lambda b, op, x, y: extreme(b, "max", x, y)),
    "minimum": Operation(lambda b, op, x, y: extreme(b, "min", x, y)),
    "multiply": Operation(lambda b, op, x, y: multiply(b, x, y)),
    "multiply_add": Operation(lambda b, op, x, y, z: multiply_add(b, x, y, z)),
    "negate": Operation(_negate),
    "not": Operation(lambda b, op, x: b.binary("xor", x, _like(x, -1))),
    "or": _binary("", "or"),
    "popcnt": _intrinsic("ctpop"),
    "power": Operation(_power, MATH_COST),
    "real": Operation(lambda b, op, x: x, 0),
    "remainder": Operation(_divide, 20),
    "round_nearest_afz": _intrinsic("round"),
    "round_nearest_even": _intrinsic("roundeven"),
    "rsqrt": Operation(_rsqrt, 16),
    "select": Operation(lambda b, op, choice, x, y: b.select(choice, x, y)),
    "shift_left": _shift("shl"),
    "shift_right_arithmetic": _shift("ashr"),
    "shift_right_logical": _shift("lshr"),
    "sign": Operation(_sign, 2),
    "sqrt": _intrinsic("sqrt", 8),
    "subtract": _binary("fsub", "sub"),
    "xor": _binary("", "xor"),
    **{name: _math(function) for name, function in MATH.items()},
}
