"""Where the outputs of a traced function come from."""

from collections.abc import Sequence
from typing import Any


def dependent(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    """For each output, whether it may depend on one of the marked inputs."""
    reached = {id(var) for var, marked in zip(jaxpr.invars, inputs, strict=True) if marked}
    for equation in jaxpr.eqns:
        if any(id(var) in reached for var in equation.invars):
            reached.update(map(id, equation.outvars))
    return [id(var) in reached for var in jaxpr.outvars]


def copied(jaxpr: Any, inputs: Sequence[int | None]) -> list[int | None]:
    """For each output, the label of the input that it always equals, or None."""
    labels = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
    for equation in jaxpr.eqns:
        operands = [labels.get(id(var)) for var in equation.invars]
        match equation.primitive.name:
            case "copy" | "convert_element_type":
                choices = [operands]
            case "select_n":
                choices = [[label] for label in operands[1:]]
            case "cond":
                choices = [copied(x.jaxpr, operands[1:]) for x in equation.params["branches"]]
            case "jit" | "pjit":
                choices = [copied(equation.params["jaxpr"].jaxpr, operands)]
            case _:
                continue
        for var, first, *others in zip(equation.outvars, *choices, strict=True):
            labels[id(var)] = first if all(other == first for other in others) else None
    return [labels.get(id(var)) for var in jaxpr.outvars]
