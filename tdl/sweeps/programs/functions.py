"""The program of a user's own function."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tdl.core import Record, Struct, Tree, checks, field
from tdl.loop import Measure
from tdl.loop.measures import Measures
from tdl.sweeps.grid.call import Call
from tdl.sweeps.grid.experiment import Experiment
from tdl.sweeps.grid.trees import canonical, cell
from tdl.sweeps.grid.variants import Variant
from tdl.sweeps.programs import footprints, outputs, variables, xla
from tdl.sweeps.programs.jitted import Footprint, Jitted, cached
from tdl.sweeps.programs.program import Program
from tdl.sweeps.programs.states import size_in_bytes
from tdl.sweeps.programs.variables import TIME, Arrays


class _Run(Struct):
    call: Call
    measures: Measures | None = field(static=True)


class JittedFunction(Jitted):
    """Its inputs are a seed and the traced arguments. All else shows in the trace alone, so that
    a function which is defined again finds its compiled code."""

    def __init__(self, run: _Run) -> None:
        super().__init__((np.uint32(0), run.call.traced))
        self.run = run
        self.paths: list[str] = []
        self.whole_grid = jax.jit(self._whole_grid, static_argnames="rank")

    @functools.cached_property
    def recorded(self) -> outputs.Recorded:
        """The shapes and types of one run's measures."""
        return self.traced.out_info

    @functools.cached_property
    def footprint(self) -> Footprint:
        return footprints.footprint(self.traced)

    def _whole(self, inputs: Any) -> Record:
        seed, traced = inputs
        output = self.run.call.with_leaves(traced)(seed)
        self.paths = list(outputs.by_path(output))
        return Record(outputs.record(output, self.run.measures))

    def _whole_grid(self, inputs: Tree, rank: int) -> Record:
        return xla.grid_map(self.whole, rank, xla.grid_shapes(self.whole, rank, inputs), inputs)


_find = cached(JittedFunction)


def jitted_function(experiment: Experiment, variant: Variant) -> JittedFunction:
    call = jax.tree.map(canonical, cell(variant.setups.agent, (0,) * len(experiment.shape)))
    return _find(_Run(call=call, measures=outputs.measures_of(experiment.measures)))


class FunctionProgram(Program):
    jitted: JittedFunction

    def __init__(self, experiment: Experiment, variant: Variant) -> None:
        super().__init__(experiment, variant)
        wanted = outputs.measures_of(experiment.measures)
        self.jitted = jitted_function(experiment, variant)
        recorded = dict(self.jitted.recorded)
        if any(x.dtype == bool for x in recorded.get(outputs.FLAG, {}).values()):
            del recorded[outputs.FLAG]
        every = dict(wanted) if wanted else {name: Measure(name) for name in recorded}
        self.named = {name: measure for name, measure in every.items() if name in recorded}
        self.variables, self.axes = {}, {}
        self.result_bytes = 0
        for name, measure in self.named.items():
            given = ("step",) if name in experiment.curves else measure.dims
            for path, x in recorded[name].items():
                if path in self.variables:
                    raise ValueError(f"two measures have the name {path!r}")
                self.axes[path] = dict(
                    zip(outputs.axes_of(path, x.shape, given), x.shape, strict=True)
                )
                self.variables[path] = outputs.attributes(measure, list(self.axes[path]))
                rows = self.axes[path].get(self.variables[path]["time"], 1)
                self.result_bytes += size_in_bytes(x) // (rows if experiment.reduction.time else 1)
        outputs.check_weights(self.variables)
        ranked = (name for name, about in self.variables.items() if "better" in about)
        self.notes = {"primary": next(ranked, "")}

    def arrays(self, inputs: Tree, results: Record) -> Arrays:
        arrays = {path: x for measure in results.values() for path, x in measure.items()}
        for path, about in self.variables.items():
            x = arrays.pop(path)  # And back in, so that they are in the order of the measures.
            place = self.rank + list(self.axes[path]).index(about["time"]) if about["time"] else 0
            arrays[path] = np.moveaxis(x, place, self.rank) if place else x
        return outputs.with_divergence(arrays, self.variables, self.rank)

    def settings(self) -> dict[str, Any]:
        return {"function": self.variant.example.agent}

    def measures(self) -> list[Any]:
        recorded = self.jitted.recorded
        return [
            [*variables.record(name, measure), [list(self.axes[path]) for path in recorded[name]]]
            for name, measure in self.named.items()
        ]

    def _inputs(self, setups: Tree, seeds: np.ndarray, rows: Sequence[np.ndarray]) -> Tree:
        return seeds, jax.tree.map(canonical, setups.agent.traced)


def check_outputs(experiment: Experiment, programs: Sequence[FunctionProgram]) -> None:
    """Raise unless the variants' outputs have every measure, and fit into one dataset."""
    paths = [path for program in programs for path in program.jitted.paths]
    for name, measure in outputs.measures_of(experiment.measures) or ():
        if not any(name in program.jitted.recorded for program in programs):
            hint = checks.suggest(measure.name, dict.fromkeys(paths))
            raise ValueError(f"the function has no output {measure.name!r}; {hint}")
    longest: dict[str, dict[str, int]] = {}  # by variable, and then by axis
    for program in programs:
        _check_lengths(program.axes)
        for path, axes in program.axes.items():
            if list(known := longest.setdefault(path, axes)) != list(axes):
                raise ValueError(
                    f"the output {path!r} has the axes {list(known)} in some settings, and "
                    f"{list(axes)} in others"
                )
            longest[path] = {dim: max(n, known[dim]) for dim, n in axes.items()}
    _check_lengths(longest)
    names = {dim for axes in longest.values() for dim in axes}
    if names >= set(TIME):
        raise ValueError("a sweep has one dimension of time: call it either 'step' or 'episode'")
    if experiment.reduction.time and names and names.isdisjoint(TIME):
        raise ValueError(
            "reduce='time' needs to know which axis is time: say so with "
            "measures=[tdl.Measure(name, dims='step'), ...]"
        )
    for name in set(TIME) & {dim.name for dim in experiment.dims}:
        raise ValueError(f"an axis cannot be called {name!r}, which analysis takes to be time")


def _check_lengths(axes: dict[str, dict[str, int]]) -> None:
    first: dict[str, tuple[str, int]] = {}
    for path, sizes in axes.items():
        for dim, size in sizes.items():
            other, length = first.setdefault(dim, (path, size))
            if length != size:
                raise ValueError(f"{dim!r} has length {length} in {other}, but {size} in {path}")
