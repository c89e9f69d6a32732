"""Names, text and keys for the values of axes."""

import collections
import dataclasses
import re
from collections.abc import Hashable
from typing import Any

LACKING: Any = type("Lacking", (), {"__repr__": lambda _: "LACKING"})()
"""Stands where a cell has no value for a path."""


@dataclasses.dataclass(frozen=True, eq=False)
class Named:
    """A value of an axis, which results and stored sweeps know by its name.

    On an axis of its own, a dict by name says the same. This form is for lists and searches.
    """

    name: str
    value: Any

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TypeError(f"names must be text, and not empty, but one is {self.name!r}")

    def __str__(self) -> str:
        return self.name


def unnamed(value: Any) -> Any:
    return value.value if isinstance(value, Named) else value


def key_of(value: Any) -> Hashable:
    """What tells an axis's values apart. Objects may be unhashable, so they go by identity."""
    return value if value is None or isinstance(value, str | int | float) else (id(value),)


def label(value: Any) -> str:
    """Text for a setting's value. A function goes by its name, since its address changes."""
    return re.sub(r" at 0x[0-9a-fA-F]+(?=>)", "", str(getattr(value, "__name__", value)))


def words(path: str, value: Any) -> str:
    return f"{path}={value:.6g}" if isinstance(value, float) else f"{path}={label(value)}"


def distinct(texts: list[str]) -> list[str]:
    """Number the labels that repeat, such as those of two lambdas, so that `.sel` works."""
    counts = collections.Counter(texts)
    return [f"{text} #{i}" if counts[text] > 1 else text for i, text in enumerate(texts)]
