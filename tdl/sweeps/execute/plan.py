"""How a program's runs are computed: the engine, the blocks and the layout.

The results' bits depend on the plan alone. A stored one is reused, whatever the machine's cores,
devices and memory: those then decide only how many blocks run at once.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tdl import fuse
from tdl.fuse import choice, devices
from tdl.fuse.devices import cores
from tdl.sweeps.execute import threads, vetting
from tdl.sweeps.execute.blocks import even_shape
from tdl.sweeps.execute.chunks import Chunk, Files
from tdl.sweeps.execute.engines import Engine
from tdl.sweeps.execute.fused_engine import Fused
from tdl.sweeps.execute.options import Options
from tdl.sweeps.execute.xla_engine import XLA
from tdl.sweeps.grid.ranges import Numbers
from tdl.sweeps.programs.program import Program

STORED_CHUNKS = 32
"""A kernel's one piece is lost if it is stopped, so a stored variant has about this many."""
LEAST_BATCH = 32
"""With fewer small runs in a batch than this, XLA spends its time on the steps' overhead."""
GPU_BATCH = 2**16
"""With fewer runs than this, a GPU may take as long for a block as for the whole."""


class Plan(NamedTuple):
    program: Program
    engine: str
    reason: str  # why "auto" took XLA
    block: Sequence[int]
    platform: str
    layout: Sequence[int] | None  # of the fused engine, on that platform
    places: Sequence[Numbers] = ()  # in the results, for each row of each dimension; −1 for none
    files: Files | None = None
    maps: dict[Any, Any] | None = None  # what its engines share

    def record(self) -> dict[str, Any]:
        """What a store keeps of it."""
        names = "engine", "reason", "block", "platform", "layout"
        return {name: getattr(self, name) for name in names}

    def on(self, device: Any, *compiling: Any) -> Engine:
        """An engine that follows the plan on this device."""
        given: Any = self.program.jitted, len(self.block), device, *compiling
        if self.engine == "xla":
            return XLA(*given)
        fits = self.layout and self.platform == devices.platform(device)
        layout = fuse.Layout._make(self.layout or ()) if fits else None
        long = self.program.is_long or (
            devices.platform(device) != "cpu" and vetting.is_long(self.program)
        )
        return Fused(*given, layout=layout, long=long, maps=self.maps)


def make(program: Program, options: Options, waiting: Callable[[], None], *, stored: bool) -> Plan:
    """A new plan. `waiting` is called now and then while its kernel compiles or is tried."""
    kind, auto = devices.platform(options.devices[0]), options.engine == "auto"

    def cut(engine: str, reason: str = "") -> Plan:
        return _cut(
            Plan(program, engine, reason, program.shape, kind, None, maps={}), options, stored
        )

    if options.engine == "xla":
        reason = ""
    elif auto and not (program.jitted.pauses or program.jitted.has_loop):
        reason = choice.NO_LOOP
    else:
        if not (reason := _unsupported(program, options, waiting)):
            reason = _compile(plan := cut("fused"), options, waiting, if_faster=auto)
        if auto and kind != "cpu":
            reason = reason or _trial(plan, options, waiting, race=True)
            # In a stored sweep, the first host to finish planning decides for all.
            reason = _of_any_host(reason) if options.hosts > 1 and not stored else reason
        if not reason:
            return plan
    program.jitted.check()  # A misfit agent shows now, before another variant has run.
    return cut("xla", reason)


def resume(
    program: Program, record: Mapping[str, Any], options: Options, *, finished: bool = False
) -> Plan:
    """A stored plan, on XLA if this machine cannot make its kernel or has not proved it."""
    plan = Plan(program, **record, maps={})
    if plan.engine == "xla":
        return plan
    chosen = plan.platform == devices.platform(options.devices[0])
    reason = _unsupported(program, options, lambda: None, chosen=chosen, finished=finished)
    if not (reason or finished):
        reason = _compile(plan, options, lambda: None, if_faster=False)
    if not (reason or finished) and options.engine == "auto":
        # The choice stands whichever is faster here, but not if this GPU gives other results.
        reason = _trial(plan, options, lambda: None, race=False)
    return plan._replace(engine="xla", reason=reason) if reason else plan


def _unsupported(
    program: Program,
    options: Options,
    waiting: Callable[[], None],
    *,
    chosen: bool = False,
    finished: bool = False,
) -> str:
    """Why "auto" must take XLA, if that is known before compiling. "fused" raises instead.

    `chosen` says that a stored plan has a kernel for this kind of device.
    """
    try:
        fuse.target(options.devices[0])
    except fuse.Unsupported as error:
        return _fall_back(error, options.engine)
    if options.engine != "auto":
        return ""
    if program.jitted.unsupported or not _is_gpu(options):
        return program.jitted.unsupported
    # A finished run is repeated only to be compared with its results, which vouch for the kernel.
    may_check = not finished and (chosen or vetting.is_worth_a_check(program))
    fault = vetting.fault(options.devices, waiting, may_check=may_check)
    return ("" if chosen else vetting.UNCHECKED) if fault is None else fault


