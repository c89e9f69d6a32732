"""Settings that are no grid: explicit lists, and random search."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tdl.core import checks, memory
from tdl.sweeps.grid.ranges import length

DIGITS = 6
"""Drawn values are rounded, so that they are the same on every machine and can be typed again."""
VALUE_BYTES = 400
"""What one value of an axis takes at the most, with its label and its stored record."""


def check_count(values: int, what: str) -> None:
    """Raise unless so many values of axes fit in memory."""
    memory.require(VALUE_BYTES * values, f"{what} with {values:,} values", "use fewer")


class Settings:
    """A list of settings, which becomes one dimension of a sweep.

    Each row is a dict by path. A list or an array in a row stands for each of its values, so
    `{"lam": 0.9, "alpha": [0.1, 0.2]}` is two settings. A tuple is one value.
    """

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.columns: dict[str, list[Any]] = {}
        for number, row in enumerate(rows):
            if not isinstance(row, Mapping) or not row:
                raise TypeError(f"a setting must be a dict such as {{'lam': 0.9}}, not {row!r}")
            self.columns = self.columns or {path: [] for path in row}
            if row.keys() != self.columns.keys():
                raise ValueError(
                    f"every setting must name the same paths, but the first has "
                    f"{list(self.columns)} and number {number + 1} has {list(row)}"
                )
            choices = [_choices(path, row[path]) for path in self.columns]
            check_count(math.prod(map(len, choices)) * len(choices), "a list of settings")
            for values in itertools.product(*choices):
                for column, value in zip(self.columns.values(), values, strict=True):
                    column.append(value)
        if not self.columns:
            raise ValueError("the list of settings is empty")


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Any number from `low` to `high`, alike."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if checks.finite("low", self.low) >= checks.finite("high", self.high):
            raise ValueError(f"low must be below high, but they are {self.low} and {self.high}")

    def ppf(self, u: np.ndarray) -> np.ndarray:
        """The quantiles, under the name that SciPy's distributions use."""
        return self.low + u * (self.high - self.low)


class LogUniform(Uniform):
    """Any order of magnitude from `low` to `high`, alike."""

    def __post_init__(self) -> None:
        checks.positive("low", self.low)
        super().__post_init__()

    def ppf(self, u: np.ndarray) -> np.ndarray:
        return self.low * np.exp(u * math.log(self.high / self.low))


def random_search(space: Mapping[str, Any], samples: int, *, seed: int = 0) -> Settings:
    """Settings drawn at random. More samples begin with the same ones, so a search can grow.

    Args:
        space: By path, a `Uniform`, a `LogUniform`, a SciPy distribution, or a list of choices.

    A setting that is drawn twice runs once.
    """
    samples, seed = checks.count("samples", samples), checks.whole(0)("seed", seed)
    check_count(samples * len(space), "a search")
    values, keys = [], []
    for path, source in space.items():
        u: Any = np.random.default_rng([seed, zlib.crc32(path.encode())]).random(samples)
        if hasattr(source, "ppf"):
            drawn = [float(f"{x:.{DIGITS}g}") for x in source.ppf(u)]
            values.append(drawn)
            keys.append(drawn)
        else:
            choices = _choices(path, list(source) if isinstance(source, tuple) else source)
            picks = (u * len(choices)).astype(int).tolist()
            values.append([choices[i] for i in picks])
            keys.append(picks)
    rows = dict(zip(zip(*keys, strict=True), zip(*values, strict=True), strict=True)).values()
    return Settings({path: [x] for path, x in zip(space, row, strict=True)} for row in rows)


def _choices(path: str, value: Any) -> list[Any]:
    if not isinstance(value, list | range) and getattr(value, "shape", ()) == ():
        return [value]
    if not length(value):
        raise ValueError(f"{path!r} has an empty list of values")
    check_count(length(value), repr(path))
    return list(value)
