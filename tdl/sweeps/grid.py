"""A sweep's axes, and their split into variants that each run as one program.

A *grid tree* is a pytree whose leaves have one leading axis for each dimension of a sweep, with
the seeds last. As in NumPy's broadcasting, that axis has size 1 where the leaf does not vary.
This is how the engines learn what runs have in common.
"""

import itertools
import math
import numbers
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from tdl.core import Agent, Struct, Tree, checks, memory
from tdl.sweeps.blocks import length
from tdl.sweeps.labels import distinct, label
from tdl.sweeps.paths import AGENT, Setup, assign, exists, paths_in
from tdl.sweeps.search import Settings, check_count

Axes: TypeAlias = Mapping[str, Iterable[Any] | Settings] | Settings | list[Mapping[str, Any]]
Agents: TypeAlias = Mapping[str, Agent[Any]] | Sequence[Agent[Any]]

VARIANT_BYTES, PROGRAM_BYTES = 2**15, 2**20
"""The least that a variant takes until its sweep ends, and that one with its own program does."""


class Dimension(NamedTuple):
    """One dimension of the results. Each of its rows gives a value to one or more settings."""

    name: str
    coordinates: np.ndarray
    columns: dict[str, np.ndarray]  # by path


class Variant(NamedTuple):
    """A part of the grid in which nothing but traced numbers varies."""

    rows: tuple[np.ndarray, ...]  # for each dimension, the rows that belong to it
    example: Setup  # one of its settings
    setups: Setup  # a grid tree of them all, on the host and not yet rounded to float32


def dimensions(axes: Axes) -> list[Dimension]:
    """A dimension for each of a user's axes."""
    if isinstance(axes, list) and axes and all(isinstance(row, Mapping) for row in axes):
        axes = Settings(axes)
    if isinstance(axes, Settings):
        axes = {"setting": axes}
    if not isinstance(axes, Mapping) or not all(isinstance(name, str) and name for name in axes):
        raise TypeError(f"axes must be a dict such as {{'lam': [0, 0.9]}}, not {axes!r}")
    return [
        dimension(name, values.columns if isinstance(values, Settings) else {name: values})
        for name, values in axes.items()
    ]


def dimension(name: str, values: Mapping[str, Any]) -> Dimension:
    """A dimension with these values by path. A list of settings is labelled in words."""
    columns = {path: column(path, x) for path, x in values.items()}
    if list(columns) in ([name], [AGENT]):
        return Dimension(name, next(iter(columns.values())), columns)
    words = [
        [f"{path}={x:.6g}" if isinstance(x, float) else f"{path}={label(x)}" for x in xs.tolist()]
        for path, xs in columns.items()
    ]
    labels = distinct([", ".join(row) for row in zip(*words, strict=True)])
    return Dimension(name, np.array(labels), columns)


def agent_dimension(agents: Any) -> Dimension:
    """Agents by name. Those in a list are named after their classes."""
    if not isinstance(agents, Mapping | list | tuple):
        raise TypeError("this sweep compared several agents: give the same dict or list of them")
    if not isinstance(agents, Mapping):
        named = {type(agent).__name__: agent for agent in agents}
        if len(named) < len(agents):
            raise ValueError("two agents have the same class: name them with a dict")
        agents = named
    names = column("agent", list(agents))
    if names.dtype.kind != "U":
        raise TypeError(f"the names of agents must be text, not {list(agents)}")
    return Dimension("agent", names, {AGENT: np.fromiter(agents.values(), object, len(names))})


def column(path: str, values: Any) -> np.ndarray:
    """An axis's values as a vector: of numbers, of text, or else of the objects themselves."""
    if isinstance(values, str | Mapping) or not np.iterable(values):
        raise TypeError(f"axis {path!r} must be a list of values, not {values!r}")
    if isinstance(values, Sized):
        check_count(length(values), f"axis {path!r}")
    if hasattr(values, "__array__"):
        values = np.asarray(values)
    if not (isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype != object):
        items = [x.item() if getattr(x, "shape", None) == () else x for x in values]
        plain = any(all(isinstance(x, kind) for x in items) for kind in (numbers.Real, str))
        values = np.array(items) if plain else np.fromiter(items, object, len(items))
    if not len(values):
        raise ValueError(f"axis {path!r} is empty")
    return values


