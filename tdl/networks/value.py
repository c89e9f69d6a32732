"""A network in the place of a table or a linear function."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from tdl.core import Array, Spec, Tree, field
from tdl.networks.layers import Architecture
from tdl.networks.modules import architecture
from tdl.values import Function, Value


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
