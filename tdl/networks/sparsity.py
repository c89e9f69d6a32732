"""Sparse initialisation: which of a network's first weights are set to 0.

A layer's weights have the shape [*inputs, units], and each unit loses the same number of inputs.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from tdl.core import Array, random

Shapes = list[tuple[int, ...]]


def uniform(shapes: Shapes, density: float) -> list[float]:
    """The share of each layer's weights that is kept: the same in all."""
    return [density] * len(shapes)


def erdos_renyi(shapes: Shapes, density: float) -> list[float]:
    """Shares in proportion to sum(shape) / prod(shape), which keep `density` of all the weights.

    So small layers stay dense. One that would pass 1 is full, and the others share its excess.
    """
    sizes, sides = np.array([(math.prod(shape), sum(shape)) for shape in shapes], float).T
    full = np.zeros(len(shapes), bool)
    while not full.all():
        left = density * sizes.sum() - sizes[full].sum()
        shares = np.where(full, 1, left / sides[~full].sum() * sides / sizes)
        if shares.max() <= 1:
            return shares.tolist()
        full |= shares > 1
    return uniform(shapes, 1.0)


ALLOCATIONS = {"uniform": uniform, "erdos-renyi": erdos_renyi}


def thin(key: Array, kernel: Array, density: float) -> Array:
    """`kernel`, with ⌈(1 − density) · inputs⌉ random inputs of each unit set to 0."""
    inputs, units = math.prod(kernel.shape[:-1]), kernel.shape[-1]
    zeros = math.ceil(round((1 - density) * inputs, 9))  # In floats, 0.1 · 30 is above 3.
    if not zeros:
        return kernel

    # Selection sampling gives every subset the same chance, in one pass and without a sort.
    def choose(due: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen = random.below(*row) < due
        return due - chosen, chosen

    rows = random.uniform(key, (inputs, units)), inputs - jnp.arange(inputs, dtype=jnp.int32)
    _, chosen = jax.lax.scan(choose, jnp.full(units, zeros, jnp.int32), rows)
    return jnp.where(chosen.reshape(kernel.shape), 0, kernel)
