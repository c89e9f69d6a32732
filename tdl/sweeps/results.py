"""Blocks of measures, gathered into a dataset."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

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

        frame = self.frame
        names = [dim.name for dim in frame.dims] + ["seed"] * (not self.reduced)
        attrs = {name: ", ".join(texts) for name, texts in self.notes.items()}
        if "execution" in attrs:
            attrs["execution"] = f"[{', '.join(sorted(self.notes['execution']))}]"
        variables = {}
        for name, (measure, values) in self._variables().items():
            dims = names + [frame.time] * (not frame.reduction.time and name != STATE)
            extra = [f"{measure}_{i}" for i in range(values.ndim - len(dims))]
            if extra and name != STATE and str(values.shape[len(dims)]) == attrs.get("questions"):
                extra[0] = "question"  # An environment may ask for several predictions at once.
            dims += extra
            variables[name] = dims[: values.ndim], values
        attrs["configuration"] = json.dumps(frame.configuration)
        return xr.Dataset(variables, frame.coordinates(), attrs)

    def _variables(self) -> dict[str, tuple[str, np.ndarray]]:
        """Each variable, with the name of the measure that it comes from."""
        arrays = dict(self.arrays)
        arrays.setdefault("diverged", np.zeros(self.shape, int if self.reduced else bool))
        if not self.reduced:
            if self.runs is not None and self.missing:
                arrays["finished"] = self.runs
            return {name: (name, values) for name, values in arrays.items()}
        axis = len(self.shape) - 1
        variables: dict[str, tuple[str, np.ndarray]] = {}
        runs = np.full(self.shape, len(self.frame.seeds)) if self.runs is None else self.runs
        counts = {"diverged": arrays.pop("diverged"), "runs": runs}
        for name, values in arrays.items():
            mean, error = Moments.unstack(values.squeeze(axis)).estimates()
            variables |= {name: (name, mean), f"{name}_stderr": (name, error)}
        return variables | {name: (name, x.squeeze(axis)) for name, x in counts.items()}


def notes_of(dataset: "xr.Dataset") -> dict[str, np.ndarray]:
    """The notes of the chunks that a dataset was made from."""
    plain = ("engine", "engine_reason", "questions", "target")
    notes = {name: dataset.attrs[name].split(", ") for name in plain if name in dataset.attrs}
    notes["execution"] = list(map(json.dumps, json.loads(dataset.attrs.get("execution", "[]"))))
    return {f"note:{name}": np.array(texts, str) for name, texts in notes.items()}


def _index(places: Sequence[np.ndarray]) -> tuple[Any, ...]:
    """The index of a product of rows: slices if they will do, since those are much faster."""
    if all((np.diff(rows) == 1).all() for rows in places):
        return tuple(slice(rows[0], rows[-1] + 1) for rows in places)
    return np.ix_(*places)
