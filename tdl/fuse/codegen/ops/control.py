"""Loops and branches. Each value that crosses one has a home: a cell that all paths write to."""

import contextlib
from collections.abc import Iterator, Sequence

from tdl.fuse.codegen import arrays
from tdl.fuse.codegen.arrays import SMALL, Array, Reader
from tdl.fuse.codegen.builder import Builder, Value, constant
from tdl.fuse.codegen.emitter import Emitter, Rule
from tdl.fuse.codegen.gpu.builder import GpuBuilder
from tdl.fuse.codegen.index import Index
from tdl.fuse.codegen.memory import Buffer
from tdl.fuse.ir import deferral
from tdl.fuse.ir.graph import Block, Op, Var


def while_loop(e: Emitter, op: Op) -> list[Array]:
    body, captured = op.regions[1], op.captured()
    for var in captured:
        e.cheap(var, 1)  # Once here, rather than in each iteration.
    consumed = {var for var in op.operands if var in e.dying and var not in captured}
    cells = _cells(e, body.args, [e[var] for var in op.operands], consumed)
    _fill(e, cells, [e[var] for var in op.operands])
    outer = e.frames[-1]
    for var in consumed:
        del outer[var]
    known = {var: outer[var] for var in captured}
    long = not op.attrs.get("short")  # LLVM may unroll a short loop, if it can see its count.
    deferred = _worth_deferring(e, op)
    e.deferred |= deferred
    with e.b.forever() as end:
        if long:
            e.poll()
            _hide_counters(e.b, cells, body)
        state, again = _contents(e, cells, body.args), e.b.label()
        condition = _test(e, op, known, state)
        with _where(e.b, e.b.uniform(condition) if long else condition, end):
            state = e.block(body, known | dict(zip(body.args, state, strict=True)))
            if deferred:
                state = _second_iteration(e, op, known, cells, state, again)
            _fill(e, cells, state)
        if deferred:
            e.b.jump(again)
            e.b.begin(again)
    e.deferred -= deferred
    return _contents(e, cells, op.results)


def _test(e: Emitter, loop: Op, known: dict[Var, Array], state: Sequence[Array]) -> Value:
    test, body = loop.regions
    e.frames.append(dict(zip(body.args, state, strict=True)))  # The test must leave it intact.
    (go_on,) = e.block(test, known | dict(zip(test.args, state, strict=True)))
    e.frames.pop()
    return Reader(e.b).scalar(go_on)


def _worth_deferring(e: Emitter, loop: Op) -> set[Var]:
    if isinstance(e.b, GpuBuilder) or not (found := deferral.of(loop)):
        return set()
    in_step = not e.layout.divergent and all(e.lanes(x) > 1 for x in found.values)
    return found.values if found.pays(in_step=in_step) else set()


def _second_iteration(
    e: Emitter,
    loop: Op,
    known: dict[Var, Array],
    cells: Sequence[Buffer],
    state: list[Array],
    otherwise: str,
) -> list[Array]:
    """The state one iteration later. If any lane stops first, store this one and jump."""
    b, body = e.b, loop.regions[1]
    late = [i for i, arg in enumerate(body.args) if arg in e.deferred]
    early = [i for i in range(len(cells)) if i not in late]
    if any(cells[i] in state[k].reads for i in early for k in late):
        return state

    def fill(places: list[int]) -> None:
        _fill(e, [cells[i] for i in places], [state[i] for i in places])

    fill(early)
    stored = _contents(e, cells, body.args)
    state = [state[i] if i in late else x for i, x in enumerate(stored)]
    stops, onward = b.binary("xor", _test(e, loop, known, state), constant("i1", 1)), b.label()
    b.leave_unless(b.any(b.narrowed(stops)), onward)
    fill(late)
    b.jump(otherwise)
    b.begin(onward)
    return e.block(body, known | dict(zip(body.args, state, strict=True)))


def case(e: Emitter, op: Op) -> list[Array]:
    """The first branch's results choose the cells. An index out of range takes the last branch."""
    b, outer = e.b, e.frames[-1]
    index, captured = Reader(b).scalar(e[op.operands[0]]), op.captured()
    for var in captured:
        if var in e.dying and e[var].cost and var not in e.deferred:
            e.stored(var)  # So that a branch which leaves it alone has nothing to do.
    known = {var: outer[var] for var in captured}
    for var in e.dying.intersection(captured):
        # If lanes part ways, several branches run, and only a mask keeps them from each other.
        if index.width == 1 or all(buffer.lanes > 1 for buffer in known[var].reads):
            del outer[var]
    index = b.intrinsic("umin", index, constant("i32", len(op.regions) - 1))
    cells: list[Buffer] = []
    for i, branch in enumerate(op.regions):
        end = b.label()
        with _where(b, b.uniform(b.binary("icmp eq", index, constant("i32", i))), end):
            results = e.block(branch, known)
            cells = cells or _cells(e, op.results, results, None)
            _fill(e, cells, results)
        b.jump(end)
        b.begin(end)
    return _contents(e, cells, op.results)


@contextlib.contextmanager
def _where(b: Builder, condition: Value, otherwise: str) -> Iterator[None]:
    """Code for the lanes in which `condition` holds. If there are none, jump to `otherwise`."""
    if condition.width == 1:
        b.leave_unless(condition, otherwise)
        yield
    else:
        with b.masked(condition) as mask:
            b.leave_unless(b.any(mask), otherwise)
            yield


def _hide_counters(b: Builder, cells: Sequence[Buffer], body: Block) -> None:
    """In a loop that computes a hash, any whole number may be its counter."""
    if any(op.name == "xor" for op in body.ops):
        for cell in cells:
            if cell.size == cell.lanes == 1 and cell.dtype in ("i32", "ui32"):
                cell.store(b, Index(), b.opaque(cell.load(b, Index())))


def _cells(
    e: Emitter, variables: Sequence[Var], values: Sequence[Array], consumed: set[Var] | None
) -> list[Buffer]:
    """A cell for each variable: if possible, a buffer that its first value is computed from.

    Only `consumed` variables may still read it. Others are moved, except from within a branch
    (None), where no other branch would see the move.
    """
    options = [
        e.candidates(x, var) * (var.size > SMALL) for var, x in zip(variables, values, strict=True)
    ]
    cells: dict[int, Buffer] = {}
    for i in sorted(range(len(values)), key=lambda i: (not values[i].buffer, len(options[i]))):
        var = variables[i]
        free = (
            buffer
            for buffer in options[i]
            if buffer not in cells.values()
            and (
                e.is_unread(buffer) if consumed is None else e.vacate(buffer, consumed, evict=True)
            )
        )
        place = e.memory.private if var.size <= SMALL else e.memory.allocate
        cells[i] = next(free, None) or place(var.dtype, var.size, e.lanes(var))
    return [cells[i] for i in range(len(values))]


def _fill(e: Emitter, cells: Sequence[Buffer], values: Sequence[Array]) -> None:
    pairs = list(zip(cells, values, strict=True))
    for cell, x in pairs:
        if x.size <= SMALL:
            for i, value in enumerate(Reader(e.b).all(x)):
                cell.store(e.b, Index(i), value)
    e.assign([(cell, x) for cell, x in pairs if x.size > SMALL])


def _contents(e: Emitter, cells: Sequence[Buffer], variables: Sequence[Var]) -> list[Array]:
    xs = [arrays.in_buffer(var.shape, cell) for cell, var in zip(cells, variables, strict=True)]
    return [e.in_registers(x) if x.size <= SMALL else x for x in xs]


RULES: dict[str, Rule] = {"case": case, "while": while_loop}
