"""What would keep a result from being built, found before anything is compiled."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from tdl.core import memory
from tdl.fuse import devices as hardware
from tdl.sweeps.execute.reduce import SeedSums
from tdl.sweeps.grid.experiment import Experiment
from tdl.sweeps.grid.paths import OWN
from tdl.sweeps.programs.program import Program
from tdl.sweeps.programs.states import STATE
from tdl.sweeps.results.coordinates import time_of

STORED_SEED_BYTES = 64
"""What it takes to match one seed with those in a directory."""


def check(
    experiment: Experiment, programs: Sequence[Program], devices: Sequence[Any], *, stored: bool
) -> None:
    """Raise if names clash, if one run cannot fit on a device, or the result on the host."""
    _check_names(experiment, programs)
    runs = [program.jitted.footprint for program in programs]
    largest = max(map(sum, runs))
    way_out = "record fewer rows, or give the agent less capacity"
    _check_run(largest, devices, way_out if experiment.horizon else "use smaller arrays")
    state = max(run.state + run.buffers for run in runs)
    check_size(experiment, max(x.result_bytes for x in programs), state, stored=stored)


def check_size(experiment: Experiment, measures: int, state: int, *, stored: bool) -> None:
    """Raise unless the result fits, if one run's measures and state take so many bytes in it."""
    shape, reduction = experiment.shape, experiment.reduction
    rows = experiment.horizon.rows if experiment.horizon else 1
    each = 1 + measures + state * experiment.keep_state
    if reduction.seed:  # The sums are float64.
        size = math.prod(shape[:-1]) * each * 2 * len(SeedSums._fields)
    else:
        size = math.prod(shape) * each + 8 * shape[-1]
    size += 16 * rows * (not reduction.time)
    if stored:  # Its file is built in memory too.
        size = 2 * size + STORED_SEED_BYTES * shape[-1]
    ways = [f'reduce="{name}"' for name, done in reduction._asdict().items() if not done]
    ways += ["keep_state=False"] * experiment.keep_state + ["fewer measures=, settings or seeds"]
    memory.require(size, f"the result of {math.prod(shape):,} runs", f"use {', or '.join(ways)}")


def _check_run(size: int, devices: Sequence[Any], way_out: str) -> None:
    if hardware.platform(devices[0]) == "cpu":
        memory.require(size, "one run", way_out)
        return
    for device in devices:
        if size > (free := hardware.free_bytes(device, assumed=sys.maxsize)):
            raise ValueError(
                f"one run needs {memory.text(size)} of memory, and {memory.text(free)} is free on "
                f"{device}: {way_out}"
            )


def _check_names(experiment: Experiment, programs: Sequence[Program]) -> None:
    """Raise unless the dataset's coordinates and variables all have names of their own."""
    measures = list({name: None for program in programs for name in program.variables})
    names = ["seed", "diverged", "finished", STATE, *measures]
    if experiment.horizon:
        names.append(time_of(experiment.horizon))
    names += {dim: None for x in programs for axes in x.axes.values() for dim in axes}
    if experiment.reduction.seed:
        names += ["runs", *(f"{name}_stderr" for name in measures)]
    for dim in experiment.dims:
        names += dict.fromkeys([dim.name, *dim.columns])
    # One agent may list a path that another ties.
    own = [path for dim in experiment.dims for row in dim.columns.get(OWN, ()) for path in row]
    names += dict.fromkeys([*own, *(path for x in programs for path in x.variant.tied)])
    names += ["agent"] * (OWN in names)
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{twice[0]!r} names two of the axes, measures and results: rename one")
