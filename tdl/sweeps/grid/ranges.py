"""Whole numbers that may be too many to list."""

from collections.abc import Sized
from typing import TypeAlias

import numpy as np

Numbers: TypeAlias = range | np.ndarray
"""Whole numbers, such as seeds. A range takes no memory, however long it is."""


def length(values: Sized) -> int:
    """`len`, also of a range that is too long for it."""
    if isinstance(values, range) and values:
        return (values[-1] - values[0]) // values.step + 1
    return len(values)


def as_array(numbers: Numbers) -> np.ndarray:
    if isinstance(numbers, range):
        return np.arange(numbers.start, numbers.stop, numbers.step)
    return numbers
