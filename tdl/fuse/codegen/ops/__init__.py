"""The rule that emits each supported operation."""

from tdl.fuse.codegen.ops import control, products, reductions, sorting, updates, views
from tdl.fuse.ir.graph import DTYPES, Block, Op, Unsupported

RULES = {
    name: rule
    for family in (views, updates, reductions, products, sorting, control)
    for name, rule in family.RULES.items()
}


def check(main: Block) -> None:
    """Raise `Unsupported` unless every operation and type in the program has a rule."""
    problems = dict.fromkeys(filter(None, map(_problem, main.walk())))
    for var in main.args + [var for op in main.walk() for var in op.results]:
        if var.dtype not in DTYPES:
            problems[f"the type {var.dtype}"] = None
        if var.size >= 2**31:
            problems["arrays of 2**31 elements or more"] = None
    if problems:
        raise Unsupported(f"the fused engine does not support {', '.join(problems)}")


def _problem(op: Op) -> str | None:
    if op.name not in RULES:
        return f"the operation {op.name}"
    if op.name == "reduce_window" and reductions.cumulative_axis(op) is None:
        return "the operation reduce_window, other than for a cumulative sum or the like"
    if op.attrs.get("feature_group_count", 1) * op.attrs.get("batch_group_count", 1) > 1:
        return "the operation convolution in groups"
    if op.name == "scatter" and len(op.results) > 1:
        return "the operation scatter into several arrays at once"
    if op.name == "bitcast_convert" and op.result.shape != op.operands[0].shape:
        return "the operation bitcast_convert between types of different widths"
    if op.name in ("reduce", "scatter", "sort") and any(
        x.shape or inner.regions
        for inner in op.regions[0].ops
        for x in inner.operands + inner.results
    ):
        return f"the operation {op.name} with arrays or control flow in its function"
    return None
