"""A function's outputs as a dataset's variables: their names, their axes and their divergence."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from tdl.core import Record, Tree, checks
from tdl.core.messages import describe
from tdl.loop import Measure
from tdl.loop.measures import Measures, Wanted, by_name
from tdl.sweeps.grid.trees import aligned
from tdl.sweeps.programs import states
from tdl.sweeps.programs.variables import TIME, Arrays, Variables, flat

Recorded: TypeAlias = dict[str, dict[str, Any]]
"""By measure and then by variable, arrays or their shapes."""
FLAG = "diverged"
"""By this output, which `tdl.run` gives too, a function may itself say that a run has diverged."""
_UNNAMED = jax.tree_util.SequenceKey, jax.tree_util.FlattenedIndexKey


def measures_of(wanted: Wanted) -> Measures | None:
    """A user's measures by name. None stands for every output."""
    if wanted is None:
        return None
    if not (named := by_name(wanted)):
        raise ValueError("measures= is empty")
    return named


def by_path(output: Tree) -> dict[str, Any]:
    """Each array by its path. That begins with "value" where the output gives it no name."""
    leaves = jax.tree.leaves_with_path(output := _with_keys(output))
    if not leaves:
        raise TypeError(f"the function must return arrays, not {describe(output)}")
    if not leaves[0][0] or isinstance(leaves[0][0][0], _UNNAMED):
        return flat({"value": output})
    named = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
    if len(named) < len(leaves):
        raise ValueError(f"two outputs have the same name, among {', '.join(named)}")
    return named


def record(output: Tree, measures: Measures | None) -> Recorded:
    """The measures of one run. Those that name an output which this run lacks are left out."""
    arrays, recorded = by_path(output), {}
    if measures is None:
        tops = dict.fromkeys(path.partition(".")[0] for path in arrays)
        measures = tuple((name, Measure(name)) for name in tops)
    for name, measure in measures:
        if isinstance(source := measure.source, str):
            paths = [path for path in arrays if f"{path}.".startswith(f"{source}.")]
            found = {name + path.removeprefix(source): arrays[path] for path in paths}
        elif not (found := flat({name: _with_keys(source(output))})):
            raise TypeError(f"the measure {name!r} must give numbers")
        if found:
            recorded[name] = {path: _storable(path, x) for path, x in found.items()}
    if FLAG in arrays and jnp.result_type(arrays[FLAG]) == jnp.bool_:
        recorded[FLAG] = {FLAG: jnp.any(arrays[FLAG])}
    return recorded


def curves(recorded: Sequence[Recorded], measures: Mapping[str, Measure]) -> list[str]:
    """The measures whose first axis is time, where a user has not said, given each variant's.

    They are those with unnamed axes, if these agree on the length of the first. A pytree whose own
    arrays do not, such as a network's weights, takes no part. Any with a direction decide.
    """
    if any(set(measure.dims) & set(TIME) for measure in measures.values()):
        return []
    lengths: dict[str, dict[int, int]] = {}  # by measure, and then by variant
    excluded = {name for name, measure in measures.items() if measure.dims}
    for i, variant in enumerate(recorded):
        for name, arrays in variant.items():
            first, *others = {x.shape[0] if x.ndim else 0 for x in arrays.values()}
            lengths.setdefault(name, {})[i] = first
            excluded |= {name} if others or not first else set()
    names = [name for name in lengths if name not in excluded]
    deciding = [name for name in names if name in measures and measures[name].better] or names
    time = {i: n for name in deciding for i, n in lengths[name].items()}
    fitting = [name for name in names if lengths[name].items() <= time.items()]
    return fitting if set(deciding) <= set(fitting) else []


def axes_of(name: str, shape: Sequence[int], given: Sequence[str]) -> list[str]:
    """Names for all of a variable's axes, given those of the first few."""
    if len(given) > len(shape):
        raise ValueError(f"the measure {name!r} has dims={tuple(given)} for the shape {shape}")
    if len(set(given)) < len(given) or any(len(dim.split()) != 1 for dim in given):
        raise ValueError(f"the dims of {name!r} must be distinct words, not {tuple(given)}")
    own = len(set(given) - set(TIME))
    stem = "_".join(name.split())
    return [*given, *(f"{stem}_{own + i}" for i in range(len(shape) - len(given)))]


def attributes(measure: Measure, axes: Sequence[str]) -> dict[str, Any]:
    """What a dataset says of a variable. An output's name means nothing, as a built-in one does."""
    own = tuple(dim for dim in axes if dim not in TIME)
    plain = Measure("", better=measure.better, worst=measure.worst, dims=own, weight=measure.weight)
    time = next((dim for dim in axes if dim in TIME), None)
    return plain.attributes() | {"measure": measure.name, "weight": measure.weight, "time": time}


def check_weights(variables: Variables) -> None:
    timed = [name for name, about in variables.items() if about["time"]]
    for name, about in variables.items():
        if about["weight"] is not None:
            if name not in timed:
                raise ValueError(f"{name} has a weight, but no time: give it dims='step'")
            series = [x for x in timed if "dimensions" not in variables[x]]
            checks.one_of(*series)(f"the weight of {name}", about["weight"])


def with_divergence(arrays: Arrays, variables: Variables, rank: int) -> Arrays:
    """A block's arrays, with time first, and `diverged` for each run that has a number not finite.

    All the measures of such a run are their worst infinity. Curves are from the first bad row on.
    """
    arrays, rows = dict(arrays), np.zeros((1,) * (rank + 1), bool)
    diverged = arrays.pop(FLAG, rows[..., 0])
    for name, x in arrays.items():
        if x.dtype.kind == "f" and not (finite := np.isfinite(x)).all():
            diverged = diverged | ~finite.all(tuple(range(rank, x.ndim)))
            if variables[name]["time"]:
                rows = rows | ~finite.all(tuple(range(rank + 1, x.ndim)))
    if not diverged.any():
        return arrays | {FLAG: diverged}

    @functools.cache
    def spoiled(length: int) -> np.ndarray:
        last = diverged[..., None] & (np.arange(length) == length - 1)
        return np.logical_or.accumulate(rows | last, -1)

    def mark(x: np.ndarray, about: Mapping[str, Any]) -> np.ndarray:
        where = spoiled(x.shape[rank]) if about["time"] else diverged
        infinity = -np.inf if about.get("better") == "higher" else np.inf
        return np.where(aligned(where, x), infinity, x.astype(np.result_type(x, np.float32)))

    return {name: mark(x, variables[name]) for name, x in arrays.items()} | {FLAG: diverged}


def _with_keys(tree: Tree) -> Tree:
    """`tree` with dicts for its `Record`s, whose paths have numbers and not names."""

    def convert(node: Any) -> Any:
        return _with_keys(dict(node)) if isinstance(node, Record) else node

    return jax.tree.map(convert, tree, is_leaf=lambda node: isinstance(node, Record))


def _storable(name: str, x: Any) -> jax.Array:
    """An array of a type that NumPy and netCDF have."""
    is_array = isinstance(x, int | float) or hasattr(x, "dtype")
    if not is_array or jnp.iscomplexobj(states.plain(x)):
        raise TypeError(f"the output {name!r} must be real numbers, not {describe(x)}")
    x = jnp.asarray(states.plain(x))
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return x.astype(jnp.float32) if narrow else x