def _is_gpu(options: Options) -> bool:
    return fuse.target(options.devices[0]).platform == "cuda"


def _compile(plan: Plan, options: Options, waiting: Callable[[], None], *, if_faster: bool) -> str:
    """Compile a plan's kernel, or return why "auto" takes XLA."""
    engine, inputs = plan.on(options.devices[0]), plan.program.inputs(plan.block)
    assert isinstance(engine, Fused)
    try:
        whole = engine.whole(inputs)
        varying = tuple(math.prod(extent) > 1 for extent in whole.extents)
        runs = math.prod(plan.program.shape)
        slower = fuse.slower_than_xla(whole.program, runs, varying, on_cpu=engine.on_cpu)
        if if_faster and slower:
            return slower
    except Exception as error:
        return _fall_back(error, options.engine)
    if whole.is_compiled:
        return ""

    def attempt() -> str:
        try:
            whole.compile()
        except Exception as error:
            return _fall_back(error, options.engine)
        return ""

    (reason,) = threads.in_order([attempt], 1, threading.Event(), waiting)
    return reason


def _trial(plan: Plan, options: Options, waiting: Callable[[], None], *, race: bool) -> str:
    """Why a long sweep must not use this plan's kernel on a GPU, or else ""."""
    device = options.devices[0]
    if not (_is_gpu(options) and vetting.is_long(plan.program)):
        return ""
    from tdl.sweeps.execute.vetting import trial

    if plan.platform != devices.platform(device):  # Its blocks are computed in parts that fit.
        plan = _cut(plan._replace(platform=devices.platform(device), layout=None), options, True)
    xla = _cut(plan._replace(engine="xla"), options, False)
    kernel, reference = [(x.on(device), x.program.inputs(x.block)) for x in (plan, xla)]
    return trial.objection(kernel, reference, waiting, race=race)


def _of_any_host(reason: str) -> str:
    """Their blocks must have one shape, so hosts take the kernel only if all of them would."""
    from tdl.sweeps.execute import hosts

    chunks = hosts.exchange(Chunk({}, [("reason", reason)]))
    return max(text for chunk in chunks if chunk for _, text in chunk.notes)


def _fall_back(error: Exception, wanted: str) -> str:
    if wanted == "fused":
        raise error
    return fuse.reason(error)


def _cut(plan: Plan, options: Options, stored: bool) -> Plan:
    """The plan, with its blocks' shape and their layout."""
    program, engine = plan.program, plan.on(options.devices[0])
    runs, run, layout = math.prod(program.shape), program.jitted.footprint, None

    def shape(most: int) -> tuple[int, ...]:
        return even_shape(program.shape, most, program.most_seeds)

    shares = options.shard[1] * options.hosts * (1 if engine.on_cpu else len(options.devices))
    most = min(engine.most_runs(run, program.experiment.keep_state), max(runs // shares, 1))
    if isinstance(engine, XLA) and engine.on_cpu and runs * run.state > 2**20:
        most = min(most, -(-runs // 2))  # Big enough that a second core pays.
    if isinstance(engine, XLA) and engine.on_cpu and not program.jitted.pauses:
        # Only the end of a block shows as progress, or can be stored.
        most = min(most, max(runs // STORED_CHUNKS, min(LEAST_BATCH, -(-runs // cores()))))
    if stored and isinstance(engine, Fused) and engine.on_cpu:
        # The layout is that of a sweep with no storage, and a block has enough to fill it.
        settings = runs // program.shape[-1]
        ample = max(settings, 64 * cores())
        layout = _layout(engine, program.inputs(shape(min(most, ample))))
        most = min(most, max(runs // STORED_CHUNKS, ample if layout.divergent else settings))
        if not program.jitted.pauses:
            most = min(most, max(runs // STORED_CHUNKS, layout.lanes * cores()))
    if stored and not engine.on_cpu and not program.jitted.pauses:
        # Only the end of a block can be stored.
        most = min(most, max(runs // STORED_CHUNKS, GPU_BATCH))
    if isinstance(engine, Fused) and program.jitted.pauses and engine.takes_pieces(stored):
        most = min(most, engine.room() // sum(run))
    block = shape(min(most, options.block_runs or most))
    if isinstance(engine, Fused) and math.prod(block) < runs + stored:
        layout = layout or _layout(engine, program.inputs(block))
    return plan._replace(block=block, layout=layout)


def _layout(engine: Fused, inputs: Any) -> fuse.Layout:
    with contextlib.suppress(Exception):  # Compiling fails in the same way, and says why.
        return engine.whole(inputs).layout
    return fuse.Layout()
