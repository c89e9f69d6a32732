"""What the processes of a `jax.distributed` job tell each other. Each makes the same calls."""

import io
import zlib

import numpy as np
from jax.experimental import multihost_utils

from tdl.sweeps.execute.chunks import Chunk


def agree(text: str) -> None:
    """Wait for every process, and raise unless all have the same text."""
    sums = multihost_utils.process_allgather(np.uint32(zlib.crc32(text.encode())))
    if len(set(sums.tolist())) > 1:
        raise ValueError(
            "the processes of a jax.distributed job must all make the same call to sweep: "
            "for a sweep of its own, a process passes devices=jax.local_devices()"
        )


def exchange(mine: Chunk) -> list[Chunk | None]:
    """The chunk of each process, in their order."""
    mine.write(file := io.BytesIO())
    content = np.frombuffer(file.getvalue(), np.uint8)
    sizes = multihost_utils.process_allgather(np.uint32(len(content))).tolist()
    room = 1 << max(sizes).bit_length()  # Each new length compiles.
    rows = multihost_utils.process_allgather(np.pad(content, (0, room - len(content))))
    return [Chunk.read(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]
