"""A directory's result.nc, which outlasts its chunks and so is their second copy."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from tdl.sweeps.execute.chunks import Chunk
from tdl.sweeps.results import upgrade
from tdl.sweeps.results.gather import notes_of


class ResultFile:
    """The file as it was when this was made. Its measures are read only if they are needed.

    Attributes:
        attrs: Empty if the file is absent or damaged.
        calls: How many of the store's calls it covers.
        runs: How many finished runs stand behind each cell.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.runs = path, np.zeros(0, int)
        self.attrs: dict[str, Any] = {}
        self._labels: dict[Any, np.ndarray] = {}
        with contextlib.suppress(OSError, ValueError, AttributeError):
            with xr.open_dataset(path, engine="h5netcdf") as dataset:
                self.runs = runs_in(dataset)
                self._labels = {name: dataset[name].values for name in dataset.dims}
            self.attrs = dataset.attrs
        self.calls = int(self.attrs.get("plans", 0))

    @functools.cached_property
    def dataset(self) -> xr.Dataset:
        dataset = xr.load_dataset(self.path, engine="h5netcdf")
        return (
            upgrade.with_attributes(dataset) if self.attrs.get("format_version") == 1 else dataset
        )

    def spans(self, coordinates: Mapping[str, Any]) -> bool:
        """Whether it has these dimensions, as it does unless it or a plan was altered."""

        def alike(x: np.ndarray, y: np.ndarray) -> bool:
            return x.shape == y.shape and (x.dtype.kind not in "iuf" or np.array_equal(x, y))

        along = {n: x[:2] if isinstance(x, tuple) else (n, x) for n, x in coordinates.items()}
        dims = {name: x for name, (dim, x) in along.items() if dim == name}
        return all(
            name in self._labels and alike(x, self._labels[name]) for name, x in dims.items()
        )

    def chunk(self, places: Sequence[np.ndarray]) -> Chunk | None:
        """The runs at these rows of each dimension, if it has them all. Means cannot be split."""
        index = np.ix_(*places)
        if "seed" not in self._labels or not self.runs[index].all():
            return None
        if self.dataset.plans != self.calls:  # Another process has replaced the file.
            return None
        variables = self.dataset.drop_vars("finished", errors="ignore").data_vars
        arrays = {str(name): x.values[index] for name, x in variables.items()}
        return Chunk(arrays, notes_of(self.dataset))


def runs_in(dataset: xr.Dataset) -> np.ndarray:
    """How many finished runs stand behind each cell of a dataset."""
    if "seed" not in dataset.dims:
        return dataset.runs.values
    if "finished" in dataset:
        return dataset.finished.values
    return np.broadcast_to(True, dataset.diverged.shape)
