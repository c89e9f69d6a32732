"""Loops whose pass over their large arrays can wait, and so serve two iterations at once.

Weights and a trace over sparse features are the usual case. An iteration reads and writes a few of
their elements, and then recomputes them all. Memory bounds that pass, so two iterations' arithmetic
takes no longer than one's. In between, the few elements that are wanted are computed on their own.
"""

from typing import NamedTuple

from tdl.fuse.codegen.elementwise import OPERATIONS
from tdl.fuse.ir.graph import Block, Op, Var

MOST_UPDATES = 32
"""Elements that an iteration writes. Each is compared with every later position that is read."""
MOST_COST = 8
"""For each array, in additions. Beyond this, arithmetic bounds the pass."""
LEAST_SIZE = 16
TOUCH_IN_STEP, TOUCH_APART = 4, 32
"""What touching one element costs, in elements of a pass: for lanes that share it, and else."""


class Deferral(NamedTuple):
    values: set[Var]  # the large arrays that the loop carries, and all of their later forms
    size: int  # of the largest
    touches: list[int]  # how many elements each sparse read or write takes

    def pays(self, *, in_step: bool) -> bool:
        """What is touched in between takes a second read, and what is written must be mended."""
        touch = TOUCH_IN_STEP if in_step else TOUCH_APART
        return self.size >= touch * max(sum(self.touches), 1)


def of(loop: Op) -> Deferral | None:
    """None, unless the loop only recomputes its large arrays and touches a few elements."""
    test, body = loop.regions
    makers = {op.result: op for op in body.ops}

    def is_recomputed(var: Var) -> bool:
        op = makers.get(var)
        if op and op.name in ("reshape", "scatter"):
            return is_recomputed(op.operands[0])
        return bool(op and op.name in OPERATIONS)

    carried = [i for i, x in enumerate(body.results) if x.size >= LEAST_SIZE and is_recomputed(x)]
    if not carried or loop.attrs.get("short"):
        return None
    size = max(body.args[i].size for i in carried)
    carried = [i for i in carried if 4 * body.args[i].size >= size]
    found = Deferral({block.args[i] for block in (test, body) for i in carried}, size, [])
    cost = updates = 0
    for op in body.ops:
        if found.values.isdisjoint(op.inputs()):
            continue
        if op.name in OPERATIONS or op.name == "reshape":
            cost += OPERATIONS[op.name].cost if op.name in OPERATIONS else 0
        elif _is_sparse_write(op, found.values):
            updates += op.operands[2].size
            found.touches.append(op.operands[2].size)
        elif _reads_sparsely(op, found):
            continue
        else:
            return None
        found.values.add(op.result)
    fits = cost <= MOST_COST * len(carried) and updates <= MOST_UPDATES
    return found if fits and _only_reads_sparsely(test, found) else None


def _is_sparse_write(op: Op, values: set[Var]) -> bool:
    return op.name == "scatter" and values.isdisjoint(op.operands[1:]) and not op.captured()


def _reads_sparsely(op: Op, found: Deferral) -> bool:
    if op.name == "case":  # What a branch touches is not counted, since most are rarely taken.
        inside = found._replace(touches=[])
        return all(_only_reads_sparsely(branch, inside) for branch in op.regions)
    if op.name not in ("gather", "dynamic_slice", "slice"):
        return False
    found.touches.append(op.result.size)
    return found.values.isdisjoint(op.operands[1:]) and 4 * op.result.size <= found.size


def _only_reads_sparsely(block: Block, found: Deferral) -> bool:
    users = (op for op in block.ops if not found.values.isdisjoint(op.inputs()))
    return found.values.isdisjoint(block.results) and all(_reads_sparsely(x, found) for x in users)
