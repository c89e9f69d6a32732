"""What a call to `sweep` asks for."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tdl.core import checks, memory
from tdl.loop.measures import Wanted
from tdl.sweeps.axes import Dimension, column
from tdl.sweeps.blocks import Numbers
from tdl.sweeps.design import Design
from tdl.sweeps.frame import Frame
from tdl.sweeps.reduce import Moments
from tdl.sweeps.variants import check_paths, variants
from tdl.sweeps.work import Work

STORED_SEED_BYTES = 64
"""What it takes to match one seed with those in a directory."""


class Request(NamedTuple):
    """The results wanted."""

    design: Design
    frame: Frame
    measures: Wanted
    keep_state: bool

    def works(self, dims: Sequence[Dimension], seeds: Numbers) -> list[Work]:
        """The work of each variant of a grid."""
        found = list(variants(self.design._replace(dims=dims)))
        return [
            Work(
                variant,
                seeds,
                self.frame.horizon,
                self.measures,
                self.keep_state,
            )
            for variant in found
        ]

    def checked_works(self, *, stored: bool) -> list[Work]:
        """The work of the whole request. Raises if it is at fault, or cannot fit in memory."""
        frame = self.frame
        if self.keep_state and frame.reduction.seed:
            raise ValueError("keep_state=True keeps every run, so it cannot reduce over seeds")
        if math.prod(frame.shape[:-1]) > 1000:
            # Splitting a large grid takes long, so first try the least that a measure could take.
            self._check_result(frame.horizon.rows * (4 if self.measures is None else 1), 0, stored)
        works = self.works(frame.dims, frame.seeds)
        check_paths(self.design, [work.variant for work in works])
        frame = self.with_findings(works).frame
        frame.check_names(list({name: None for work in works for name in work.variables}))
        largest = max(sum(work.footprint) for work in works)
        memory.require(largest, "one run", "record fewer rows, or give the agent less capacity")
        state = max(work.footprint.state + work.footprint.buffers for work in works)
        self._check_result(max(work.footprint.measures for work in works), state, stored)
        return works

    def with_findings(self, works: Sequence[Work]) -> "Request":
        findings = [work.variant.finding for work in works]
        return self._replace(frame=self.frame._replace(findings=findings))

    def _check_result(self, measures: int, state: int, stored: bool) -> None:
        """Raise unless the result fits, if one run's measures and state take so many bytes."""
        frame, reduction = self.frame, self.frame.reduction
        each = 1 + measures // (frame.horizon.rows if reduction.time else 1)
        each += state * self.keep_state
        if reduction.seed:  # Moments are float64.
            size = math.prod(frame.shape[:-1]) * each * 2 * len(Moments._fields)
        else:
            size = math.prod(frame.shape) * each + 8 * len(frame.seeds)
        size += 16 * frame.horizon.rows * (not reduction.time)
        if stored:  # Its file is built in memory too.
            size = 2 * size + STORED_SEED_BYTES * len(frame.seeds)
        ways = [f'reduce="{name}"' for name, done in reduction._asdict().items() if not done]
        ways += ["keep_state=False"] * self.keep_state + ["fewer measures=, settings or seeds"]
        what = f"the result of {math.prod(frame.shape):,} runs"
        memory.require(size, what, f"use {', or '.join(ways)}")


class Means(NamedTuple):
    """What to compute the results with. Unlike the request, it can change between resumes."""

    engine: str
    devices: Sequence[Any]
    hosts: int
    shard: tuple[int, int]
    block_runs: int | None
    checkpoint_seconds: float


def check_seeds(seeds: Any) -> Numbers:
    if isinstance(seeds, range) and seeds:
        for end in (seeds[0], seeds[-1]):
            checks.whole(0)("a seed", float(end))
        return seeds
    if np.ndim(seeds) == 0:
        return range(checks.count("seeds", seeds))
    values = checks.whole(0)("a seed", column("seeds", seeds))
    if len(np.unique(values)) < len(values):
        raise ValueError("seeds must be distinct: a repeated seed repeats its run exactly")
    return values


def check_devices(devices: Any) -> list[Any]:
    if devices is None:
        chosen = jax.default_device.value
        if chosen is None or isinstance(chosen, str):
            return jax.local_devices(backend=chosen)
        return [chosen]
    devices = list(devices) if np.iterable(devices) else [devices]
    local = (isinstance(d, jax.Device) and d.process_index == jax.process_index() for d in devices)
    if not devices or not all(local) or len({device.platform for device in devices}) > 1:
        raise ValueError(f"devices must be some of jax.local_devices(), of one kind, not {devices}")
    return devices


def check_shard(shard: Any) -> tuple[int, int]:
    """Job arrays count from 0 or from 1, so shard N of N is shard 0."""
    parts = [str(x) for x in shard] if isinstance(shard, tuple | list) else str(shard).split("/")
    if len(parts) == 2 and all(part.strip().isdecimal() for part in parts):
        index, count = map(int, parts)
        if count and index <= count:
            return index % count, count
    raise ValueError(f"shard must be I/N, with I from 0 to N - 1 or from 1 to N, not {shard!r}")
