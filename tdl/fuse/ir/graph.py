"""The program that the stages pass along: StableHLO as plain Python objects."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

DTYPES: dict[str, np.dtype] = {
    "i1": np.dtype(bool),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (32, 64)},
    **{f"complex<f{bits}>": np.dtype(f"complex{2 * bits}") for bits in (32, 64)},
}
"""The supported element types, by their StableHLO names."""


class Unsupported(NotImplementedError):
    """The fused engine cannot compile this program, or cannot run on this device."""


@contextlib.contextmanager
def failing_as_unsupported(what: str = "this program") -> Iterator[None]:
    """Turn any failure of the compiler into `Unsupported`, so that callers can use XLA instead."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise Unsupported(f"the fused engine failed to compile {what} ({cause})") from error


@dataclass(eq=False, slots=True)
class Var:
    """An array that is defined once."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False, slots=True)
class Op:
    """An operation. Its regions may use any variable that is defined before it."""

    name: str
    operands: list[Var]
    results: list[Var]
    attrs: dict[str, Any] = field(default_factory=dict)
    regions: list["Block"] = field(default_factory=list)
    origin: str = ""
    """The JAX function that it comes from, for messages."""

    @property
    def result(self) -> Var:
        return self.results[0]

    def captured(self) -> list[Var]:
        """The outer variables that the regions use."""
        return list(dict.fromkeys(var for region in self.regions for var in region.free()))

    def inputs(self) -> list[Var]:
        return self.operands + self.captured() if self.regions else self.operands


@dataclass(eq=False, slots=True)
class Block:
    args: list[Var]
    ops: list[Op]
    results: list[Var]

    def free(self) -> list[Var]:
        """The variables that the block uses and does not define."""
        defined = {*self.args, *(var for op in self.ops for var in op.results)}
        used = [var for op in self.ops for var in op.inputs()] + self.results
        return [var for var in dict.fromkeys(used) if var not in defined]

    def blocks(self) -> Iterator["Block"]:
        """This block and all those inside it."""
        yield self
        for op in self.ops:
            for region in op.regions:
                yield from region.blocks()

    def walk(self) -> Iterator[Op]:
        """Every operation, at any depth."""
        return (op for block in self.blocks() for op in block.ops)
