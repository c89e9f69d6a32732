"""Positions in arrays, kept symbolic so that neighbouring elements can be seen to be neighbours."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tdl.fuse.codegen.builder import Builder, Value, constant, ramp


class Index(NamedTuple):
    """offset + Σ factor · term + step · (0, 1, ..., width − 1): a position, or a vector."""

    offset: int = 0
    terms: tuple[tuple[Value, int], ...] = ()
    step: int = 0
    width: int = 1

    @classmethod
    def of(cls, x: Value) -> "Index":
        return cls(terms=((x, 1),)) if not x.name.isdigit() else cls(int(x.name))

    @property
    def is_regular(self) -> bool:
        """Whether its positions are evenly spaced."""
        return all(term.width == 1 for term, _ in self.terms)

    def plus(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return self._replace(offset=self.offset + other)
        offset, step = self.offset + other.offset, self.step + other.step
        return Index(offset, self.terms + other.terms, step, max(self.width, other.width))

    def times(self, n: int) -> "Index":
        terms = tuple((term, factor * n) for term, factor in self.terms)
        return Index(self.offset * n, terms, self.step * n, self.width)

    def collected(self) -> "Index":
        """The same, with each term once."""
        factors: dict[Value, int] = {}
        for term, factor in self.terms:
            factors[term] = factors.get(term, 0) + factor
        return self._replace(terms=tuple(pair for pair in factors.items() if pair[1]))

    def split(self, n: int) -> tuple["Index", "Index"]:
        """A position as whole · n + rest, where `whole` takes all that is plainly a multiple."""
        whole = tuple((term, factor // n) for term, factor in self.terms if factor % n == 0)
        rest = tuple((term, factor) for term, factor in self.terms if factor % n)
        return Index(self.offset // n, whole), Index(self.offset % n, rest)

    def spread(self, width: int) -> "Index":
        """This position and the `width` − 1 after it."""
        return self._replace(step=1, width=width) if width > 1 else self

    def tile(self, b: Builder, size: int, n: int) -> "Index":
        """Where this tile of an axis of n ≥ size begins. The last overlaps the one before it."""
        start = self.times(size)
        if n % size == 0:
            return start
        if not start.terms:
            return Index(min(start.offset, n - size))
        return Index.of(b.intrinsic("umin", start.value(b), constant("i32", n - size)))

    def from_end(self, n: int) -> "Index":
        """These neighbouring positions, counted from the other end of an axis of n."""
        return self._replace(offset=n - self.width - self.offset, terms=self.times(-1).terms)

    def first(self) -> "Index":
        return self._replace(step=0, width=1)

    def value(self, b: Builder) -> Value:
        parts = [
            term if factor == 1 else b.binary("mul", term, constant("i32", factor))
            for term, factor in self.terms
        ]
        if self.offset or not parts:
            parts.append(constant("i32", self.offset))
        if self.step:
            parts.append(ramp(0, self.step, self.width))
        return functools.reduce(functools.partial(b.binary, "add"), parts)


class Point(NamedTuple):
    """A position in an array of some shape."""

    coordinates: tuple[Index, ...]
    flat: Index  # in row-major order

    @classmethod
    def at(cls, coordinates: Sequence[Index], shape: Sequence[int]) -> "Point":
        flat = Index()
        for coordinate, size in zip(coordinates, shape, strict=True):
            flat = flat if size == 1 else flat.times(size).plus(coordinate)
        return cls(tuple(coordinates), flat)

    @classmethod
    def number(cls, flat: int, shape: Sequence[int]) -> "Point":
        coordinates, rest = [], flat
        for size in reversed(shape):
            rest, coordinate = divmod(rest, size)
            coordinates.append(Index(coordinate))
        return cls(tuple(reversed(coordinates)), Index(flat))

    @classmethod
    def unravel(cls, b: Builder, flat: Value, shape: Sequence[int]) -> "Point":
        coordinates, rest = [], flat
        for size in (constant("i32", n) for n in reversed(shape)):
            coordinates.append(Index.of(b.binary("urem", rest, size)))
            rest = b.binary("udiv", rest, size)
        return cls(tuple(reversed(coordinates)), Index.of(flat))


def last_axis(shape: Sequence[int]) -> int:
    return max((d for d, n in enumerate(shape) if n > 1), default=-1)
