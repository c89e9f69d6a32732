"""Pytrees on disk, by way of orbax."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from tdl.core import Tree
from tdl.core.sums import is_residual_or_none
from tdl.sweeps.programs import states
from tdl.sweeps.store.files import temporary


def save(directory: str | os.PathLike, tree: Tree, *, overwrite: bool = False) -> None:
    """Save a pytree with orbax: a state, or the agent, environment and state from `trained`.

    If it fails or is killed at any point, `restore` finds the old state or the new one, whole.
    """
    import orbax.checkpoint as ocp

    path = Path(directory).expanduser().resolve()
    if _holder(path).exists():
        if not overwrite:
            raise FileExistsError(f"{directory} exists: give another directory, or overwrite=True")
        if path.exists() and not (path.is_dir() and (_is_state(path) or not any(path.iterdir()))):
            raise FileExistsError(f"{directory} is not a saved state, so it is not overwritten")
    # In a `jax.distributed` job every process calls this, and orbax needs one path from them all.
    alone, first = jax.process_count() == 1, jax.process_index() == 0
    work = temporary(path) if alone else path.with_name(f".{path.name}.tmp")
    try:
        if first:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir(parents=True)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(work / "new", _by_name(tree))
        if first:
            _swap_in(work, path)
    finally:
        if first:
            shutil.rmtree(work, ignore_errors=True)
    if not alone:
        multihost_utils.sync_global_devices("tdl.save")


def restore(directory: str | os.PathLike, like: Tree) -> Tree:
    """What `save` saved. `like` has its structure, as `agent.init(key, env.spec)` has a state's."""
    import orbax.checkpoint as ocp

    path = _holder(Path(directory).expanduser().resolve())
    if not _is_state(path):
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


def _swap_in(work: Path, path: Path) -> None:
    """Move the state "new" from `work` to `path`, and what it replaces into `work`.

    No rename can replace a directory, so in between the old state waits where `restore` also looks.
    States move whole, because one that was half deleted could be taken for a state.
    """
    previous = _previous(path)
    _flush(work.rglob("*"))
    if _is_state(path):
        if previous.exists():
            previous.rename(work / "older")
        path.rename(previous)
    elif path.exists():
        path.rmdir()
    try:
        (work / "new").rename(path)
    finally:
        if previous.exists() and not path.exists():
            previous.rename(path)
    _flush([path.parent])
    if previous.exists():
        previous.rename(work / "old")


def _is_state(path: Path) -> bool:
    return (path / "_METADATA").exists()


def _previous(path: Path) -> Path:
    return path.with_name(f".{path.name}.previous")


def _holder(path: Path) -> Path:
    """Where the state is: at `path`, unless a save was killed between its two renames."""
    return _previous(path) if _is_state(_previous(path)) and not _is_state(path) else path


def _flush(paths: Iterable[Path]) -> None:
    """Put files and directories on the disk, where a write that was deferred can still fail."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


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
