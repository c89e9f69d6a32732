"""How runs and their arrays are laid over the hardware."""

from typing import NamedTuple


class Layout(NamedTuple):
    lanes: int = 1
    """Runs that one thread advances together, as the elements of SIMD vectors."""
    vector_bytes: int = 0
    """The SIMD width for the elements of one array, wherever lanes do not use it."""
    gpu_threads: int = 1
    """The GPU threads that share each run: one, a warp of 32, or a block of several warps."""
    fast_bytes: int = 2**16
    """The most stack, or shared memory, for arrays. The rest goes to the arena."""
    divergent: bool = False
    """Whether lanes may hold runs that branch differently and touch different elements."""
