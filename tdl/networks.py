"""Neural networks as function approximators: `Network(MLP((32, 32)))`, or any flax module."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tdl.core import Array, Spec, Struct, Tree, checks, field
from tdl.sparsity import ALLOCATIONS, Shapes, thin
from tdl.values import Function, Value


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
            small ones. See `tdl.sparsity`.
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


class Linen(Architecture):
    """A `flax.linen` module. Its "params" are learned, and its other variables stay fixed."""

    module: Any = field(static=True)

    def init(self, key: Array, x: Array, outputs: int) -> tuple[Tree, Tree]:
        variables = dict(self.module.init(key, x))
        return variables.pop("params", {}), variables

    def apply(self, w: Tree, constants: Tree, x: Array) -> Array:
        from flax import errors

        try:
            return self.module.apply({"params": w, **constants}, x)
        except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
            draws = isinstance(error, errors.InvalidRngError)
            raise ValueError(
                f"{type(self.module).__name__} is in training mode: it "
                f"{'draws random numbers' if draws else 'changes its own variables'} when called. "
                "A value must depend on the weights and the observation alone, so build it for "
                "evaluation, as in Dropout(deterministic=True) or "
                "BatchNorm(use_running_average=True)"
            ) from error


class NNX(Architecture):
    """A `flax.nnx` module, built by `make(rngs)`. Its `Param`s are learned, in evaluation mode."""

    make: Callable[..., Any] = field(static=True)

    def init(self, key: Array, x: Array, outputs: int) -> tuple[Tree, Tree]:
        return self._split(key)[1:]

    def apply(self, w: Tree, constants: Tree, x: Array) -> Array:
        from flax import nnx

        # Built anew, since `make` may have been edited. Nor can the agent's state hold the graph:
        # two are unequal if the module holds a lambda.
        graph = jax.eval_shape(lambda: self._split(jax.random.key(0))[0])
        return nnx.merge(graph, w, constants, copy=True)(x)

    def _split(self, key: Array) -> tuple[Any, Tree, Tree]:
        from flax import nnx

        module = self.make(nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise TypeError(f"Network's function must build an NNX module, not {module!r}")
        module.eval()
        parts: Any = nnx.split(module, nnx.Param, ...)
        return parts


def architecture(name: str, module: Any) -> Architecture:
    """A field's check that turns a flax module into an `Architecture`."""
    if isinstance(module, Architecture):
        return module
    from flax import linen, nnx

    if isinstance(module, linen.Module):
        return Linen(module=module)
    if isinstance(module, nnx.Module):
        snapshot = nnx.clone(module)  # What the user does to the module later must not reach here.
        return NNX(make=lambda rngs: nnx.clone(snapshot))
    if isinstance(module, type) and issubclass(module, nnx.Module):
        return NNX(make=_ByKeyword(module))
    if callable(module) and not isinstance(module, type):
        return NNX(make=module)
    raise TypeError(
        f"{name} must be something like tdl.networks.MLP((32, 32)), a flax module, "
        f"or a function from rngs to an NNX module, not {module!r}"
    )


@dataclasses.dataclass(frozen=True)
class _ByKeyword:
    """An NNX class as a function of `rngs`. Unlike a lambda, it equals another for that class."""

    kind: type

    def __call__(self, rngs: Any) -> Any:
        return self.kind(rngs=rngs)


class NetworkFunction(Function):
    """f(obs; w) by a network, which sees a discrete observation as one-hot."""

    architecture: Architecture = field(static=True)
    states: int | None = field(static=True)
    constants: Tree

    def __call__(self, w: Tree, obs: Array) -> Array:
        # A GPU would otherwise round the factors of each product to 10 bits.
        with jax.default_matmul_precision("highest"):
            y = self.architecture.apply(w, self.constants, _encode(obs, self.states))
        if not isinstance(y, jax.Array) or y.size != math.prod(self.outputs):
            found = f"shape {y.shape}" if isinstance(y, jax.Array) else f"a {type(y).__name__}"
            raise ValueError(
                f"the network must give {math.prod(self.outputs)} output(s) for one observation "
                f"with this agent and task, but gives {found}"
            )
        return y.reshape(self.outputs).astype(float)


class Network(Value):
    """A neural network. Its trace has the structure of its parameters.

    Attributes:
        module: `MLP(...)` or another `Architecture`; a Linen module; a function from `nnx.Rngs` to
            an NNX module; or an NNX module itself, whose weights every seed then starts from.
            It maps one observation, with no batch axis, to one output for v or one an action for q.
    """

    module: Any = field(kw_only=False, static=True, check=architecture)

    def build(self, key: Array, spec: Spec, outputs: tuple[int, ...]) -> tuple[Function, Tree]:
        obs = spec.blank_obs()
        w, constants = self.module.init(key, _encode(obs, spec.states), math.prod(outputs))
        if not jax.tree.leaves(w):
            raise ValueError("the network has no parameters to learn")
        w = jax.tree.map(lambda x: jnp.asarray(x, float), w)
        function = NetworkFunction(
            outputs=outputs, architecture=self.module, states=spec.states, constants=constants
        )
        jax.eval_shape(lambda: function(w, obs))  # A wrong output size shows now.
        return function, w


def _encode(obs: Array, states: int | None) -> Array:
    if states is None:
        return jnp.atleast_1d(jnp.asarray(obs, float))
    return jax.nn.one_hot(obs, states)
