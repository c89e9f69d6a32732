"""A sweep's grid, split into variants that each run as one program."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from tdl._jax.dtypes import is_key
from tdl.core import Struct, memory
from tdl.sweeps.grid import ties
from tdl.sweeps.grid.axes import column
from tdl.sweeps.grid.comparisons import no_such_setting
from tdl.sweeps.grid.experiment import Experiment
from tdl.sweeps.grid.labels import LACKING, key_of, unnamed
from tdl.sweeps.grid.paths import AGENT, ENV, OWN, Setup, assign, exists, is_of_env
from tdl.sweeps.grid.ties import Computed
from tdl.sweeps.grid.trees import canonical, lift, section

VARIANT_BYTES, PROGRAM_BYTES = 2**15, 2**20
"""The least that a variant takes until its sweep ends, and that one with its own program does."""

Rows: TypeAlias = tuple[np.ndarray, ...]
"""Some rows of each dimension."""
Columns: TypeAlias = dict[str, np.ndarray]
"""By path, values over the dimensions, with size 1 along those that they do not vary over."""


class Variant(NamedTuple):
    """A part of the grid in which nothing but traced numbers varies.

    One that is read from a store has no settings, since reading runs none of the sweep's code.
    """

    rows: Sequence[np.ndarray]
    tied: Mapping[str, Computed]  # over its rows
    unused: Sequence[str] | None  # the axes and ties that change nothing in it; 0.2.0 stored none
    example: Any = None  # the `Setup` of one of its settings
    setups: Any = None  # a grid tree of them all, on the host and not yet rounded to float32


def variants(experiment: Experiment) -> Iterator[Variant]:
    """Split the grid. This builds, and so checks, the values of every axis."""
    for rows, listed, name in _sections(experiment):
        own = [t for t in experiment.ties if t.agent in (None, name) and t.path not in listed]
        tied = ties.evaluate(own, experiment.setup, listed, len(rows)) if own else {}
        graph = {path: x.sources for path, x in tied.items()}
        noted = {tie.path for tie in own if tie.noted}
        free = noted.union(*graph.values())
        columns = {path: x.values for path, x in (listed | tied).items()}
        # Other values come first, because they may put in place the parts that numbers then change.
        objects = {path: x for path, x in columns.items() if x.dtype.kind not in "iuf"}
        everything = tuple(np.arange(len(r)) for r in rows)
        by_objects = _split(everything, list(map(_identities, objects.values())), VARIANT_BYTES)
        each = max(PROGRAM_BYTES, len(by_objects) * VARIANT_BYTES)
        for coarse in by_objects:
            changes = {p: x for p, x in _firsts(_cut(objects, coarse)).items() if x is not LACKING}
            paths = [p for p in columns if p in changes or p not in objects]
            paths = [p for p in paths if _applies(experiment.setup, p, changes, free)]
            base = apply(experiment.setup, changes, free)
            numbers = _cut({p: columns[p] for p in paths if p not in objects}, coarse)
            used = ties.needed([*paths, *noted], graph)
            kinds = [_kinds(base, path, x) for path, x in numbers.items() if x.size > 1]
            for fine in _split(coarse, kinds, each):
                yield Variant(
                    tuple(r[chosen] for r, chosen in zip(rows, fine, strict=True)),
                    {
                        path: x._replace(values=section(x.values, fine))
                        for path, x in tied.items()
                        if path in used
                    },
                    [path for path in columns if path not in used],
                    *_setups(base, _cut({p: columns[p] for p in numbers}, fine), len(rows) + 1),
                )


def apply(setup: Setup, changes: Mapping[str, Any], free: Collection[str] = ()) -> Setup:
    """`assign`, without the settings that are lacked by an agent or a task that the changes choose.

    The `free` paths may be no settings at all.
    """
    own = {path: x for path, x in changes.items() if _applies(setup, path, changes, free)}
    for value in own.values():
        if isinstance(value, Exception):
            raise value
    return assign(Setup(own.pop(AGENT, setup.agent), own.pop(ENV, setup.env)), own)


def check_paths(experiment: Experiment, found: Sequence[Variant]) -> None:
    """Raise if an axis applies to none of several agents or tasks."""
    unused: dict[str, bool] = {}
    for variant in found:
        paths = [*(idle := variant.unused or ()), *variant.tied]
        for dim, rows in zip(experiment.dims, variant.rows, strict=True):
            paths += dim.columns[OWN][rows[0]] if OWN in dim.columns else dim.columns
        unused |= {path: unused.get(path, True) and path in idle for path in paths}
    # A tie's own fault comes first, since its free axes are then unused as well.
    for path in [*(tie.path for tie in experiment.ties), *unused]:
        if unused.get(path):
            owner = "no task has a" if is_of_env(path) else "no agent has a"
            no_such_setting(
                owner, path, [variant.example for variant in found], bool(experiment.ties)
            )


def _applies(setup: Setup, path: str, changes: Mapping[str, Any], free: Collection[str]) -> bool:
    optional = AGENT in changes or path in free or (ENV in changes and is_of_env(path))
    if path in (AGENT, ENV) or not optional:
        return True
    chosen = Setup(changes.get(AGENT, setup.agent), changes.get(ENV, setup.env))
    return exists(chosen, path, changes)


def _sections(experiment: Experiment) -> Iterator[tuple[Rows, dict[str, Computed], str | None]]:
    """The parts of the grid whose rows have the same paths, ties and task, and each one's agent."""
    dims = experiment.dims

    def along(axis: int, columns: Columns) -> dict[str, Computed]:
        shape = [-1 if i == axis else 1 for i in range(len(dims))]
        return {path: Computed(x.reshape(shape), (axis,), ()) for path, x in columns.items()}

    rows = tuple(np.arange(len(dim.coordinates)) for dim in dims)
    listed = {p: x for axis, dim in enumerate(dims) for p, x in along(axis, dim.columns).items()}
    if OWN not in listed and not (experiment.ties and AGENT in listed):
        yield rows, listed, None
        return
    agents = dims[0].columns[AGENT]
    settings: Any = dims[0].columns.get(OWN, [{}] * len(agents))
    listed.pop(OWN, None)
    # Rows on one task go together, so that they share its problems and its true values.
    of_env = [path for path in set().union(*settings) if is_of_env(path)]
    tasks = [[key_of(own.get(path)) for own in settings] for path in of_env]
    for group in _group(
        list(zip((a.name for a in agents), map(tuple, settings), *tasks, strict=True))
    ):
        first = group[0]
        own = {path: column(path, [settings[i][path] for i in group]) for path in settings[first]}
        own[AGENT] = agents[group[:1]]
        own |= {path: own[path][:1] for path in of_env if path in own}
        yield (group, *rows[1:]), listed | along(0, own), agents[first].name