def variants(setup: Setup, dims: Sequence[Dimension]) -> Iterator[Variant]:
    """Split the grid. This builds, and so checks, the values of every axis."""
    # Other values come first, because they may put in place the parts that numbers then change.
    by_objects = [_split_by_objects(dim) for dim in dims]
    _check_variants(count := math.prod(map(len, by_objects)), VARIANT_BYTES)
    for coarse in itertools.product(*by_objects):
        objects = _first_values(dims, coarse, numeric=False)
        own = [
            dim._replace(
                columns={p: x for p, x in dim.columns.items() if _applies(setup, p, objects)}
            )
            for dim in dims
        ]
        base = apply(setup, objects)
        splits = [_split_by_numbers(base, dim, rows) for dim, rows in zip(own, coarse, strict=True)]
        _check_variants(programs := math.prod(map(len, splits)), PROGRAM_BYTES)
        _check_variants(count * programs, VARIANT_BYTES)
        for rows in itertools.product(*splits):
            yield _variant(base, own, rows)


def _check_variants(count: int, each: int) -> None:
    what = f"compiling {count:,} programs"
    memory.require(count * each, what, "use fewer values of sizes, objects and other static fields")


def apply(setup: Setup, changes: Mapping[str, Any]) -> Setup:
    """`assign`, but where the changes choose an agent, it ignores the settings that it lacks."""
    own = {path: x for path, x in changes.items() if _applies(setup, path, changes)}
    return assign(Setup(own.pop(AGENT, setup.agent), setup.env), own)


def _applies(setup: Setup, path: str, changes: Mapping[str, Any]) -> bool:
    if path == AGENT or AGENT not in changes:
        return True
    return exists(Setup(changes[AGENT], setup.env), path, changes)


def check_paths(dims: Sequence[Dimension], found: Sequence[Variant]) -> None:
    """Raise if an axis applies to none of several agents."""
    if dims and AGENT in dims[0].columns:
        for path in (path for dim in dims[1:] for path in dim.columns):
            if not any(exists(variant.example, path, {}) for variant in found):
                choices = dict.fromkeys(p for variant in found for p in paths_in(variant.example))
                raise ValueError(
                    f"no agent has a setting {path!r}; {checks.suggest(path, choices)}"
                )


def lift(tree: Tree, rank: int) -> Tree:
    """The grid tree that is `tree` everywhere."""
    return jax.tree.map(lambda x: np.asarray(x)[(None,) * rank], tree)


def extent(tree: Tree, rank: int) -> tuple[int, ...]:
    """The shape of the grid that a grid tree varies over."""
    return np.broadcast_shapes((1,) * rank, *(x.shape[:rank] for x in jax.tree.leaves(tree)))


def cell(tree: Tree, index: Sequence[int]) -> Tree:
    """One cell of a grid tree."""
    return jax.tree.map(
        lambda x: x[tuple(i if n > 1 else 0 for i, n in zip(index, x.shape, strict=False))], tree
    )


def section(tree: Tree, rows: Sequence[np.ndarray]) -> Tree:
    """The grid tree of the given rows of each dimension."""

    def cut(x: np.ndarray) -> np.ndarray:
        for axis, chosen in enumerate(rows):
            x = x.take(chosen, axis) if x.shape[axis] > 1 else x
        return x

    return jax.tree.map(cut, tree)


def _columns(dim: Dimension, *, numeric: bool) -> dict[str, np.ndarray]:
    return {p: x for p, x in dim.columns.items() if (x.dtype.kind in "iuf") == numeric}


def _first_values(
    dims: Sequence[Dimension], rows: Sequence[np.ndarray], *, numeric: bool
) -> dict[str, Any]:
    return {
        path: values.item(chosen[0])
        for dim, chosen in zip(dims, rows, strict=True)
        for path, values in _columns(dim, numeric=numeric).items()
    }


def _group(rows: np.ndarray, keys: Sequence[Sequence[Hashable]]) -> list[np.ndarray]:
    """The rows that agree in every list of keys."""
    if not keys:
        return [rows]
    groups: dict[Hashable, list[int]] = {}
    for row, key in zip(rows.tolist(), zip(*keys, strict=True), strict=True):
        groups.setdefault(key, []).append(row)
    return [np.array(group) for group in groups.values()]


