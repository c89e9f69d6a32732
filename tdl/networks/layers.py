"""The contract of an architecture, and the library's own."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tdl.core import Array, Struct, Tree, checks, field
from tdl.networks.sparsity import ALLOCATIONS, Shapes, thin


class Architecture(Struct):
    """A network as a pure pair of functions. It is static: all its fields must be hashable."""

    def init(self, key: Array, x: Array, outputs: int) -> tuple[Tree, Tree]:
        """The first weights for inputs like `x`, and any arrays that are not learned."""
        raise NotImplementedError

    def apply(self, w: Tree, constants: Tree, x: Array) -> Array:
        """The outputs for one input."""
        raise NotImplementedError


def fan_in_uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Weights of shape [*inputs, outputs] from U(±1/√inputs)."""
    bound = 1 / math.sqrt(math.prod(shape[:-1]))
    return jax.random.uniform(key, shape, jnp.float32, -bound, bound)


def layer_norm(x: Array) -> Array:
    """x at mean 0 and variance 1 over all its entries, with no learned scale or bias."""
    centred = x - x.mean()
    return centred * jax.lax.rsqrt(jnp.mean(centred**2) + 1e-5)


def leaky_relu(x: Array) -> Array:
    """max(x, 0.01x). At 0, where sparse networks start, its slope is PyTorch's 0.01, not 1."""
    return jnp.where(x > 0, x, 0.01 * x)


def _widths(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must list the layers' widths, such as (32, 32), not {value!r}")
    return tuple(checks.count(f"a width in {name}", width) for width in value)


_sparsity = checks.numbers("at least 0 and below 1", lambda x: (x >= 0) & (x < 1))


class MLP(Architecture):
    """A multilayer perceptron on the flattened input. The task sets the size of its output.

    Each hidden layer is linear, then layer norm, then the activation. Biases start at 0.

    Attributes:
        hidden: The hidden layers' widths.
        normalize: Whether there is layer norm.
        activation: By default leaky ReLU, of slope 0.01.
        initializer: (key, [inputs, outputs]) -> first weights, as in `jax.nn.initializers`.
        sparsity: The share of those first weights that is set to 0, rounded up for each unit.
        allocation: How the layers share the zeros: "uniform", or "erdos-renyi", which spares the
            small ones.
    """

    hidden: tuple[int, ...] = field(default=(32, 32), kw_only=False, static=True, check=_widths)
    normalize: bool = field(default=True, static=True, check=checks.flag)
    activation: Callable[[Array], Array] = field(default=leaky_relu, static=True)
    initializer: Callable[..., Array] = field(default=fan_in_uniform, static=True)
    sparsity: float = field(default=0.0, static=True, check=_sparsity)
    allocation: str = field(default="uniform", static=True, check=checks.one_of(*ALLOCATIONS))

    def init(self, key: Array, x: Array, outputs: int) -> tuple[Tree, Tree]:
        shapes = self._shapes(x.shape, outputs)
        densities = ALLOCATIONS[self.allocation](shapes, 1 - self.sparsity)

        def layer(key: Array, shape: tuple[int, ...], density: float) -> Tree:
            kernel = thin(jax.random.fold_in(key, 2**31), self.initializer(key, shape), density)
            return {"kernel": kernel, "bias": jnp.zeros(shape[-1])}

        return list(map(layer, jax.random.split(key, len(shapes)), shapes, densities)), None

    def apply(self, w: Tree, constants: Tree, x: Array) -> Array:
        for layer in w[:-1]:
            x = self._product(x, layer["kernel"]) + layer["bias"]
            x = self.activation(layer_norm(x) if self.normalize else x)
        return self._product(x, w[-1]["kernel"]) + w[-1]["bias"]

    def _shapes(self, inputs: tuple[int, ...], outputs: int) -> Shapes:
        """The shapes of the layers' kernels."""
        return list(itertools.pairwise((math.prod(inputs), *self.hidden, outputs)))

    def _product(self, x: Array, kernel: Array) -> Array:
        return x.ravel() @ kernel


class ConvNet(MLP):
    """Convolutions of an image [height, width, channels], then an `MLP`. The default is MinAtar's.

    They have a stride of 1 and no padding. Layer norm is over channels and positions together.

    Attributes:
        filters: How many each convolution has.
        window: The side of a filter.
    """

    hidden: tuple[int, ...] = field(default=(128,), kw_only=False, static=True, check=_widths)
    filters: tuple[int, ...] = field(default=(16,), static=True, check=_widths)
    window: int = field(default=3, static=True, check=checks.count)

    def _shapes(self, inputs: tuple[int, ...], outputs: int) -> Shapes:
        margin = len(self.filters) * (self.window - 1)
        if len(inputs) != 3 or min(inputs[:2]) <= margin:
            raise ValueError(
                f"this ConvNet needs observations of shape [height, width, channels] with both "
                f"sides above {margin}, not {inputs}"
            )
        channels = (inputs[2], *self.filters)
        kernels = [(self.window, self.window, *pair) for pair in itertools.pairwise(channels)]
        left = (inputs[0] - margin, inputs[1] - margin, channels[-1])
        return [*kernels, *super()._shapes(left, outputs)]

    def _product(self, x: Array, kernel: Array) -> Array:
        if kernel.ndim == 2:
            return super()._product(x, kernel)
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x[None], kernel, (1, 1), "VALID", None, None, layout)[0]
