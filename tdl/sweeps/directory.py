"""The files of a stored sweep.

    result.nc                       the dataset
    plan-K/plan.json                the experiment, its grid so far, and the parts that call K added
    plan-K/P-B.npz                  the chunk of block B of part P
    plan-K/P-B.checkpoint.npz       the carry of that block, while it is unfinished
    plan-K/P.code-N.json            the Nth change of code that was found to leave part P as it is

The directory of `tdl.tune` holds two sweeps: tuning/, and the final-HASH/ that final.txt names.

Files appear whole, by renaming. Only the first process to write plan K succeeds, and whoever writes
a chunk writes the same results, so processes share a directory without locks.
"""

import contextlib
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import xarray as xr

import tdl
from tdl.core import Tree
from tdl.sweeps import files, netcdf
from tdl.sweeps.blocks import Block
from tdl.sweeps.files import Arrays

FORMAT = 2
"""Of a new directory. An older one keeps its own: see `upgrade`."""
STALE_SECONDS = 3600
"""A temporary file this old was left by a process that died."""


class Damaged(ValueError):
    """A plan cannot be read, or is not the one that result.nc came from."""


class Directory:
    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser()
        self.result = self.path / "result.nc"
        self.tuning, self._final = self.path / "tuning", self.path / "final.txt"

    def begin_final(self, winners: str) -> Path:
        """The folder for these winners' runs, which from now on is the last stage."""
        with writing(self.path), files.atomic(self._final) as file:
            file.write(f"final-{winners}\n".encode())
        return self.path / f"final-{winners}"

    def last_stage(self) -> "Directory":
        """The sweep that this directory stands for: its own, unless it is that of `tdl.tune`."""
        stages = [self.path, self.tuning]
        if self._final.is_file():
            stages.insert(1, self.path / self._final.read_text().strip())
        begun = (x for x in map(Directory, stages) if x.result.exists() or x._folder(0).exists())
        return next(begun, self)

    def plans(self) -> list[dict[str, Any]]:
        """Every plan, in the order that they were made."""
        plans = []
        for number in range(sum(p.name[5:].isdecimal() for p in self.path.glob("plan-*"))):
            file = self._folder(number) / "plan.json"
            try:
                plan = json.loads(file.read_bytes())
                if (version := plan["format_version"]) == FORMAT:
                    _ = plan["configuration"], plan["grid"], plan["parts"]
            except (ValueError, KeyError, TypeError, FileNotFoundError):
                raise Damaged(f"{file} is damaged or gone: restore it, or start anew") from None
            if version not in range(1, FORMAT + 1):
                raise ValueError(
                    f"{self.path} is in format {version}, and this tdl reads up to {FORMAT}: "
                    "use the version that wrote it"
                )
            plans.append(plan)
        return plans

    def add(self, number: int, plan: dict[str, Any]) -> None:
        """Write a plan, unless another process has just written one of this number."""
        folder = self._folder(number)
        partial = files.temporary(folder)
        with writing(self.path):
            try:
                partial.mkdir(parents=True)
                with files.atomic(partial / "plan.json") as file:
                    file.write(json.dumps(plan).encode())
                partial.rename(folder)  # This fails if the folder is there, as it is never empty.
            except OSError:
                if not (folder / "plan.json").exists():
                    raise
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def parts(self, plans: list[dict[str, Any]]) -> Iterator[tuple[int, dict[str, Any], "Chunks"]]:
        """The number of each part's plan, its record, and its files."""
        for number, plan in enumerate(plans):
            for index, record in enumerate(plan["parts"]):
                token = hashlib.sha256(json.dumps([plan["configuration"], record]).encode())
                yield number, record, Chunks(self._folder(number), index, token.hexdigest())

    def write_result(self, dataset: xr.Dataset, unless: Callable[[], bool]) -> None:
        with writing(self.path):
            netcdf.write(dataset, self.result, unless)

    def tidy(self) -> None:
        for file in [*self.path.glob(".result.nc.*.tmp"), *self.path.glob("plan-*/.*.tmp")]:
            with contextlib.suppress(OSError):
                if file.stat().st_mtime < time.time() - STALE_SECONDS:
                    file.unlink()

    def _folder(self, number: int) -> Path:
        return self.path / f"plan-{number}"


