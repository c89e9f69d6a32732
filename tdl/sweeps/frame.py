"""The dimensions and coordinates of a sweep's results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tdl.loop import Horizon
from tdl.sweeps import findings
from tdl.sweeps.axes import Dimension
from tdl.sweeps.blocks import Numbers, as_array
from tdl.sweeps.findings import Finding
from tdl.sweeps.paths import OWN
from tdl.sweeps.reduce import Reduction
from tdl.sweeps.states import STATE


class Frame(NamedTuple):
    """The dimensions of a sweep's results."""

    dims: Sequence[Dimension]
    seeds: Numbers
    horizon: Horizon
    reduction: Reduction
    findings: Sequence[Finding] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(len(dim.coordinates) for dim in self.dims), len(self.seeds))

    @property
    def time(self) -> str:
        return "episode" if self.horizon.episodes else "step"

    @property
    def configuration(self) -> dict[str, Any]:
        """What is not a value of an axis or a seed, in JSON's types."""
        axes = [[dim.name, list(dim.columns)] for dim in self.dims]
        reduced = [name for name, flag in self.reduction._asdict().items() if flag]
        return {"axes": axes, **vars(self.horizon), "reduce": reduced}

    def coordinates(self) -> dict[str, Any]:
        """The dataset's coordinates, in the form that xarray takes."""
        coordinates = findings.coordinates(self.dims, self.findings)
        if not self.reduction.seed:
            coordinates["seed"] = as_array(self.seeds)
        if not self.reduction.time:
            # A row is labelled by the episodes or steps done at its end.
            ends = np.arange(1, self.horizon.rows + 1) * self.horizon.every
            coordinates[self.time] = ends.clip(max=self.horizon.steps or ends[-1])
        return coordinates

    def check_names(self, measures: Sequence[str]) -> None:
        """Raise unless the dataset's coordinates and variables all have names of their own."""
        names = ["seed", self.time, "diverged", "finished", STATE, *measures]
        if self.reduction.seed:
            names += ["runs", *(f"{name}_stderr" for name in measures)]
        for dim in self.dims:
            names += dict.fromkeys([dim.name, *dim.columns])
        # One agent may list a path that another ties.
        own = [path for dim in self.dims for row in dim.columns.get(OWN, ()) for path in row]
        names += dict.fromkeys([*own, *(path for x in self.findings for path in x.tied)])
        names += ["agent"] * (OWN in names)
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"{twice[0]!r} names two of the axes, measures and results: rename one"
            )
