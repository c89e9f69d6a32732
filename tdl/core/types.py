"""What agents and environments tell each other."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tdl.core import checks
from tdl.core.struct import Array, Struct, field


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Spec:
    """The shape of a task. It is hashable, and static under `jit`.

    Attributes:
        states: How many observations there are, if each is an integer from 0.
        obs_shape: The shape of an observation, if it is an array.
        low, high: Bounds on an array observation, stored flat. None is unbounded.
        actions: How many actions there are, if each is an integer from 0. 1 leaves no choice.
        action_shape: The shape of an action, if it is continuous.
        action_low, action_high: Bounds on a continuous action, stored flat.
        branching: The most states that can follow one state and action, if that is known.
        time_limit: The most steps in an episode, or None if nothing limits them.
        predictions: The length of a reward, if each step of recorded data has several.
    """

    states: int | None = None
    obs_shape: tuple[int, ...] = ()
    low: Any = None
    high: Any = None
    actions: int = 1
    action_shape: tuple[int, ...] | None = None
    action_low: Any = None
    action_high: Any = None
    branching: int | None = None
    time_limit: int | None = None
    predictions: int | None = None

    def __post_init__(self) -> None:
        values = vars(self)
        given = (name for name, x in values.items() if x is not None and type(x) is not int)
        for name in (name for name in given if checks.is_traced(values[name])):
            raise TypeError(
                f"a Spec's {name} sets shapes and bounds, so it cannot be traced: declare the "
                "field that it comes from with tdl.field(static=True)"
            )
        for name in ("states", "actions", "branching", "time_limit", "predictions"):
            values[name] = None if values[name] is None else checks.count(name, values[name])
            if isinstance(values[name], np.ndarray):
                raise TypeError(f"{name} must be one number, how many there are, not a list")
        for shape, prefix in (("obs_shape", ""), ("action_shape", "action_")):
            if values[shape] is not None and values[shape] is not Spec.obs_shape:
                values[shape] = tuple(np.atleast_1d(values[shape]).astype(int).tolist())
            for name in (prefix + "low", prefix + "high"):
                if values[name] is not None:
                    values[name] = _flat_bound(name, values[name], values[shape] or ())
        if self.states is not None and self.obs_shape:
            raise ValueError("a Spec has states= or obs_shape=, not both")

    @property
    def continuous(self) -> bool:
        """Whether an action is an array of floats rather than an integer."""
        return self.action_shape is not None

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return () if self.predictions is None else (self.predictions,)

    def blank_obs(self) -> Array:
        """Zeros of an observation's shape and type."""
        return jnp.zeros(self.obs_shape, float if self.states is None else jnp.int32)

    def blank_action(self) -> Array:
        """Zeros of an action's shape and type."""
        return jnp.zeros(self.action_shape or (), float if self.continuous else jnp.int32)


def _flat_bound(name: str, bound: Any, shape: tuple[int, ...]) -> tuple[float, ...]:
    flat, size = np.asarray(bound, float).ravel(), int(np.prod(shape))
    if flat.size not in (1, size):
        raise ValueError(f"{name} has {flat.size} numbers, which does not fit the shape {shape}")
    return tuple(np.broadcast_to(flat, size).tolist())


class Transition(Struct):
    """One step, from S_t to S_{t+1}.

    Attributes:
        obs: S_t.
        action: A_t. Agents that learn state values do without it.
        reward: R_{t+1}.
        discount: γ_{t+1}, which is 0 when `next_obs` is terminal.
        next_obs: S_{t+1}. At an episode's end, the true final observation.
        last: Whether the episode ends here. With a positive discount, that is a time limit.
        next_action: A_{t+1}, for agents that bootstrap from it.
        behaviour_prob: The probability with which A_t was chosen, for off-policy agents.
    """

    obs: Any
    action: Any = None
    reward: Any
    discount: Any = field(check=checks.fraction)
    next_obs: Any
    last: Any
    next_action: Any = None
    behaviour_prob: Any = None

    def need(self, name: str, agent: object) -> Array:
        """An optional field that `agent` cannot do without."""
        if (value := getattr(self, name)) is None:
            raise ValueError(f"{type(agent).__name__} needs Transition({name}=...), which is None")
        return value


class Outcome(NamedTuple):
    """What an environment's step brings."""

    obs: Array
    reward: Any
    terminal: Any = False
    """Whether `obs` is terminal, and so worth nothing."""
    truncated: Any = False
    """Whether the episode is cut here for a reason other than the spec's time limit."""
    discount: Any = None
    """The discount of `obs`, where it differs from the environment's γ."""

    def ends(self, steps: Array, spec: Spec) -> Array:
        """Whether the episode is over, once it has taken this many steps."""
        over = jnp.logical_or(self.terminal, self.truncated)
        return over if spec.time_limit is None else over | (steps >= spec.time_limit)
