"""How a variant's runs are computed: the engine, the blocks and the layout.

The results' bits depend on the plan alone. A stored one is reused, whatever the machine's cores,
devices and memory: those then decide only how many blocks run at once.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tdl import fuse
from tdl.fuse.targets.cpu import cores
from tdl.sweeps import engines
from tdl.sweeps.blocks import Numbers
from tdl.sweeps.engines import Engine, Fused
from tdl.sweeps.request import Means
from tdl.sweeps.work import Work

if TYPE_CHECKING:
    from tdl.sweeps.directory import Chunks

STORED_CHUNKS = 32
"""A kernel's one piece is lost if it is stopped, so a stored variant has about this many."""
LONG_STEPS, LONG_EPISODES = 2**22, 2**15
"""Runs from this length on are known to need checkpoints. Shorter ones may prove to."""


class Plan(NamedTuple):
    engine: str
    reason: str  # why "auto" took XLA
    block: Sequence[int]
    platform: str
    layout: Sequence[int] | None  # of the fused engine, on that platform


class Part(NamedTuple):
    """A variant's work, with its plan."""

    work: Work
    plan: Plan
    places: Sequence[Numbers]  # in the results, for each row of each dimension; −1 for none
    chunks: "Chunks | None" = None


def make(work: Work, means: Means, *, stored: bool) -> Plan:
    device = means.devices[0]
    kind, reason = engines.select(means.engine, work.program, device, by_size=True)
    if kind is engines.XLA:  # A misfit agent shows now, before another variant has run.
        work.program.check()
    engine, runs = kind(work.program, work.rank, device), math.prod(work.shape)
    pieces = means.shard[1] * means.hosts * (1 if engine.on_cpu else len(means.devices))
    most = min(engine.most_runs(work.footprint), max(runs // pieces, 1))
    if kind is engines.XLA and engine.on_cpu and runs * work.footprint.state > 2**20:
        most = min(most, -(-runs // 2))  # Big enough that a second core pays.
    if stored and isinstance(engine, Fused):
        if engine.on_cpu:
            # The layout is that of a sweep with no storage, and a block has enough to fill it.
            ample = max(runs // work.shape[-1], 64 * cores())
            ample = ample if _layout(engine, work, min(most, ample)).divergent else 1
            most = min(most, max(runs // STORED_CHUNKS, runs // work.shape[-1], ample))
        if is_long(work):
            most = min(most, engine.room() // sum(work.footprint))
    most = min(most, means.block_runs or most)
    block, layout = work.block_shape(most), None
    if isinstance(engine, Fused) and math.prod(block) < runs + stored:
        layout = _layout(engine, work, most)
    return Plan(engine.name, reason, block, device.platform, layout)


def _layout(engine: Fused, work: Work, most: int) -> fuse.Layout:
    """The layout for blocks of up to `most` runs. An engine keeps its first."""
    block = work.block_shape(most)
    return engine.whole(work.job(tuple(map(slice, block)), block)).layout


def engines_for(part: Part, means: Means) -> Sequence[Engine]:
    """An engine for each device, following the plan."""
    work, plan = part.work, part.plan
    if plan.engine == "xla":
        return [engines.XLA(work.program, work.rank, d) for d in means.devices]
    platform = means.devices[0].platform
    # JAX's CPU devices are one processor, all of which a kernel uses.
    devices = means.devices[:1] if platform == "cpu" else means.devices
    fused = [Fused(work.program, work.rank, device) for device in devices]
    for engine in fused:
        engine.long = is_long(work)
        if plan.layout and plan.platform == platform:
            engine.layout = fuse.Layout._make(plan.layout)
    return fused


def is_long(work: Work) -> bool:
    horizon = work.horizon
    return (horizon.steps or 0) >= LONG_STEPS or (horizon.episodes or 0) >= LONG_EPISODES
