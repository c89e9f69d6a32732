"""Datasets as plain netCDF, which xarray opens without tdl."""

import io
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from tdl.sweeps.grid.labels import distinct, label
from tdl.sweeps.store import files


def to_netcdf(dataset: xr.Dataset, path: str | os.PathLike) -> None:
    """Write a dataset. A crash or a full disk leaves what was at `path` before, never a part.

    Objects become their labels, and attributes that netCDF has no type for become JSON.
    """
    write(dataset, path, unless=bool)


def write(dataset: xr.Dataset, path: str | os.PathLike, unless: Callable[[], bool] = bool) -> None:
    """`to_netcdf`. `unless` is asked at the last moment, and may call the write off."""
    # In memory first: once a write of HDF5's own has failed, closing its file crashes the process.
    content = io.BytesIO()
    storable(dataset).to_netcdf(content, engine="h5netcdf")
    with files.atomic(Path(path), unless) as file:
        file.write(content.getvalue())


def storable(dataset: xr.Dataset) -> xr.Dataset:
    """The dataset with nothing but numbers and text in it. Its arrays of numbers are shared."""
    dataset = dataset.copy()
    for name, variable in list(dataset.variables.items()):
        if variable.dtype == object:
            texts = [label(x) for x in variable.values.flat]
            texts = distinct(texts) if name in dataset.dims else texts
            values = np.array(texts, str).reshape(variable.shape)
            dataset[name] = variable.dims, values, variable.attrs
        dataset[name].attrs = _attributes(variable.attrs)
    dataset.attrs = _attributes(dataset.attrs)
    return dataset


def _attributes(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    def stored(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            if value.dtype.kind in "iuf" and value.ndim < 2:
                return value
            value = value.tolist()
        if isinstance(value, str | int | float) and not isinstance(value, bool):
            return value
        return json.dumps(value, default=label, ensure_ascii=False)

    return {name: stored(value) for name, value in attrs.items()}
