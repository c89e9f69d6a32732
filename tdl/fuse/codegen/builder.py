"""LLVM IR as text: typed values that may be vectors, variables, loops and branches."""

import contextlib
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tdl.fuse.ir.graph import DTYPES

_ELEMENTS = {"f32": "float", "f64": "double", "complex<f32>": "i64", "complex<f64>": "i128"}
LONGEST_UNROLLED = 40
"""Lines of a loop's body. Copies of more are slow to compile, and crowd the cache of code."""


class Value(NamedTuple):
    """An LLVM value. As an operand beside a vector, a scalar stands for all its elements."""

    dtype: str
    width: int
    name: str

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def llvm_type(dtype: str, width: int = 1) -> str:
    element = _ELEMENTS.get(dtype) or dtype.removeprefix("u")
    return element if width == 1 else f"<{width} x {element}>"


def constant(dtype: str, number: Any) -> Value:
    if dtype.startswith("f"):
        return Value(dtype, 1, "0x" + struct.pack(">d", DTYPES[dtype].type(number)).hex())
    if dtype.startswith("complex"):
        number = int.from_bytes(DTYPES[dtype].type(number).tobytes(), "little")
    return Value(dtype, 1, str(int(number)))


class Variable(NamedTuple):
    """A mutable value on the stack. LLVM turns these into registers."""

    dtype: str
    width: int
    pointer: str


