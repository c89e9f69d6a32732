"""Blocks of measures, gathered into a dataset."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tdl.loop.measures import STEPS
from tdl.sweeps.frame import Frame
from tdl.sweeps.reduce import Moments
from tdl.sweeps.states import STATE

if TYPE_CHECKING:
    import xarray as xr


class Results:
    """Results so far. Means over seeds follow the order of `put`, which callers keep fixed."""

    def __init__(self, frame: Frame, *, partial: bool = False) -> None:
        """`partial` keeps track of which runs have arrived, for results that may lack some."""
        self.frame, self.reduced = frame, frame.reduction.seed
        self.shape = (*frame.shape[:-1], 1) if self.reduced else frame.shape
        self.missing = math.prod(frame.shape)
        self.runs = np.zeros(self.shape, int if self.reduced else bool) if partial else None
        self.arrays: dict[str, np.ndarray] = {}
        self.notes: dict[str, dict[str, None]] = {}
        self.described: dict[str, dict[str, Any]] = {}  # as by `variables.attributes`

    def note(self, **notes: str) -> None:
        """Add to the attributes. Where variants differ, an attribute lists each value."""
        for name, text in notes.items():
            if text:
                self.notes.setdefault(name, {})[text] = None

    def put(self, places: Sequence[np.ndarray], chunk: Mapping[str, np.ndarray]) -> None:
        """Store a grid tree of measures at these rows of each dimension. Row −1 is not wanted."""
        wanted = [rows >= 0 for rows in places]
        places = [rows[keep] for rows, keep in zip(places, wanted, strict=True)]
        self.missing -= math.prod(map(len, places))
        index = _index([*places[:-1], np.zeros(1, int)] if self.reduced else places)
        if self.runs is not None:
            self.runs[index] += len(places[-1]) if self.reduced else True
        for name, values in chunk.items():
            if values.dtype.kind == "U":
                for text in values.ravel().tolist():
                    self.note(**{name.removeprefix("note:"): text})
                continue
            for axis, keep in enumerate(wanted):
                if values.shape[axis] > 1 and not keep.all():
                    values = values.compress(keep, axis)
            self._put(name, index, values)

    def _put(self, name: str, index: tuple[Any, ...], values: np.ndarray) -> None:
        rank = len(self.shape)
        shape, in_order = self.shape + values.shape[rank:], isinstance(index[0], slice)
        # A variant may lack a measure, as when it has no true values, or have a shorter one.
        blank = np.nan if values.dtype.kind == "f" and not self.reduced else 0
        if name not in self.arrays:
            if values.shape == shape and in_order and values.flags.writeable:
                self.arrays[name] = values
                return
            self.arrays[name] = np.full(shape, blank, values.dtype)
        array = self.arrays[name]
        if (growth := np.maximum(np.subtract(shape, array.shape), 0)).any():
            array = np.pad(array, [(0, n) for n in growth], constant_values=blank)
            self.arrays[name] = array
        index += tuple(map(slice, shape[rank:]))
        if not self.reduced:
            array[index] = values
        elif name == "diverged":
            array[index] += values
        else:
            merged = Moments.unstack(array[index]).merge(Moments.unstack(values))
            array[index] = np.stack(merged, -1)

    def dataset(self) -> "xr.Dataset":
        import xarray as xr

        frame, notes, described = self.frame, self.notes, self.described
        attrs = {name: ", ".join(texts) for name, texts in notes.items()}
        if "execution" in notes:
            attrs["execution"] = f"[{', '.join(sorted(notes['execution']))}]"
        if "primary" in notes:
            attrs["primary"] = min(notes["primary"])
        attrs["configuration"] = json.dumps(frame.configuration)
        variables: dict[str, Any] = {}
        for name, values in self._arrays().items():
            about = dict(described.get(name, {}))
            about.pop("weight", None)
            variables |= self._variables(name, values, about, attrs.get("questions"))
        coordinates = frame.coordinates()
        for name, about in described.items():
            if name in variables and (weight := self._weight(name, about.get("weight"), variables)):
                coordinates[weight[0]], variables[name][2]["weight"] = weight[1], weight[0]
        return xr.Dataset(variables, coordinates, attrs)

    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = dict(self.arrays)
        arrays.setdefault("diverged", np.zeros(self.shape, int if self.reduced else bool))
        if self.reduced:
            arrays["runs"] = self._runs
        elif self.runs is not None and self.missing:
            for name, x in arrays.items():
                if x.dtype.kind == "i":  # A count of 0 would pass for a result.
                    ran = self.runs.reshape(self.shape + (1,) * (x.ndim - self.runs.ndim))
                    arrays[name] = np.where(ran, x, np.nan)
            arrays["finished"] = self.runs
        return arrays

    @property
    def _runs(self) -> np.ndarray:
        return np.full(self.shape, len(self.frame.seeds)) if self.runs is None else self.runs

    def _variables(
        self, name: str, values: np.ndarray, attrs: dict[str, Any], questions: str | None
    ) -> dict[str, Any]:
        """An array's variables, as xarray takes them. A mean over seeds has more than one."""
        frame, axis = self.frame, len(self.shape) - 1
        arrays = {name: values.squeeze(axis) if self.reduced else values}
        if self.reduced and name not in ("diverged", "runs"):
            moments = Moments.unstack(arrays[name])
            arrays[name], arrays[f"{name}_stderr"] = moments.estimates()
            attrs |= {"stderr": f"{name}_stderr", "runs": "runs"}
            runs = (moments.count + moments.above + moments.below).astype(int)
            fewer = np.any(runs.T != self._runs.squeeze(axis).T)
            if fewer and not frame.horizon.format_1:
                arrays[f"{name}_runs"], attrs["runs"] = runs, f"{name}_runs"
        dims = [dim.name for dim in frame.dims] + ["seed"] * (not self.reduced)
        dims += [frame.time] * (not frame.reduction.time and name != STATE)
        shape = arrays[name].shape[len(dims) :]
        own = attrs.get("dimensions", "").split() or [f"{name}_{i}" for i in range(len(shape))]
        if shape and name != STATE and "dimensions" not in attrs and str(shape[0]) == questions:
            own[0] = "question"  # An environment may ask for several predictions at once.
        dims = (dims + own)[: arrays[name].ndim]
        attrs = {} if frame.horizon.format_1 else attrs
        return {key: (dims, x, attrs if key == name else {}) for key, x in arrays.items()}

    def _weight(self, name: str, weight: str | None, variables: Mapping[str, Any]) -> Any:
        """The name and content of the coordinate that weighs a variable's rows, if one does.

        As a coordinate, it stays with a `DataArray` that is taken from the dataset.
        """
        horizon = self.frame.horizon
        if weight == STEPS and horizon.uneven and not self.frame.reduction.time:
            return STEPS, ("step", horizon.lengths)
        if weight and weight in variables and not (self.reduced or horizon.format_1):
            return f"{name}_weight", variables[weight][:2]
        return None


def notes_of(dataset: "xr.Dataset") -> dict[str, np.ndarray]:
    """The notes of the chunks that a dataset was made from."""
    plain = ("engine", "engine_reason", "primary", "questions", "target")
    notes = {name: dataset.attrs[name].split(", ") for name in plain if name in dataset.attrs}
    notes["execution"] = list(map(json.dumps, json.loads(dataset.attrs.get("execution", "[]"))))
    return {f"note:{name}": np.array(texts, str) for name, texts in notes.items()}


def _index(places: Sequence[np.ndarray]) -> tuple[Any, ...]:
    """The index of a product of rows: slices if they will do, since those are much faster."""
    if all((np.diff(rows) == 1).all() for rows in places):
        return tuple(slice(rows[0], rows[-1] + 1) for rows in places)
    return np.ix_(*places)