def _cut(columns: Columns, rows: Rows) -> Columns:
    return {path: section(values, rows) for path, values in columns.items()}


def _firsts(columns: Columns) -> dict[str, Any]:
    return {path: unnamed(values.item(0)) for path, values in columns.items()}


def _group(keys: Sequence[Hashable]) -> list[np.ndarray]:
    """The places of each distinct key."""
    groups: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        groups.setdefault(key, []).append(place)
    return [np.array(group) for group in groups.values()]


def _split(rows: Rows, keys: Sequence[np.ndarray], each: int) -> list[Rows]:
    """Products of rows within which none of the keys varies. Each will take so many bytes."""
    splits = []
    for axis, chosen in enumerate(rows):
        varied = [x for x in keys if x.shape[axis] > 1]
        slices = [map(np.ndarray.tobytes, np.moveaxis(x[..., None], axis, 0)) for x in varied]
        groups = _group(list(zip(*slices, strict=True)))
        splits.append([chosen[group] for group in groups] or [chosen])
    _check_count(math.prod(map(len, splits)), each)
    return list(itertools.product(*splits))


def _check_count(count: int, each: int) -> None:
    what = f"compiling {count:,} programs"
    memory.require(count * each, what, "use fewer values of sizes, objects and other static fields")


def _identities(values: np.ndarray) -> np.ndarray:
    if values.dtype != object:
        return values
    return np.reshape([id(unnamed(x)) for x in values.flat], values.shape)


def _kinds(base: Setup, path: str, values: np.ndarray) -> np.ndarray:
    """A key that is the same for numbers which differ only in the one leaf that holds them."""
    alike, unique = np.zeros((1,) * values.ndim), np.unique(values).tolist()
    if len(unique) == 1:
        return alike
    ends = assign(base, {path: unique[0]}), assign(base, {path: unique[-1]})
    leaf = _leaf_that_holds(*ends, unique[0], unique[-1])
    plain = not any(map(_derives, base))
    if leaf is not None and isinstance(jax.tree.leaves(ends[0])[leaf], float) and plain:
        return alike  # A float's check is a range, so the ends stand for all that lies between.
    leaders: list[Any] = []
    leader = base
    for done, value in enumerate(unique, 1):
        setup = assign(base, {path: value})
        if not leaders or _leaf_that_holds(leader, setup, leaders[-1], value) is None:
            leaders.append(value)
            leader = setup
            if len(leaders) % 64 == 0:  # At this rate, will the rest fit?
                _check_count(len(unique) * len(leaders) // done, PROGRAM_BYTES)
    return np.searchsorted(leaders, values, "right")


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


def _setups(base: Setup, numbers: Columns, rank: int) -> tuple[Setup, Setup]:
    """The first of some settings, and the grid tree of them all."""
    example = assign(base, firsts := _firsts(numbers))
    _check_leaves(example)
    leaves, structure = jax.tree.flatten(lift(example, rank))
    for path, values in numbers.items():
        if not (others := values[values != firsts[path]]).size:
            continue
        other = others.item(0)
        i = _leaf_that_holds(example, assign(example, {path: other}), firsts[path], other)
        if i is None:
            raise ValueError(f"axis {path!r} depends on another axis: sweep them one at a time")
        leaves[i] = values.astype(leaves[i].dtype)[..., None]
    setups = jax.tree.unflatten(structure, leaves)
    _check_leaves(setups)
    return example, setups


def _derives(node: Any) -> bool:
    """Whether a user's own `__post_init__` runs here or below, which may do anything at all."""
    if not isinstance(node, Struct):
        return False
    own = type(node).__post_init__.__module__.partition(".")[0] != "tdl"
    return own or any(map(_derives, node.settings().values()))


def _check_leaves(setup: Setup) -> None:
    for place, leaf in jax.tree.leaves_with_path(setup):
        if is_key(leaf):
            name = jax.tree_util.keystr(place, simple=True, separator=".")
            raise TypeError(
                f"{name} holds a key, which a sweep cannot: hold its jax.random.key_data"
            )
        x = np.asarray(leaf)
        fits = x.dtype.kind in "bf" or (x.dtype.kind in "iu" and np.all(canonical(x) == x))
        if not fits:
            name = jax.tree_util.keystr(place, simple=True, separator=".")
            if x.dtype.kind in "iu":
                raise ValueError(f"{name} holds {abs(x).max()}, which needs more than 32 bits")
            raise TypeError(f"{name} holds {leaf!r}, so declare it with tdl.field(static=True)")
