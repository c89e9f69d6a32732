"""Which engine runs a program, and why."""

from typing import TYPE_CHECKING, NamedTuple

from tdl.fuse.devices import cores
from tdl.fuse.ir.graph import Unsupported

if TYPE_CHECKING:
    from tdl.fuse.program import Flags, Program

ENGINES = ("auto", "fused", "xla")
LARGE_PRODUCT = 256**3
"""From this many multiplications on, XLA wins by sharing a matrix product among threads."""
HUGE_PRODUCT = 1024**3
"""From this many on it also wins by blocking one for the caches, and whatever the loops gain."""
LARGE_MATRIX, MANY_RUNS = 512**2, 64
SHARDED = "XLA is to split the work among devices: use shard_map for a kernel on each"
NO_CALL = (
    'no call asks for a kernel: `tdl.jit` is ordinary JAX with engine="xla", under reverse-mode '
    "derivatives, and under a vmap that is empty or split among devices"
)
NO_LOOP = "the function has no loop, and XLA is as fast without one"


class Choice(NamedTuple):
    """How one call of a function from `tdl.jit` is run.

    Attributes:
        engine: "fused" or "xla".
        reason: Why it is XLA, if it is.
        runs: The size of each `vmap` around the call, outermost first.
        lanes: How many runs a kernel advances together, as the elements of SIMD vectors.
    """

    engine: str
    reason: str = ""
    runs: tuple[int, ...] = ()
    lanes: int = 1


def slower_than_xla(
    program: "Program", runs: int = 1, varying: "Flags" = (), *, on_cpu: bool = True
) -> str:
    """Why "auto" should leave a supported program to XLA, or else "".

    `varying` flags the arguments that differ among the runs. To XLA, a matrix that they share,
    times a vector of each, is one matrix product.
    """
    cores_are_busy = on_cpu and runs >= cores()
    product = 0 if cores_are_busy else program.largest_matrix_product
    if program.largest_product_anywhere >= HUGE_PRODUCT:
        product = program.largest_product_anywhere
    if any(varying) and (shared := program.largest_shared_matrix(varying)) >= LARGE_MATRIX:
        product = max(product, shared * runs * (runs >= MANY_RUNS))
    if product >= LARGE_PRODUCT:
        return f"XLA is faster at matrix products of {product:,} multiplications"
    return ""


def reason(error: Exception) -> str:
    """Why there is no kernel, if building it raised this."""
    if isinstance(error, Unsupported):
        return str(error)
    return f"the fused engine failed to compile it ({type(error).__name__}: {error})"
