"""From a sweep's dataset to the numbers that statistics are taken over.

All that is known of a measure comes from its variable's attributes: `better`, `worst`, `weight`
and `empty`. Its name, and the rest of its dataset, play no part.
"""

import warnings
from typing import NamedTuple, TypeAlias

import numpy as np
import xarray as xr

from tdl.analysis.layout import TIME, time_of
from tdl.core import checks
from tdl.sweeps.results.upgrade import with_measure_types

Data: TypeAlias = xr.Dataset | xr.DataArray
"""A sweep's dataset, or an array with a `seed` dimension."""

WORST = {"higher": -np.inf, "lower": np.inf}


class Runs(NamedTuple):
    """A measure's values and, in the same shape, which of them diverged. Seeds come last."""

    values: xr.DataArray
    diverged: xr.DataArray


def score(data: Data, measure: str | None = None, *, maximize: bool | None = None) -> xr.DataArray:
    """One number a run: the measure's mean over episodes or intervals, in float64.

    Rows count by the measure's `weight`, if it has one. A diverged run scores the measure's
    `worst`, and one that never ran is NaN. To score a part of each run, select it first:
    `score(result.sel(episode=slice(40, 50)), ...)`.

    Args:
        maximize: Whether higher is better, in place of what the measure declares.
    """
    values = measured(data, measure, maximize)
    return scored(values).values.transpose(*(d for d in values.dims if d != time_of(values)))


def measured(data: Data, measure: str | None, maximize: bool | None = None) -> xr.DataArray:
    """A measure's variable. With `maximize`, it declares that direction and its infinities obey."""
    if isinstance(data, xr.DataArray):
        values = data
    else:
        checks.instance(xr.Dataset, "the result of tdl.sweep")("the data", data)
        data = with_measure_types(data)
        values = data[checks.one_of(*data.data_vars)("measure", measure)]
    if "seed" not in values.dims:
        raise ValueError(f"statistics need a seed dimension, but the data has only {values.dims}")
    if not values.size:
        raise ValueError(f"the data is empty: its sizes are {dict(values.sizes)}")
    if maximize is None:
        return values
    better = "higher" if checks.flag("maximize", maximize) else "lower"
    attrs = values.attrs | {"better": better}
    declared = values.attrs.get("better", better) == better and np.isfinite(worst(values))
    if "worst" in attrs and not declared:
        attrs["worst"] = WORST[better]
    x = values.values
    return values.copy(data=np.where(np.isinf(x), WORST[better], x)).assign_attrs(attrs)


def sign(values: xr.DataArray) -> int:
    """1 if higher is better, and −1 if lower is."""
    if "better" not in values.attrs:
        raise ValueError(
            f"say whether a higher {values.name or 'score'} is better: pass maximize=True or False,"
            " or record it as tdl.Measure(..., better=)"
        )
    return 1 if checks.one_of(*WORST)("better", values.attrs["better"]) == "higher" else -1


def worst(values: xr.DataArray) -> float:
    """What a diverged run scores."""
    return float(values.attrs.get("worst", WORST.get(values.attrs.get("better", ""), np.inf)))


def scored(values: xr.DataArray, keep_time: bool = False) -> Runs:
    """Each run's score, or with `keep_time` its rows."""
    time = None if keep_time else time_of(values)
    values = values.transpose(..., "seed", *([time] if time else []))
    x, weights = values.values, _weights(values)
    x = _over_time(x, weights) if time else x.astype(float)
    diverged = np.isinf(x)
    if values.attrs.get("empty") == "worst" and weights is not None and not keep_time:
        total = weights.sum(-1) if time else weights
        x = np.where((total == 0) & ~diverged, worst(values), x)
    if np.isfinite(worst(values)) and diverged.any():
        x = np.where(diverged, worst(values), x)
        if "better" in values.attrs and (sign(values) * (x - worst(values)) < 0).any():
            message = f"a run's {values.name} is worse than worst={worst(values):g}"
            warnings.warn(f"{message}, which flatters the diverged runs", stacklevel=3)

    # A weight goes, as does whatever else varies within a run or from seed to seed.
    coords = {
        name: coordinate.variable
        for name, coordinate in values.coords.items()
        if name not in (time, values.attrs.get("weight"))
        and (name in values.dims or {"seed", *TIME}.isdisjoint(coordinate.dims))
    }
    attrs = {k: v for k, v in values.attrs.items() if k not in ("weight", "empty")}
    dims = [d for d in values.dims if d != time]
    scores = xr.DataArray(x, coords, dims, values.name, attrs)
    return Runs(scores, scores.copy(data=diverged))


def _weights(values: xr.DataArray) -> np.ndarray | None:
    name = values.attrs.get("weight")
    if name in values.coords:
        return values.coords[name].variable.set_dims(dict(values.sizes)).values
    if name is None and values.attrs.get("empty") == "worst" and values.isnull().any():
        raise ValueError(f"{values.name} is weighted by episodes, which was not recorded with it")
    if name is not None and time_of(values):
        raise ValueError(
            f"the rows of {values.name} are weighted by the coordinate {name!r}, which it lacks: "
            "pass the whole dataset"
        )
    return None


def _over_time(x: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The mean over the last axis. An infinite row decides it, whatever its weight."""
    with np.errstate(invalid="ignore", over="ignore"):
        if weights is None:
            mean = np.asarray(x.mean(-1, dtype=float))
        else:
            terms = np.where(weights > 0, x * weights.astype(float), np.where(np.isinf(x), x, 0))
            mean = np.asarray(terms.sum(-1) / weights.sum(-1, dtype=float))
    rows = x[undecided := np.isnan(mean)]
    above, below = np.isposinf(rows).any(-1), np.isneginf(rows).any(-1)
    mean[undecided] = np.select([above, below], [np.inf, -np.inf], np.nan)
    if weights is None and (partial := (np.isfinite(rows).any(-1) & ~above & ~below).sum()):
        message = f"{partial} runs have no score, since some of their rows are NaN"
        warnings.warn(f"{message}: pass the whole dataset, or select rows first", stacklevel=4)
    return mean
