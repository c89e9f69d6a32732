"""An experiment's programs."""

from collections.abc import Iterable

from tdl.sweeps.grid.experiment import Experiment
from tdl.sweeps.grid.variants import variants
from tdl.sweeps.programs.agents import AgentProgram
from tdl.sweeps.programs.program import Program
from tdl.sweeps.programs.variables import Variables


def programs_of(experiment: Experiment) -> list[Program]:
    found = list(variants(experiment))  # Every axis is checked before anything is traced.
    return [AgentProgram(experiment, variant) for variant in found]


def variables_of(programs: Iterable[Program]) -> Variables:
    return {name: about for program in programs for name, about in program.variables.items()}
