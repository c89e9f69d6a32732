"""A run's measures as a dataset's variables. A pytree gives one for each of its arrays."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from tdl.core import Tree
from tdl.loop import Measure
from tdl.loop.measures import Measures

TIME = ("episode", "step")
"""The names of the dimension that runs along each run."""

Arrays: TypeAlias = dict[str, np.ndarray]
Variables: TypeAlias = dict[str, dict[str, Any]]
"""By name, what a dataset says of each variable, in JSON's types."""


def flat(measured: Mapping[str, Tree]) -> dict[str, Any]:
    """Each array by its path, such as "weights.0.kernel"."""
    return {
        ".".join(
            [name, jax.tree_util.keystr(path, simple=True, separator=".")][: 1 + bool(path)]
        ): x
        for name, tree in measured.items()
        for path, x in jax.tree.leaves_with_path(tree)
    }


def describe(measures: Measures, example: Mapping[str, Tree]) -> Variables:
    """Each variable's attributes, given one run's results or their shapes."""
    pairs = [(path, measure) for name, measure in measures for path in flat({name: example[name]})]
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"two measures have the same name, in {[path for path, _ in pairs]}")
    return {name: m.attributes() | {"weight": m.weight} for name, m in pairs}


def record(name: str, measure: Measure) -> list[Any]:
    """A measure in JSON's types. A function's own name is of no account."""
    source = measure.source if isinstance(measure.source, str) else None
    return [name, source, measure.better, repr(measure.worst), measure.weight]
