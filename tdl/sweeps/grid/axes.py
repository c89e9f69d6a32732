"""A user's axes, as the dimensions of a result."""

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tdl.sweeps.grid.labels import Named, distinct, label, words
from tdl.sweeps.grid.paths import AGENT, ENV, OWN
from tdl.sweeps.grid.ranges import length
from tdl.sweeps.grid.search import Settings, check_count

Axes: TypeAlias = (
    Mapping[str, Iterable[Any] | Settings | Callable[..., Any]] | Settings | list[Mapping[str, Any]]
)


class Dimension(NamedTuple):
    """One dimension of the results. Each of its rows gives a value to one or more settings."""

    name: str
    coordinates: np.ndarray
    columns: dict[str, np.ndarray]  # by path


def by_name(axes: Any) -> Mapping[str, Any]:
    """Any form of axes, as a dict."""
    if isinstance(axes, list) and axes and all(isinstance(row, Mapping) for row in axes):
        axes = Settings(axes)
    if isinstance(axes, Settings):
        axes = {"setting": axes}
    if not isinstance(axes, Mapping) or not all(isinstance(name, str) and name for name in axes):
        raise TypeError(f"axes must be a dict such as {{'lam': [0, 0.9]}}, not {axes!r}")
    return axes


def dimensions(axes: Mapping[str, Any]) -> list[Dimension]:
    """A dimension for each axis."""
    dims = [
        dimension(name, values.columns if isinstance(values, Settings) else {name: values})
        for name, values in axes.items()
    ]
    for path in {path for dim in dims for path in dim.columns} & {AGENT, ENV, OWN}:
        raise ValueError(f"{path!r} is not the path of a setting, such as 'lam' or 'env.gamma'")
    return dims


def dimension(name: str, values: Mapping[str, Any]) -> Dimension:
    """A dimension with these values by path. A list of settings is labelled in words."""
    if OWN in values:
        columns = {path: objects(x) for path, x in values.items()}
        texts = [
            ": ".join(filter(None, [label(agent), ", ".join(map(words, own, own.values()))]))
            for agent, own in zip(columns[AGENT], columns[OWN], strict=True)
        ]
        return Dimension(name, np.array(distinct(texts)), columns)
    columns = {path: column(path or name, x) for path, x in values.items()}
    if list(columns) in ([name], [AGENT], [ENV]):
        return Dimension(name, shown(*columns.values()), columns)
    parts = [[words(path, x) for x in xs.tolist()] for path, xs in columns.items()]
    labels = distinct([", ".join(row) for row in zip(*parts, strict=True)])
    return Dimension(name, np.array(labels), columns)


def column(path: str, values: Any) -> np.ndarray:
    """An axis's values as a vector: of numbers, of text, or else of the objects themselves."""
    if isinstance(values, Mapping):
        values = [Named(name, x) for name, x in values.items()]
    if isinstance(values, str) or not np.iterable(values):
        raise TypeError(f"axis {path!r} must be a list of values, not {values!r}")
    if isinstance(values, Sized):
        check_count(length(values), f"axis {path!r}")
    if hasattr(values, "__array__"):
        values = np.asarray(values)
    if not (isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype != object):
        items = [x.item() if getattr(x, "shape", None) == () else x for x in values]
        plain = any(all(isinstance(x, kind) for x in items) for kind in (numbers.Real, str))
        values = np.array(items) if plain else objects(items)
    if not len(values):
        raise ValueError(f"axis {path!r} is empty")
    return values


def objects(items: Sequence[Any]) -> np.ndarray:
    """A vector of the items themselves, even if they are sequences."""
    return np.fromiter(items, object, len(items))


def shown(values: np.ndarray) -> np.ndarray:
    """A column as a coordinate, in which names stand for their values."""
    if values.dtype != object or not any(isinstance(x, Named) for x in values):
        return values
    return column("", [x.name if isinstance(x, Named) else x for x in values])
