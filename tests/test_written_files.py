"""The netCDF files hold what was put in them."""

import json
import os

import numpy as np
import pytest
import xarray as xr

import tdl
from tdl.sweeps import to_netcdf
from tests.synthetic import sweep_result


def test_a_result_comes_back_identical(tmp_path):
    result = sweep_result().expand_dims(trace=["λ-return", "007"]).assign_attrs(target="v_π")
    to_netcdf(result, tmp_path / "ü.nc")
    loaded = xr.load_dataset(tmp_path / "ü.nc")
    xr.testing.assert_identical(loaded, result)
    assert (loaded.diverged.dtype, loaded.rms_error.dtype) == (bool, np.float32)


def test_objects_become_distinct_labels_and_attributes_json(tmp_path):
    objects = np.fromiter([tdl.Tabular(), None, lambda s: 0, lambda s: 1], object)
    attrs = {"flag": True, "none": None, "axes": {"λ": [0, 1]}, "count": np.int64(3)}
    result = xr.Dataset({"x": ("value", np.arange(4), attrs)}, {"value": objects}, attrs)
    to_netcdf(result, tmp_path / "a.nc")
    loaded = xr.load_dataset(tmp_path / "a.nc")
    assert loaded.value.values.tolist() == [str(objects[0]), "None", "<lambda> #2", "<lambda> #3"]
    for stored in (loaded.attrs, loaded.x.attrs):
        assert {k: json.loads(str(v)) for k, v in stored.items()} == attrs
    assert result.value.values[1] is None
    assert result.attrs["flag"] is result.x.attrs["flag"] is True


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    to_netcdf(sweep_result(2), tmp_path / "a.nc")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        to_netcdf(sweep_result(3), tmp_path / "a.nc")
    assert os.listdir(tmp_path) == ["a.nc"]
    assert xr.load_dataset(tmp_path / "a.nc").sizes["seed"] == 2
