"""The functions of one run, which an engine maps over a block."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from tdl import fuse
from tdl._jax.authorship import is_stock
from tdl._jax.compiling import anew, current
from tdl._jax.identity import Identity, identify
from tdl._jax.memo import remembered_by_shapes
from tdl.core import Record, Tree
from tdl.fuse import jaxprs


class Footprint(NamedTuple):
    """The bytes that one run needs."""

    state: int  # touched at every step
    buffers: int  # mostly idle
    measures: int


class Jitted:
    """The functions of one kind of run. Each is traced once, and keeps its compiled code.

    Attributes:
        whole: A run's results, given its inputs.
        traced: The trace of `whole`, which both identifies the code and is what runs.
    """

    pauses = False
    """Whether a run can also be taken in pieces, and so can be saved before its end."""

    def __init__(self, example: Tree) -> None:
        self.whole = jax.jit(anew(self._whole), keep_unused=True)
        self.example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)

    @functools.cached_property
    def traced(self) -> Any:
        return self.whole.trace(self.example)

    @functools.cached_property
    def identity(self) -> Identity:
        return identify(self.traced)[0]

    @functools.cached_property
    def unsupported(self) -> str:
        """Why the fused engine cannot read it, if it cannot."""
        _ = self.traced  # A fault in the user's own code is no reason for XLA, and raises here.
        try:
            fuse.trace(self.whole, [self.example])
        except Exception as error:
            return fuse.reason(error)
        return ""

    @functools.cached_property
    def has_loop(self) -> bool:
        return jaxprs.has_loop(self.traced.jaxpr.jaxpr)

    @functools.cached_property
    def footprint(self) -> Footprint:
        raise NotImplementedError

    def check(self) -> None:
        """Raise if the run's code is at fault, where XLA would find that only once it runs."""

    def _whole(self, inputs: Any) -> Record:
        raise NotImplementedError


def cached(kind: type[Jitted]) -> Callable[[Tree], Any]:
    """What makes a `kind`, or finds the one for such inputs and for their code as it is now."""

    @remembered_by_shapes
    def find(example: Tree) -> Jitted:
        if is_stock(example):
            return kind(example)
        return current(lambda: kind(example), lambda jitted: jitted.traced, find)

    return find
