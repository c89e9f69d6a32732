"""Stage 3: order the operations, and find the values that more than one loop would compute."""

import math
from collections import defaultdict
from collections.abc import Hashable

from tdl.fuse.codegen.elementwise import OPERATIONS
from tdl.fuse.ir.graph import Block, Op, Var

SHORT_LOOP = 16


def read_before_overwriting(block: Block) -> None:
    """Move each use of an array ahead of its update, so that the update can happen in place."""
    inputs = {op: op.inputs() for op in block.ops}
    for op in list(block.ops):
        if not (targets := {var for var in _overwritten(op) if var.size > 1}):
            continue
        place = block.ops.index(op)
        later, tainted, free = block.ops[place + 1 :], set(op.results), []
        for other in later:
            if tainted.isdisjoint(inputs[other]):
                free.append(other)
            else:
                tainted.update(other.results)
        needed: set[Var] = set()
        early = set()
        for other in reversed(free):
            if not (targets.isdisjoint(inputs[other]) and needed.isdisjoint(other.results)):
                early.add(other)
                needed.update(inputs[other])
        if early:
            first, last = [x for x in later if x in early], [x for x in later if x not in early]
            block.ops[place:] = [*first, op, *last]


def shared_values(block: Block, *, outermost: bool) -> set[Var]:
    """The values whose elements are wanted by more than one loop, or twice by one.

    Elementwise operations take no loop of their own. They run inside that of whatever uses them,
    so many uses along one chain, as in a hash function, still count as one. Were any other
    value left to be computed at each use, a chain of them would double the code at each link.
    """
    loops: dict[Var, set[Hashable]] = defaultdict(set)
    for i, var in enumerate(block.results):
        # Inner results of one shape are written together.
        loops[var].add(i if outermost else var.shape)
    shared: set[Var] = set()
    for op in reversed(block.ops):
        shared.update(var for var in op.results if len(loops[var]) > 1)
        fuses = (op.name in OPERATIONS or op.name == "reshape") and op.result not in shared
        for i, var in enumerate(op.inputs()):
            loops[var] |= loops[op.result] if fuses else {(op, i)}
    return shared


def mark_short_loops(main: Block) -> None:
    """Mark the loops that count from 0 to a small constant. They need no check for a stop."""
    numbers = {op.result: op.attrs["value"] for op in main.walk() if op.name == "constant"}
    makers = {op.result: op for op in main.walk()}
    for loop in (op for op in main.walk() if op.name == "while"):
        test, body = loop.regions
        check = makers.get(test.results[0])
        if check and check.attrs.get("comparison_direction") == "LT":
            counter, bound = check.operands
            if counter in test.args and numbers.get(bound, math.inf) <= SHORT_LOOP:
                i = test.args.index(counter)
                step = makers.get(body.results[i])
                if step and step.name == "add" and step.operands[0] is body.args[i]:
                    counts = numbers.get(loop.operands[i]), numbers.get(step.operands[1])
                    loop.attrs["short"] = counts == (0, 1)


def _overwritten(op: Op) -> list[Var]:
    match op.name:
        case "scatter" | "dynamic_update_slice":
            return op.operands[: len(op.results)]
        case "while":
            return op.operands
        case "case":
            return op.captured()
    return []
