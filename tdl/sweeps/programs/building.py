"""An experiment's programs."""

from collections.abc import Iterable

from tdl.sweeps.grid.call import Call
from tdl.sweeps.grid.experiment import Experiment
from tdl.sweeps.grid.variants import variants
from tdl.sweeps.programs import outputs
from tdl.sweeps.programs.agents import AgentProgram
from tdl.sweeps.programs.functions import FunctionProgram, check_outputs, jitted_function
from tdl.sweeps.programs.program import Program
from tdl.sweeps.programs.variables import Variables


def programs_of(experiment: Experiment) -> list[Program]:
    found = list(variants(experiment))  # Every axis is checked before anything is traced.
    kind = FunctionProgram if isinstance(experiment.setup.agent, Call) else AgentProgram
    return [kind(experiment, variant) for variant in found]


def with_curves(experiment: Experiment) -> Experiment:
    """A function's experiment, once its outputs have shown which axis is time, and are checked."""
    found = list(variants(experiment))
    recorded = [jitted_function(experiment, variant).recorded for variant in found]
    measures = dict(outputs.measures_of(experiment.measures) or ())
    experiment = experiment._replace(curves=outputs.curves(recorded, measures))
    check_outputs(experiment, [FunctionProgram(experiment, variant) for variant in found])
    return experiment


def variables_of(programs: Iterable[Program]) -> Variables:
    return {name: about for program in programs for name, about in program.variables.items()}
