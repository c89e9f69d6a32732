"""Text for the values of axes."""

import collections
import re
from typing import Any


def label(value: Any) -> str:
    """Text for a setting's value. A function goes by its name, since its address changes."""
    return re.sub(r" at 0x[0-9a-fA-F]+(?=>)", "", str(getattr(value, "__name__", value)))


def distinct(texts: list[str]) -> list[str]:
    """Number the labels that repeat, such as those of two lambdas, so that `.sel` works."""
    counts = collections.Counter(texts)
    return [f"{text} #{i}" if counts[text] > 1 else text for i, text in enumerate(texts)]