class Builder:
    """The body of one function, and the module's declarations."""

    predicts_branches = True

    def __init__(self, *, simd: bool = False, permutes: bool = False) -> None:
        """`permutes` says that the target has AVX-512."""
        self.simd, self.permutes = simd, permutes
        self.declarations: dict[str, None] = {}
        self.entry: list[str] = []
        self.lines: list[str] = []
        self.mask: Value | None = None
        """Where lanes have parted ways, those that the current code is for."""
        self._numbers = itertools.count()

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit(self, dtype: str, width: int, instruction: str) -> Value:
        name = self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return Value(dtype, width, name)

    def at_entry(self, instruction: str) -> str:
        """The name of a value that is computed once, as the function begins."""
        name = self.fresh()
        self.entry.append(f"{name} = {instruction}")
        return name

    def module(self, signature: str, attributes: str) -> str:
        body = [f"define {signature} #0 {{", *self.entry, *self.lines, "}"]
        return "\n".join(
            [*self.declarations, *body, f"attributes #0 = {{ nounwind {attributes} }}"]
        )

    # Values

    def splat(self, x: Value, width: int) -> Value:
        if x.width == width:
            return x
        assert x.width == 1
        if not x.name.startswith("%"):
            return Value(x.dtype, width, f"splat ({x})")
        kind = llvm_type(x.dtype, width)
        first = self.emit(x.dtype, width, f"insertelement {kind} poison, {x}, i32 0")
        mask = f"<{width} x i32> zeroinitializer"
        return self.emit(x.dtype, width, f"shufflevector {first}, {kind} poison, {mask}")

    def match(self, *xs: Value) -> list[Value]:
        width = max(x.width for x in xs)
        return [self.splat(x, width) for x in xs]

    def binary(self, opcode: str, x: Value, y: Value) -> Value:
        x, y = self.match(x, y)
        dtype = "i1" if "cmp" in opcode else x.dtype
        return self.emit(dtype, x.width, f"{opcode} {x}, {y.name}")

    def select(self, choice: Value, x: Value, y: Value) -> Value:
        width = max(choice.width, x.width, y.width)
        x, y = self.splat(x, width), self.splat(y, width)
        return self.emit(x.dtype, width, f"select {choice}, {x}, {y}")

    def cast(self, opcode: str, x: Value, dtype: str) -> Value:
        return self.emit(dtype, x.width, f"{opcode} {x} to {llvm_type(dtype, x.width)}")

    def call(self, function: str, dtype: str, *xs: Value, width: int = 1, fast: str = "") -> Value:
        kind = llvm_type(dtype, width)
        self.declarations[f"declare {kind} @{function}({', '.join(x.type for x in xs)})"] = None
        text = f"call {fast} {kind} @{function}({', '.join(map(str, xs))})"
        if dtype != "void":
            return self.emit(dtype, width, text)
        self.do(text)
        return Value(dtype, 1, "")

    def intrinsic(
        self, name: str, *xs: Value, flags: Sequence[Value] = (), fast: str = ""
    ) -> Value:
        """An LLVM intrinsic whose operands and result have one type."""
        x, *rest = self.match(*xs)
        suffix = (f"v{x.width}" if x.width > 1 else "") + x.dtype.removeprefix("u")
        return self.call(
            f"llvm.{name}.{suffix}", x.dtype, x, *rest, *flags, width=x.width, fast=fast
        )

    def pointer(self, address: Value) -> Value:
        """A pointer to the caller's memory."""
        return self.cast("inttoptr", address, "ptr")

    def uniform(self, condition: Value) -> Value:
        """The condition of one of the program's own branches."""
        return condition

    def opaque(self, x: Value) -> Value:
        """A counter of which LLVM then knows nothing. It costs no instruction.

        LLVM would rewrite the sums in its hash as functions of it, which can take seconds to
        compile and double the hash's cost.
        """
        if x.width > 1 or not x.name.startswith("%"):
            return x
        return self.emit(x.dtype, 1, f'call {x.type} asm "", "=r,0"({x}) nounwind memory(none)')

    def elements(self, x: Value) -> list[Value]:
        if x.width == 1:
            return [x]
        return [self.emit(x.dtype, 1, f"extractelement {x}, i32 {i}") for i in range(x.width)]

    def vector(self, xs: Sequence[Value]) -> Value:
        if len(xs) == 1:
            return xs[0]
        vector = Value(xs[0].dtype, len(xs), "poison")
        for i, x in enumerate(xs):
            vector = self.emit(x.dtype, len(xs), f"insertelement {vector}, {x}, i32 {i}")
        return vector

    def shuffle(self, x: Value, y: Value, picks: Sequence[int]) -> Value:
        """These elements of x followed by y."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {i}' for i in picks)}>"
        return self.emit(x.dtype, len(picks), f"shufflevector {x}, {y}, {mask}")

    def halves(self, x: Value) -> list[Value]:
        if x.width == 2:
            return self.elements(x)
        half = x.width // 2
        masks = ramp(0, 1, half), ramp(half, 1, half)
        return [self.emit(x.dtype, half, f"shufflevector {x}, {x}, {mask}") for mask in masks]

    # Variables and control flow

    def variable(self, first: Value) -> Variable:
        variable = Variable(first.dtype, first.width, self.at_entry(f"alloca {first.type}"))
        self.set(variable, first)
        return variable

    def get(self, variable: Variable) -> Value:
        dtype, width, pointer = variable
        return self.emit(dtype, width, f"load {llvm_type(dtype, width)}, ptr {pointer}")

    def set(self, variable: Variable, x: Value) -> None:
        self.do(f"store {self.splat(x, variable.width)}, ptr {variable.pointer}")

    def label(self) -> str:
        return self.fresh("b")

    def begin(self, label: str) -> None:
        self.do(f"{label}:")

    def jump(self, label: str) -> None:
        self.do(f"br label %{label}")

    def leave_unless(self, condition: Value, label: str, *, odds: int | None = None) -> None:
        """Jump to `label` if `condition` is false, and otherwise carry on, at `odds` to one."""
        weights = f', !prof !{{!"branch_weights", i32 {odds}, i32 1}}' if odds else ""
        onward = self.label()
        self.do(f"br {condition}, label %{onward}, label %{label}{weights}")
        self.begin(onward)

    @contextlib.contextmanager
    def only_if(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        end = self.label()
        if rarely:
            condition = self.intrinsic("expect", condition, constant("i1", 0))
        self.leave_unless(condition, end)
        yield
        self.jump(end)
        self.begin(end)

    def any(self, flags: Value) -> Value:
        if flags.width == 1:
            return flags
        return self.call(f"llvm.vector.reduce.or.v{flags.width}i1", "i1", flags)

    def narrowed(self, flags: Value) -> Value:
        """The lanes of the mask that have `flags` set."""
        return flags if self.mask is None else self.select(self.mask, flags, constant("i1", 0))

    @contextlib.contextmanager
    def masked(self, flags: Value) -> Iterator[Value]:
        """Narrow the mask to the lanes that have `flags` set."""
        outer, self.mask = self.mask, self.narrowed(flags)
        yield self.mask
        self.mask = outer

    @contextlib.contextmanager
    def forever(self, most_unrolled: float = math.inf) -> Iterator[str]:
        """A loop, which LLVM may unroll up to so many lines. Yields the label that leaves it."""
        top, end = self.label(), self.label()
        self.jump(top)
        self.begin(top)
        began = len(self.lines)
        yield end
        self.jump(top)
        if len(self.lines) - began > most_unrolled:
            node = self.fresh("!")
            hint = '!{!"llvm.loop.unroll.disable"}'
            self.declarations[f"{node} = distinct !{{{node}, {hint}}}"] = None
            self.lines[-1] += f", !llvm.loop {node}"
        self.begin(end)

    @contextlib.contextmanager
    def count(self, times: int | Value) -> Iterator[Value]:
        """A loop over 0..times − 1, for `times` of at least 1."""
        counter = self.variable(constant("i32", 0))
        with self.forever(LONGEST_UNROLLED) as end:
            i = self.get(counter)
            yield i
            following = self.binary("add nuw nsw", i, constant("i32", 1))
            self.set(counter, following)
            limit = times if isinstance(times, Value) else constant("i32", times)
            # LLVM takes any loop to run 32 times, and so would spill registers in the longest.
            odds = times if isinstance(times, int) and times > 32 else None
            self.leave_unless(self.binary("icmp ult", following, limit), end, odds=odds)


def ramp(first: int, step: int, width: int) -> Value:
    """The constant vector (first, first + step, ...)."""
    return Value("i32", width, f"<{', '.join(f'i32 {first + i * step}' for i in range(width))}>")
