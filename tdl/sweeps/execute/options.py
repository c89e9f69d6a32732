"""What to compute an experiment with. Unlike the experiment, it can change between resumes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tdl import fuse
from tdl.core import checks


class Options(NamedTuple):
    engine: str
    devices: Sequence[Any]
    hosts: int
    shard: tuple[int, int]
    block_runs: int | None
    checkpoint_seconds: float

    @classmethod
    def of(
        cls, engine: str, devices: Any, shard: Any, block_runs: Any, checkpoint_seconds: float = 60
    ) -> "Options":
        """Check a user's arguments."""
        return cls(
            engine=checks.one_of(*fuse.ENGINES)("engine", engine),
            devices=check_devices(devices),
            hosts=jax.process_count() if devices is None else 1,
            shard=(0, 1) if shard is None else check_shard(shard),
            block_runs=checks.optional(checks.count)("block_runs", block_runs),
            checkpoint_seconds=checks.non_negative("checkpoint_seconds", checkpoint_seconds),
        )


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
