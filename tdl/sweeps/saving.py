"""Pytrees on disk, by way of orbax."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tdl.core import Tree
from tdl.core.sums import is_residual_or_none
from tdl.sweeps import states


def save(directory: str | os.PathLike, tree: Tree, *, overwrite: bool = False) -> None:
    """Save a pytree with orbax: a state, or the agent, environment and state from `trained`."""
    import orbax.checkpoint as ocp

    path = Path(directory).expanduser().resolve()
    if path.exists():
        if not overwrite:
            raise FileExistsError(f"{directory} exists: give another directory, or overwrite=True")
        if not path.is_dir() or (any(path.iterdir()) and not (path / "_METADATA").exists()):
            raise FileExistsError(f"{directory} is not a saved state, so it is not overwritten")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, _by_name(tree), force=overwrite)


def restore(directory: str | os.PathLike, like: Tree) -> Tree:
    """What `save` saved. `like` has its structure, as `agent.init(key, env.spec)` has a state's."""
    import orbax.checkpoint as ocp

    path = Path(directory).expanduser().resolve()
    if not (path / "_METADATA").exists():
        raise FileNotFoundError(f"{directory} holds nothing from tdl.save")
    with ocp.StandardCheckpointer() as checkpointer:
        stored = checkpointer.metadata(path).item_metadata.tree
        wanted, residuals = _by_name(like), _residuals(like)
        for name in sorted(stored.keys() | wanted.keys()):
            old, new = (x[name].shape if name in x else "nothing" for x in (stored, wanted))
            if old != new and not ("nothing" in (old, new) and f"{name}.".startswith(residuals)):
                raise ValueError(f"{name} is {old} in {directory}, but {new} in like=")
        types = {name: np.zeros(x.shape, wanted.get(name, x).dtype) for name, x in stored.items()}
        saved = {name: np.zeros_like(wanted[name]) for name in wanted.keys() - stored.keys()}
        saved |= checkpointer.restore(path, types)

    def leaf(place: Any, old: Any) -> Any:
        new = saved.get(_name(place), old)
        if isinstance(old, int | float):
            return new.item()
        return new if isinstance(old, np.ndarray) else jnp.asarray(new)

    return states.typed(jax.tree.map_with_path(leaf, states.plain(like)), like)


def _by_name(tree: Tree) -> dict[str, np.ndarray]:
    """The leaves on the host, so that they restore on any devices. Orbax refuses empty ones."""
    leaves = jax.tree.leaves_with_path(states.plain(tree))
    return {_name(place): np.asarray(x) for place, x in leaves if np.size(x)}


def _residuals(tree: Tree) -> tuple[str, ...]:
    """How the names of residuals start. Either side may lack them, as a constant α does."""
    nodes = jax.tree.leaves_with_path(tree, is_residual_or_none)
    return tuple(f"{_name(place)}.lost." for place, x in nodes if is_residual_or_none(x))


def _name(place: Any) -> str:
    return jax.tree_util.keystr(place, simple=True, separator=".") or "value"
