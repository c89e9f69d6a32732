"""The rule that emits each supported operation."""

import re

from tdl.fuse.codegen import elementwise, lapack
from tdl.fuse.codegen.ops import (
    control,
    linalg,
    products,
    reductions,
    sorting,
    updates,
    views,
    windows,
)
from tdl.fuse.ir.graph import DTYPES, Block, Op, Unsupported

RULES = {
    name: rule
    for family in (views, updates, reductions, windows, products, linalg, sorting, control)
    for name, rule in family.RULES.items()
}
_KINDS = {"bf": "bfloat", "f": "float", "i": "int", "ui": "uint"}


def check(main: Block) -> None:
    """Raise `Unsupported` unless every operation and type in the program has a rule."""
    problems = dict.fromkeys(filter(None, map(_problem, main.walk())))
    for var in main.args + [var for op in main.walk() for var in op.results]:
        if var.dtype not in DTYPES:
            name = re.sub(r"^(bf|f|i|ui)(?=\d)", lambda kind: _KINDS[kind[0]], var.dtype)
            problems[f"the type {name}"] = None
        if var.size >= 2**31:
            problems["arrays of 2**31 elements or more"] = None
    if problems:
        raise Unsupported(f"the fused engine does not support {', '.join(problems)}")


def _problem(op: Op) -> str | None:
    name = op.origin or op.name
    if op.name not in RULES:
        return name
    if op.name == "lapack" and op.attrs["routine"][1:] not in lapack.ROUTINES:
        return name
    if op.name in elementwise.OPERATIONS and not elementwise.operation(op):
        return f"{name} of complex numbers"
    if op.name == "scatter" and len(op.results) > 1:
        return f"{name} into several arrays at once"
    if op.name == "select_and_scatter" and any(op.attrs.get("padding", ())):
        return f"{name} with padding"
    if op.name == "bitcast_convert" and op.result.shape != op.operands[0].shape:
        return f"{name} between types of different widths"
    if op.name not in control.RULES and any(
        x.shape or inner.regions
        for region in op.regions
        for inner in region.ops
        for x in inner.operands + inner.results
    ):
        return f"{name} with arrays or control flow in its function"
    return None
