"""What tells one experiment from another: its settings, its program, and the program's inputs.

Source text would be a poor witness. It changes with a comment, and stays the same when a function
that it calls changes. The traced program has neither fault.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import passmanager

import tdl
from tdl.core import Struct
from tdl.sweeps import jobs
from tdl.sweeps.work import Work

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "gymnax", "llvmlite", "numpy")


def versions() -> dict[str, str]:
    """Of the libraries whose code becomes a part of a run."""
    found = (next(iter(metadata.distributions(name=name)), None) for name in LIBRARIES)
    others = {name: x.version for name, x in zip(LIBRARIES, found, strict=True) if x is not None}
    return {"tdl-rl": tdl.__version__} | others  # An editable install's metadata goes stale.


def settings(work: Work) -> dict[str, Any]:
    """The first setting of a variant, by path, in JSON's types."""
    agent, env = work.variant.example
    measures = [
        [name, m] if isinstance(m, str) and m != name else name for name, m in work.measures
    ]
    return dict(describe(agent, "agent")) | dict(describe(env, "env")) | {"measures": measures}


def describe(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Code has no description beyond its type: the program stands for it."""
    if isinstance(value, Struct):
        yield path, type(value).__name__
        for name, child in value.settings().items():
            yield from describe(child, f"{path}.{name}")
    elif value is None or isinstance(value, str | int | float):
        yield path, "nan" if value != value else value
    elif isinstance(value, np.ndarray | np.generic | jax.Array) and _is_number(value):
        x = np.asarray(value)
        if x.ndim == 0:
            yield from describe(x.item(), path)
        else:  # In float32, to forgive the last bits that another machine's arithmetic changes.
            content = x.astype("<f4" if x.dtype.kind == "f" else "<i8").tobytes()
            yield (
                path,
                f"an array {list(x.shape)} with hash {hashlib.sha256(content).hexdigest()[:16]}",
            )
    elif isinstance(value, tuple | list) and all(isinstance(x, str | int) for x in value):
        yield path, list(value)
    elif not jax.tree_util.all_leaves([value]):
        for place, leaf in jax.tree.leaves_with_path(value, lambda x: isinstance(x, Struct)):
            yield from describe(leaf, path + jax.tree_util.keystr(place))


def _is_number(x: Any) -> bool:
    return not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) and x.dtype.kind in "biuf"


def difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """The first entry that differs. One that only one side has is a change of code."""
    for name in old:
        if name in new and old[name] != new[name]:
            return f"{name} is {old[name]!r} there, and {new[name]!r} here"
    return None


def program(work: Work) -> str:
    """A hash of one run's StableHLO, without dead code, names or addresses."""
    traced = jax.jit(jobs.whole, keep_unused=True).trace(work.example)
    module = traced.lower(lowering_platforms=("cpu",)).compiler_ir("stablehlo")
    with module.context:
        copy, text = module.operation.clone(), ""  # JAX keeps the original in a cache.
        while text != (text := str(copy)):  # A pass leaves what only dead code has used.
            passmanager.PassManager.parse("builtin.module(cse,symbol-dce)").run(copy)
    text = re.sub(r' ?\{jax\.result_info = "[^"]*"\}|backend_config = "\d+"', "", text)
    defined = re.findall(r'func\.func \w+ @("[^"]*"|[\w.$]+)', text)
    numbers = {name: f"@{i}" for i, name in enumerate(defined)}
    text = re.sub(r'@("[^"]*"|[\w.$]+)', lambda name: numbers.get(name[1], name[0]), text)
    return hashlib.sha256(text.encode()).hexdigest()


def inputs(work: Work) -> list[list[float]]:
    """A sketch of what the host computes for the first run, such as its problem and true values.

    For each array it is a weighted sum, and the size of the rounding errors to forgive in that.
    """
    ones, sketch = (1,) * work.rank, []
    for leaf in jax.tree.leaves(work.job(tuple(map(slice, ones)), ones)):
        x = np.nan_to_num(np.asarray(leaf, float).ravel(), posinf=1, neginf=-1)
        sketch.append(
            [float(x @ np.cos(np.arange(x.size))), 1e-5 * float(np.linalg.norm(x)) + 1e-12]
        )
    return sketch


def same_inputs(old: list[list[float]], new: list[list[float]]) -> bool:
    pairs = zip(old, new, strict=True)
    return len(old) == len(new) and all(abs(a[0] - b[0]) <= a[1] for a, b in pairs)


def same_results(old: Mapping[str, np.ndarray], new: Mapping[str, np.ndarray]) -> bool:
    """Whether two chunks agree to rounding. A run on the edge of diverging magnifies that."""
    for name, x in old.items():
        if x.dtype.kind in "fib":
            if name not in new or new[name].shape[-1] not in (1, x.shape[-1]):
                return False
            if np.isclose(x, new[name], rtol=1e-4, atol=1e-6, equal_nan=True).mean() < 0.999:
                return False
    return True
