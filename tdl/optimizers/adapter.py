"""Any optax optimiser, driven by an error and a trace."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from tdl.core import Array, Tree, checks, field
from tdl.gradients import Gradient
from tdl.optimizers.base import Optimizer


class Optax(Optimizer):
    """An optax optimiser, which is given −δz as its gradient: `Optax(optax.adam, b1=0.9)`.

    It takes the function that makes the optimiser, because a finished one hides its numbers from
    sweeps. The function's first argument, the learning rate, is the agent's α. Its other floats are
    traced, and each can be swept, as "optimizer.b1". A transformation that takes extra arguments
    also gets `td_error`.
    """

    factory: Callable[..., Any] = field(static=True)
    options: tuple[tuple[str, Any], ...] = field(static=True)  # flags, sizes, masks and the like
    numbers: dict[str, Any]

    def __init__(self, factory: Callable[..., Any], **arguments: Any) -> None:
        if not callable(factory):
            raise TypeError(
                "Optax takes the function that makes an optimiser, as in Optax(optax.adam), "
                "and not a finished one: the learning rate is the agent's alpha"
            )
        parameters = inspect.signature(factory).parameters
        rate, *others = parameters or [""]
        # optax.scale_by_adam would take α for its b1, and then climb the gradient.
        is_optax = getattr(factory, "__module__", "").startswith("optax")
        if not rate or (is_optax and rate != "learning_rate"):
            raise TypeError(
                "Optax needs a function whose first argument is the learning rate, such as "
                "optax.adam or lambda rate: optax.chain(..., optax.sgd(rate))"
            )
        open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        numbers, options = {}, {}
        for name, value in sorted(arguments.items()):
            if name in (rate, "learning_rate"):
                raise ValueError(f"Optax takes no {name}: the learning rate is the agent's alpha")
            if name not in others and not open_ended:
                raise ValueError(f"the optimiser has no {name!r}; {checks.suggest(name, others)}")
            if _is_number(value, parameters[name].default if name in others else None):
                numbers[name] = checks.finite(name, value)
            else:
                options[name] = value
        self._derive(factory=factory, options=tuple(options.items()), numbers=numbers)

    def settings(self) -> dict[str, Any]:
        _, *parameters = inspect.signature(self.factory).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return defaults | self._arguments

    def replace(self, **changes: Any) -> Self:
        return type(self)(self.factory, **self._arguments | changes)

    def init(self, w: Tree) -> Tree:
        # Some start with weakly typed zeros, which would change type at the first step.
        state = self._make(1.0).init(w)
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)

    def add_step(
        self, state: Tree, w: Tree, alpha: Any, delta: Array, z: Gradient, to: Tree
    ) -> tuple[Tree, Tree, Array]:
        gradient = jax.tree.map(lambda z: -delta * z, z.dense(w))
        updates, new = self._make(alpha).update(gradient, state, w, td_error=delta)
        new = jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), new, state)
        return new, jax.tree.map(jnp.add, to, updates), jnp.asarray(alpha, float)

    @property
    def _arguments(self) -> dict[str, Any]:
        return dict(self.options) | self.numbers

    def _make(self, alpha: Any) -> Any:
        import optax

        return optax.with_extra_args_support(self.factory(alpha, **self._arguments))


def _is_number(value: Any, default: Any) -> bool:
    """Whether an argument is a float. An integer is one where the default is, as in b1=0."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(value.dtype, jnp.floating)
    return isinstance(value, float) or (type(value) is int and isinstance(default, float))