class Chunks:
    """The files of one part.

    Attributes:
        backup: Gives a block's chunk from elsewhere, or None.
    """

    def __init__(self, folder: Path, index: int, token: str) -> None:
        self.folder, self.index, self.token = folder, index, token
        self.backup: Callable[[Block], Arrays | None] = lambda block: None

    def read(self, block: Block) -> Arrays | None:
        """A finished chunk. A damaged one with no backup counts as unfinished."""
        chunk = files.read_arrays(self._path(block), f"{self.token} {block.number}")
        return self.backup(block) if chunk is None else chunk

    def write(self, block: Block, chunk: Arrays) -> None:
        with writing(self.folder.parent):
            files.write_arrays(self._path(block), chunk, f"{self.token} {block.number}")
            self._path(block, ".checkpoint").unlink(missing_ok=True)

    def editions(self) -> list[dict[str, Any]]:
        """The changes of code that were accepted, oldest first."""
        editions: list[dict[str, Any]] = []
        while (file := self._edition(len(editions))).exists():
            try:
                editions.append(json.loads(file.read_bytes()))
            except ValueError:
                raise Damaged(f"{file} is damaged: restore it, or start anew") from None
        return editions

    def add_edition(self, edition: dict[str, Any]) -> None:
        editions = self.editions()
        if edition not in editions[-1:]:  # Another shard may have got there first.
            with writing(self.folder.parent), files.atomic(self._edition(len(editions))) as file:
                file.write(json.dumps(edition).encode())

    def checkpoint(self, block: Block, maker: str, seconds: float) -> "Checkpoint":
        """`maker` names the engine and the program, since a carry means nothing to any other."""
        token = f"{self.token} {block.number} {maker} {tdl.__version__}"
        return Checkpoint(self._path(block, ".checkpoint"), token, seconds)

    def _edition(self, number: int) -> Path:
        return self.folder / f"{self.index}.code-{number}.json"

    def _path(self, block: Block, kind: str = "") -> Path:
        return self.folder / f"{self.index}-{block.number}{kind}.npz"


class Checkpoint:
    """The carry of one unfinished block, saved every so many seconds."""

    def __init__(self, path: Path, token: str, seconds: float) -> None:
        self.path, self.token, self.seconds = path, token, seconds
        self.saved = time.monotonic()

    def exists(self) -> bool:
        return self.path.exists()

    def due(self) -> bool:
        return time.monotonic() - self.saved >= self.seconds

    def save(self, carry: Tree) -> None:
        leaves = {str(i): np.asarray(x) for i, x in enumerate(jax.tree.leaves(carry))}
        with writing(self.path.parents[1]):
            files.write_arrays(self.path, leaves, self.token)
        self.saved = time.monotonic()

    def load(self, like: Tree) -> Tree:
        """The saved carry, or None if there is none that is whole and of these shapes."""
        saved = list((files.read_arrays(self.path, self.token) or {}).values())
        leaves, structure = jax.tree.flatten(like)
        if [(x.shape, x.itemsize) for x in saved] != [(x.shape, x.itemsize) for x in leaves]:
            return None
        # An npz file keeps the bytes of types such as bfloat16, but not their names.
        typed = [x.view(y.dtype) for x, y in zip(saved, leaves, strict=True)]
        return jax.tree.unflatten(structure, typed)


@contextlib.contextmanager
def writing(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write to {directory}: {error.strerror or error}. "
            "Finished chunks are kept, and the same call resumes once this is put right",
        ) from error
