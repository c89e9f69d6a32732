"""What format 1 means, which tdl 0.1 and 0.2 wrote. Such a sweep grows as it began.

Its variables have no attributes. With `steps=`, its `episode_return` is today's `finished_return`.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from tdl.loop import Horizon, measures
from tdl.sweeps.programs.states import STATE
from tdl.sweeps.programs.variables import TIME

if TYPE_CHECKING:
    import xarray as xr


@dataclasses.dataclass(frozen=True)
class Format1Horizon(Horizon):
    format_1: ClassVar[bool] = True


def horizon_of(configuration: Mapping[str, Any], version: int) -> Horizon | None:
    """The horizon of a sweep's runs, and of those that are to join them."""
    given = [configuration[name] for name in ("episodes", "steps", "every")]
    return (Format1Horizon if version == 1 else Horizon)(*given) if any(given) else None


def version_of(dataset: "xr.Dataset") -> int:
    """The format of a sweep's dataset, stored or not."""
    return int(dataset.attrs.get("format_version", 2 if "execution" in dataset.attrs else 1))


def with_measure_types(dataset: "xr.Dataset") -> "xr.Dataset":
    """A sweep's dataset, with the attributes and weights that it would have today."""
    if "configuration" not in dataset.attrs or version_of(dataset) > 1:
        return dataset
    dataset = with_attributes(dataset)
    for name, variable in list(dataset.data_vars.items()):
        weight = variable.attrs.get("weight")
        if weight in dataset.data_vars:
            counts = dataset[weight].variable
            counts = counts.where(dataset.finished.variable) if "finished" in dataset else counts
            dataset = dataset.assign_coords({f"{name}_weight": (counts.dims, counts.values)})
            dataset[name].attrs = variable.attrs | {"weight": f"{name}_weight"}
    return dataset


def with_attributes(dataset: "xr.Dataset", recorded: Sequence[Any] = ()) -> "xr.Dataset":
    """A dataset of format 1 with the same arrays, and its measures' attributes.

    `recorded` is its plans' lists of measures. Without them, a variable's name is all there is.
    """
    given = json.loads(dataset.attrs["configuration"])
    horizon = Format1Horizon(given["episodes"], given["steps"], given["every"])
    renamed = dict(item for item in recorded if isinstance(item, list))
    others = ("diverged", "finished", "runs", STATE)
    names = [
        str(x) for x in dataset.data_vars if x not in others and not str(x).endswith("_stderr")
    ]
    dataset, shared = dataset.copy(), {"seed", *TIME, *(name for name, _ in given["axes"])}
    for name, measure in measures.choose({x: renamed.get(x, x) for x in names}, horizon, True):
        variable = dataset[name]
        if "measure" not in variable.attrs:
            if own := [str(dim) for dim in variable.dims if dim not in shared]:
                variable.attrs["dimensions"] = " ".join(own)
            variable.attrs |= _attributes(measure, variable.values, given["reduce"])
            variable.attrs |= (
                {"stderr": f"{name}_stderr", "runs": "runs"} if "runs" in dataset else {}
            )
    return dataset


def _attributes(measure: measures.Measure, values: np.ndarray, reduced: Any) -> Mapping[str, Any]:
    attrs = measure.attributes()
    if measure.better is None and "worst" in attrs and np.isneginf(values).any():
        attrs["worst"] = -np.inf  # It was a reward or a return, under another name.
    return attrs | ({"weight": measure.weight} if measure.weight and "seed" not in reduced else {})
