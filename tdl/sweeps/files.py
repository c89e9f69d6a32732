"""Files that are whole or absent, and arrays stored without pickle."""

import contextlib
import io
import os
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

Arrays: TypeAlias = dict[str, np.ndarray]


def temporary(path: Path) -> Path:
    """A name beside `path` that no other writer has."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")


@contextlib.contextmanager
def atomic(path: Path, unless: Callable[[], bool] = bool) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete and on the disk."""
    partial = temporary(path)
    try:
        with partial.open("xb+") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not unless():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], token: str) -> None:
    """Write an npz file. The token says what it is meant to hold."""
    with atomic(path) as file:
        _save(file, arrays, token)


def read_arrays(path: Path, token: str) -> Arrays | None:
    """What `write_arrays` wrote, or None if it is absent, damaged, or has another token."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    return from_bytes(content, token)


def to_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    _save(file := io.BytesIO(), arrays, "")
    return file.getvalue()


def from_bytes(content: bytes, token: str = "") -> Arrays | None:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            # Reading a member whole checks its CRC before any of it is parsed.
            def read(name: str) -> Any:
                return np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)

            if read("token") != token:
                return None
            return {name: read(f"arr_{i}") for i, name in enumerate(read("names").tolist())}
    except MemoryError:
        raise
    except Exception:  # Which error a damaged archive raises depends on where the damage is.
        return None


def _save(file: BinaryIO, arrays: Mapping[str, np.ndarray], token: str) -> None:
    np.savez(file, *arrays.values(), names=np.array(list(arrays), str), token=np.array(token))
