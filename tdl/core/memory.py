"""How much memory there is to use."""

import math
from pathlib import Path

SMALL = 2**26
"""A need below this many bytes is met without asking."""
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available() -> int:
    """The bytes that this process can still take, within its own limits and its container's."""
    import psutil

    process = psutil.Process()
    used = process.memory_info()
    room = [psutil.virtual_memory().available, _group_limit() - used.rss]
    if hasattr(process, "rlimit"):  # `ulimit -v` and `ulimit -d`, where the system enforces them.
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - taken)
    return int(max(0, min(room)))


def how_many_fit(size: int, wanted: int) -> int:
    """How many things of this size to hold at once: at least one, and at most `wanted`."""
    if size * wanted < SMALL:
        return wanted
    return max(1, min(wanted, available() // 2 // size))


def require(size: float, what: str, way_out: str) -> None:
    """Raise unless `size` more bytes fit. Call this before allocating any of them."""
    if size > SMALL and size > 0.9 * (free := available()):
        raise ValueError(
            f"{what} needs {text(size)} of memory, and {text(free)} is free: {way_out}"
        )


def text(size: float) -> str:
    units = ("B", "kB", "MB", "GB", "TB", "PB")
    power = min(int(math.log(max(size, 1), 1000)), len(units) - 1)
    return f"{size / 1000**power:,.1f} {units[power]}"


def _group_limit() -> float:
    """The least limit of this process's Linux control group and those above it."""
    limits = [math.inf]
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controller, group = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):
            inner = Path(group.lstrip("/"))
            files = [CGROUPS / controller / folder / name for folder in (inner, *inner.parents)]
            limits += [float(f.read_text().replace("max", "inf")) for f in files if f.exists()]
    return min(limits)
