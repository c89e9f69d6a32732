"""A function's graph, taken through the stages that do not depend on the target."""

import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tdl.fuse.codegen import ops
from tdl.fuse.codegen.elementwise import OPERATIONS
from tdl.fuse.ir import deferral, schedule
from tdl.fuse.ir.analysis import Dependence
from tdl.fuse.ir.graph import DTYPES, Block, Op, Var, failing_as_unsupported
from tdl.fuse.ir.read import read
from tdl.fuse.ir.simplify import simplify

T = TypeVar("T")
Flags: TypeAlias = tuple[bool, ...]
"""Something that is true or false of each argument."""

REUSE = 64
SMALL_MATRIX = 128**2
"""Below this many elements a matrix stays in the cache, however many rows it is applied to."""

WHOLE_READERS = {"convolution", "dot_general", "reduce", "reduce_window", "sort"}

LARGEST_LITERAL = 256
"""A constant with more elements is passed in as an argument, rather than written in the code."""

READING = contextvars.ContextVar("reading", default=False)
"""Whether JAX is lowering a function for this compiler, and not for XLA."""


def _remembered(method: Callable[["Program", Flags], T]) -> Callable[["Program", Flags], T]:
    """Every call of a kernel asks these questions again, and each takes a walk of the graph."""

    @functools.wraps(method)
    def remembering(self: "Program", args: Flags) -> T:
        if (method, args) not in self.answers:
            self.answers[method, args] = method(self, args)
        return self.answers[method, args]

    return remembering


class Program:
    """One run, from `jax.jit(f).trace(...)`. Raises if it is unsupported."""

    @failing_as_unsupported()
    def __init__(self, traced: Any, platform: str = "cpu") -> None:
        self.structure = traced.out_tree
        inside = contextvars.copy_context()
        inside.run(READING.set, True)
        self.main = simplify(inside.run(read, traced, platform))
        ops.check(self.main)
        _fill_returned_blanks(self.main)
        self.constants = _hoist_constants(self.main)
        schedule.mark_short_loops(self.main)
        self.shared: set[Var] = set()
        for block in self.main.blocks():
            schedule.read_before_overwriting(block)
            self.shared |= schedule.shared_values(block, outermost=block is self.main)
        self.dependence = Dependence(self.main)
        steering = self.dependence.steering()
        self.steers = [arg in steering for arg in self.main.args]
        """For each argument, whether it can affect a branch or an address."""
        self.answers: dict[Any, Any] = {}
        self.kernels: dict[Any, Any] = {}
        """Machine code, by the target and layout that it is for."""

    @_remembered
    def varying(self, args: Flags) -> set[Var]:
        """The variables that differ between runs which differ in the flagged arguments."""
        flagged = (arg for arg, flag in zip(self.main.args, args, strict=True) if flag)
        varying = self.dependence.downstream(flagged)
        # Scratch space is laid out like the arrays that it becomes a part of.
        blanks = {op.result for op in self.main.walk() if op.name == "blank"}
        users = {x: self.dependence.users[x] for x in blanks}
        return varying | {x for x in blanks if users[x] and varying.issuperset(users[x])}

    @_remembered
    def hot_bytes(self, args: Flags) -> int:
        """The largest array that a loop computes whole, of those that `args` vary."""
        among = self.varying(args)
        dense = (op.result for op in self._in_loops() if op.name in OPERATIONS)
        sizes = (x.size * DTYPES[x.dtype].itemsize for x in dense if x in among)
        return max(sizes, default=0)

    @functools.cached_property
    def largest_pass_bytes(self) -> int:
        """The largest array that a loop reads whole, or that anything does if there is no loop."""
        ops = list(self._in_loops()) or self.main.walk()
        passes = (op for op in ops if op.name in OPERATIONS or op.name in WHOLE_READERS)
        arrays = (x for op in passes for x in op.operands)
        return max((x.size * DTYPES[x.dtype].itemsize for x in arrays), default=0)

    @functools.cached_property
    def largest_matrix_product(self) -> int:
        """The most multiplications in a loop's product that uses each number `REUSE` times."""
        return _largest_product(self._in_loops())

    @functools.cached_property
    def largest_product_anywhere(self) -> int:
        return _largest_product(self.main.walk())

    @_remembered
    def largest_shared_matrix(self, args: Flags) -> int:
        """The most elements that a loop multiplies into what `args` vary, and that do not vary."""
        among = self.varying(args)
        products = (
            op for op in self._in_loops() if op.name == "dot_general" and op.result in among
        )
        return max((x.size for op in products for x in op.operands if x not in among), default=0)

    @_remembered
    def carried_bytes(self, args: Flags) -> int:
        """The most that any loop carries or uses from outside, of what `args` vary."""
        among, loops = self.varying(args), (op for op in self.main.walk() if op.name == "while")
        held = ([x for x in op.captured() + op.results if x in among] for op in loops)
        return max((sum(x.size * DTYPES[x.dtype].itemsize for x in xs) for xs in held), default=0)

    @_remembered
    def largest_bytes(self, args: Flags) -> tuple[int, int]:
        """The largest array that `args` vary: of those that are filled, and of all."""
        scratch = {op.result.shape for op in self.main.walk() if op.name == "blank"}
        sizes = {(x.size * DTYPES[x.dtype].itemsize, x.shape) for x in self.varying(args)}
        filled = max((size for size, shape in sizes if shape not in scratch), default=0)
        return filled, max((size for size, _ in sizes), default=0)

    @_remembered
    def loops_differ(self, args: Flags) -> bool:
        """Whether `args` can change how long any loop runs."""
        tests = (op.regions[0].results[0] for op in self.main.walk() if op.name == "while")
        return not self.varying(args).isdisjoint(tests)

    @functools.cached_property
    def defers_passes(self) -> bool:
        """Whether lanes on one path take a loop's pass over its arrays every second iteration."""
        found = (deferral.of(op) for op in self.main.walk() if op.name == "while")
        return any(x and x.pays(in_step=True) for x in found)

    def _in_loops(self) -> Iterator[Op]:
        loops = [region for op in self.main.walk() if op.name == "while" for region in op.regions]
        return (op for loop in loops for op in loop.walk())


def _largest_product(ops: Iterator[Op]) -> int:
    sizes = [0]
    for op in (op for op in ops if op.name == "dot_general"):
        summed = [op.operands[0].shape[d] for d in op.attrs["lhs_contracting_dimensions"]]
        size = op.result.size * math.prod(summed)
        least, _, most = sorted(x.size for x in (*op.operands, op.result))
        sizes.append(size * (size >= REUSE * most and least >= SMALL_MATRIX))
    return max(sizes)


def _fill_returned_blanks(main: Block) -> None:
    """Scratch space that becomes a result is zeros, as on XLA, so that each call gives the same."""
    if blanks := [op for op in main.walk() if op.name == "blank"]:
        dependence = Dependence(main)
        for op in blanks:
            x = op.result
            alike = [
                y
                for y in main.results
                if y.dtype == x.dtype and y.shape[-len(x.shape) :] == x.shape
            ]
            if alike and not dependence.downstream([x]).isdisjoint(alike):
                op.name, op.attrs = "constant", {"value": np.zeros((), DTYPES[x.dtype])}


def _hoist_constants(main: Block) -> list[np.ndarray]:
    constants = []
    for block in main.blocks():
        big = [op for op in block.ops if np.size(op.attrs.get("value", 0)) > LARGEST_LITERAL]
        block.ops = [op for op in block.ops if op not in big]
        main.args += [op.result for op in big]
        constants += [op.attrs["value"] for op in big]
    return constants
