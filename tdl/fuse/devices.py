"""What is known of the hardware without LLVM or CUDA."""

import functools
import os
from typing import Any


def platform(device: Any) -> str:
    """The kind of device. Tests replace this, to take an accelerator's path on a CPU."""
    return device.platform


def is_cuda(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def total_bytes(device: Any, assumed: int = 2**34) -> int:
    """What JAX may allocate on an accelerator, or `assumed` if its allocator does not say."""
    return (device.memory_stats() or {}).get("bytes_limit", assumed)


def free_bytes(device: Any, assumed: int = 2**33) -> int:
    return total_bytes(device, assumed) - (device.memory_stats() or {}).get("bytes_in_use", 0)


def cores() -> int:
    """The cores that this process may use, by its affinity and its container's CPU quota."""
    return _cores(affinity())


def affinity() -> frozenset[int] | None:
    return frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None


@functools.cache
def _cores(affinity: frozenset[int] | None) -> int:
    """Counted once for each affinity, since reading the quota takes as long as a short kernel."""
    import loky

    return loky.cpu_count()
