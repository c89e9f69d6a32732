"""`jax.jit` for the library's loops."""

from collections.abc import Callable
from typing import Any

import jax

IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}
"""Without this, a step that reads some entries of an array and writes others copies all of it."""

ONE_RUN = IN_PLACE | {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""This order reuses buffers, which keeps a step's tiny operations from being passed among cores."""


def jit_loop(
    function: Callable[..., Any], tuning: dict[str, Any] = ONE_RUN, **options: Any
) -> Callable[..., Any]:
    """`jax.jit`, with XLA's options for a CPU. JAX allows those on the outermost call alone."""
    plain = jax.jit(function, **options)
    tuned = jax.jit(function, compiler_options=tuning, **options)

    def call(*args: Any) -> Any:
        if jax.default_backend() == "cpu" and _is_outermost():
            try:
                return tuned(*args)
            except jax.errors.JaxRuntimeError as error:
                if "No such compile option" not in str(error):  # XLA's options come and go.
                    raise
        return plain(*args)

    return call


def _is_outermost() -> bool:
    """Whether no transformation is under way. Arguments cannot tell: a closure may hold tracers."""
    from jax.extend.core import get_opaque_trace_state

    now = get_opaque_trace_state()
    with jax.core.eval_context():
        return now == get_opaque_trace_state()