def _split_by_objects(dim: Dimension) -> list[np.ndarray]:
    columns = _columns(dim, numeric=False).values()
    keys = [[id(x) for x in xs] if xs.dtype == object else xs.tolist() for xs in columns]
    return _group(np.arange(len(dim.coordinates)), keys)


def _split_by_numbers(base: Setup, dim: Dimension, rows: np.ndarray) -> list[np.ndarray]:
    """Group the rows whose numbers differ only in the one leaf that each is stored in."""
    keys, plain = [], not any(map(_derives, base))
    for path, values in _columns(dim, numeric=True).items():
        values = values[rows]
        if len(unique := np.unique(values).tolist()) == 1:
            continue
        ends = assign(base, {path: unique[0]}), assign(base, {path: unique[-1]})
        leaf = _leaf_that_holds(*ends, unique[0], unique[-1])
        if leaf is not None and isinstance(jax.tree.leaves(ends[0])[leaf], float) and plain:
            continue  # A float's check is a range, so the ends stand for all that lies between.
        leaders: list[tuple[Any, Setup]] = []
        leader_of: dict[Any, int] = {}
        for value in unique:
            setup = assign(base, {path: value})
            if (
                not leaders
                or _leaf_that_holds(leaders[-1][1], setup, leaders[-1][0], value) is None
            ):
                leaders.append((value, setup))
                if len(leaders) % 64 == 0:  # At this rate, will the rest fit?
                    rate = len(leaders) / (len(leader_of) + 1)
                    _check_variants(round(rate * len(unique)), PROGRAM_BYTES)
            leader_of[value] = len(leaders)
        keys.append([leader_of.get(value, 0) for value in values.tolist()])
    return _group(rows, keys)


def _leaf_that_holds(first: Setup, second: Setup, old: Any, new: Any) -> int | None:
    """The leaf that went from `old` to `new`, if that is the only difference between the two."""
    structure: Any
    (xs, structure), (ys, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    if structure != other:
        return None
    changed = [i for i, x in enumerate(xs) if x is not ys[i] and not np.array_equal(x, ys[i])]
    if len(changed) != 1:
        return None
    i = changed[0]
    return i if np.array_equal(xs[i], old) and np.array_equal(ys[i], new) else None


def _variant(base: Setup, dims: Sequence[Dimension], rows: Sequence[np.ndarray]) -> Variant:
    firsts, rank = _first_values(dims, rows, numeric=True), len(dims) + 1
    example = assign(base, firsts)
    _check_leaves(example)
    leaves, structure = jax.tree.flatten(lift(example, rank))
    for axis, (dim, chosen) in enumerate(zip(dims, rows, strict=True)):
        for path, values in _columns(dim, numeric=True).items():
            values = values[chosen]
            if not (others := values[values != values[0]]).size:
                continue
            other = others.item(0)
            i = _leaf_that_holds(example, assign(example, {path: other}), firsts[path], other)
            if i is None:
                raise ValueError(f"axis {path!r} depends on another axis: sweep them one at a time")
            values = values.astype(leaves[i].dtype)
            leaves[i] = np.moveaxis(values[(None,) * (rank - 1)], -1, axis)
    setups = jax.tree.unflatten(structure, leaves)
    _check_leaves(setups)
    return Variant(tuple(rows), example, setups)


def _derives(node: Any) -> bool:
    """Whether a user's own `__post_init__` runs here or below, which may do anything at all."""
    if not isinstance(node, Struct):
        return False
    own = type(node).__post_init__.__module__.partition(".")[0] != "tdl"
    return own or any(map(_derives, node.settings().values()))


def _check_leaves(setup: Setup) -> None:
    for place, leaf in jax.tree.leaves_with_path(setup):
        x = np.asarray(leaf)
        fits = x.dtype.kind in "bf" or (x.dtype.kind in "iu" and np.all(canonical(x) == x))
        if not fits:
            name = jax.tree_util.keystr(place, simple=True, separator=".")
            if x.dtype.kind in "iu":
                raise ValueError(f"{name} holds {abs(x).max()}, which needs more than 32 bits")
            raise TypeError(f"{name} holds {leaf!r}, so declare it with tdl.field(static=True)")


def canonical(x: Any) -> Any:
    """A leaf in the type that JAX would give it."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x
    x = np.asarray(x)
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
