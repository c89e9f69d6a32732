"""Any optax optimiser, driven by an error and a trace."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from tdl._jax.dtypes import cast_like, strongly_typed
from tdl.core import Array, Tree, checks, field
from tdl.gradients import Gradient
from tdl.optimizers.base import Optimizer
from tdl.optimizers.dataflow import copied, dependent

UNSET = np.inf
"""Stands for a step size that is to start at α, which only the first step knows."""


class StoredRate(NamedTuple):
    """Which leaves of an optimiser's state come from its learning rate, as flags like the state."""

    held: Tree  # settings that no step changes, as those of `inject_hyperparams`
    adapts: Tree  # step sizes that only start from it, as rprop's
    counts: bool  # whether the rate still matters after the first step


class Optax(Optimizer):
    """An optax optimiser, which is given −δz as its gradient: `Optax(optax.adam, b1=0.9)`.

    It takes the function that makes the optimiser, because a finished one hides its numbers from
    sweeps. The function's first argument, the learning rate, is the agent's α. Its other floats are
    traced, and each can be swept, as "optimizer.b1". A transformation that takes extra arguments
    also gets `td_error`.

    A rate that the optimiser keeps in its state is set to α at each step. If the optimiser adapts
    it, as rprop does, it is set at the first step alone.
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
        if not rate or (is_optax and not rate.endswith("learning_rate")):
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
        state = strongly_typed(self._make(1.0).init(w))
        if (rate := self._stored_rate(w)) is None:
            return state
        return jax.tree.map(
            lambda x, adapts: jnp.full_like(x, UNSET) if adapts else x, state, rate.adapts
        )

    def add_step(
        self, state: Tree, w: Tree, alpha: Any, delta: Array, z: Gradient, to: Tree
    ) -> tuple[Tree, Tree, Array]:
        gradient = jax.tree.map(lambda z: -delta * z, z.dense(w))
        if rate := self._stored_rate(w):
            state = jax.tree.map(
                _refreshed, state, self._make(alpha).init(w), rate.held, rate.adapts
            )
        updates, new = self._update(state, w, alpha, delta, gradient)
        if rate and not rate.counts:  # An α of NaN is how a rule says that it has lost steps.
            updates = jax.tree.map(lambda x: jnp.where(jnp.isnan(alpha), jnp.nan, x), updates)
        new = cast_like(state, new)
        return new, jax.tree.map(jnp.add, to, updates), jnp.asarray(alpha, float)

    def has_schedule(self, w: Tree) -> bool:
        import optax

        def is_schedule(node: Any) -> bool:
            injected = getattr(node, "hyperparams_states", None)
            return isinstance(node, optax.ScaleByScheduleState) or bool(injected)

        state = jax.eval_shape(lambda: self._make(1.0).init(w))
        return any(map(is_schedule, jax.tree.leaves(state, is_schedule)))

    def check_schedule(self, w: Tree) -> None:
        if (rate := self._stored_rate(w)) and not rate.counts:
            raise ValueError(
                f"{self._name} reads its learning rate only to set its first step sizes, and then "
                "adapts them itself, so alpha must be a number and not a schedule"
            )

    @property
    def _arguments(self) -> dict[str, Any]:
        return dict(self.options) | self.numbers

    @property
    def _name(self) -> str:
        return f"Optax({getattr(self.factory, '__name__', '...')})"

    def _make(self, alpha: Any, **numbers: Any) -> Any:
        import optax

        return optax.with_extra_args_support(self.factory(alpha, **self._arguments | numbers))

    def _update(self, state: Tree, w: Tree, alpha: Any, delta: Any, gradient: Tree) -> Any:
        """Optax's updates and new state, or an error that says what an agent cannot give it."""
        update = self._make(alpha).update
        try:
            updates, state = _offering(update, gradient, state, w, td_error=delta)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{self._name} cannot take a step: {error}. An agent gives it one gradient, the "
                "weights and td_error, and has no loss value, loss function or batch to give"
            ) from error
        if jax.tree.map(jnp.shape, updates) != jax.tree.map(jnp.shape, w):
            raise ValueError(
                f"{self._name} gives updates that are not shaped like the weights, as it would if "
                "it expects a batch of gradients: an agent has one gradient at a time"
            )
        return updates, state

    def _stored_rate(self, w: Tree) -> StoredRate | None:
        """How the state holds the learning rate, or None if it does not. Its programs tell."""
        start, state = jax.make_jaxpr(lambda a: self._make(a).init(w), return_shape=True)(1.0)
        if not any(from_alpha := dependent(start.jaxpr, [True])):
            return None
        start = jax.make_jaxpr(lambda a, x: self._make(a, **x).init(w))(1.0, self.numbers)
        from_settings = dependent(start.jaxpr, [True] * len(start.in_avals))
        step = jax.make_jaxpr(lambda x, a, delta, w: self._update(x, w, a, delta, w))
        jaxpr, (leaves, structure) = step(state, 1.0, 1.0, w).jaxpr, jax.tree.flatten(state)
        sources = copied(jaxpr, range(len(jaxpr.invars)))[-len(leaves) :]
        held = np.array(from_settings) & [source == i for i, source in enumerate(sources)]
        adapts = ~held & from_alpha & [jnp.issubdtype(x.dtype, jnp.floating) for x in leaves]
        marked = [*(held & from_alpha), True] + [False] * (len(jaxpr.invars) - len(leaves) - 1)
        counts = any(dependent(jaxpr, marked)[: -len(leaves)])
        held, adapts = (jax.tree.unflatten(structure, flags) for flags in (held, adapts))
        return StoredRate(held, adapts, counts)


def _offering(update: Callable[..., Any], *arguments: Any, td_error: Any) -> Any:
    """Some transformations, such as SAM, say that they take extra arguments and then take none."""
    try:
        return update(*arguments, td_error=td_error)
    except TypeError as error:
        if "unexpected keyword argument 'td_error'" not in str(error):
            raise
    return update(*arguments)


def _refreshed(x: Array, first: Array, held: bool, adapts: bool) -> Array:
    """A leaf of the state under the present α, with which it would start as `first`."""
    if held or adapts:
        return jnp.where(held or x == UNSET, jnp.asarray(first, x.dtype), x)
    return x


def _is_number(value: Any, default: Any) -> bool:
    """Whether an argument is a float. An integer is one where the default is, as in b1=0."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return jnp.issubdtype(value.dtype, jnp.floating)
    return isinstance(value, float) or (type(value) is int and isinstance(default, float))
