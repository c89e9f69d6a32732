"""`jax.jit` for the library's loops."""

from collections.abc import Callable
from typing import Any

import jax

from tdl.core import checks

IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}
"""Without this, a step that reads some entries of an array and writes others copies all of it."""


def jit_loop(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, with `IN_PLACE` on a CPU. JAX allows options on the outermost call alone."""
    plain = jax.jit(function, **options)
    tuned = jax.jit(function, compiler_options=IN_PLACE, **options)

    def call(*args: Any) -> Any:
        # Under an outer jit, even a constant becomes a tracer.
        if jax.default_backend() == "cpu" and not checks.is_traced((args, jax.device_put(0))):
            try:
                return tuned(*args)
            except jax.errors.JaxRuntimeError as error:
                if "No such compile option" not in str(error):  # XLA's options come and go.
                    raise
        return plain(*args)

    return call
