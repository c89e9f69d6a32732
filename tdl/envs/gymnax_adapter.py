"""Any gymnax environment as an `Env`."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from tdl._jax.dtypes import cast_like, strongly_typed
from tdl.core import Array, Env, Outcome, Scalar, Spec, Tree, checks, field
from tdl.envs.gymnax_parts import Params, Task, as_array, entries, spec_of, with_entries

LIMIT = "max_steps_in_episode"


class Wrapped(NamedTuple):
    """The state of an environment that is stepped through its own `step`, which also resets."""

    inner: Tree
    obs: Array  # of `inner`
    fresh: Array  # whether `inner` is already the start of the next episode


class Gymnax(Env[Any]):
    """A gymnax environment. Its time limit is a truncation, with the true final observation.

    Array observations and rewards become floats, and a `Discrete` observation is a state's number.
    A sweep's axis names a parameter as "env.gravity" or "env.params.gravity".

    Attributes:
        task: A registered name, or an environment, which may be wrapped.
        params: gymnax's parameters, or a dict of changes to the default ones.
        time_limit: Replaces `params.max_steps_in_episode`.
        finite_horizon: Take the time limit for a terminal state, where it is the task's real end.
    """

    task: Any = field(static=True, kw_only=False)
    params: Any = field(default=None, kw_only=False)
    gamma: Scalar = field(default=0.99, check=checks.fraction)
    time_limit: int | None = field(default=None, static=True, check=checks.optional(checks.count))
    finite_horizon: bool = field(default=False, static=True, check=checks.flag)
    _spec: Spec = field(static=True, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        task = self.task if isinstance(self.task, Task) else Task(self.task)
        params = self.params.values if isinstance(self.params, Params) else self.params
        defaults = task.env.default_params
        if params is None or isinstance(params, Mapping):
            params = with_entries(defaults, params or {})
        elif not isinstance(params, type(defaults)):
            kind = f"{type(defaults).__module__}.{type(defaults).__name__}"
            raise TypeError(f"params must be a dict or a {kind}, not {params!r}")
        if self.time_limit is not None:
            params = with_entries(params, {LIMIT: self.time_limit})
        with _explaining_x64(task):
            spec = spec_of(task, params)
        self._derive(task=task, params=params, time_limit=spec.time_limit, _spec=spec)

    @property
    def spec(self) -> Spec:
        return self._spec

    def reset(self, key: Array) -> tuple[Any, Array]:
        env = self.task.env
        with _explaining_x64(self.task):
            obs, state = (env.reset_env if self.task.bare else env.reset)(key, self.params)
        obs, state = self._observation(obs), strongly_typed(state)
        return state if self.task.bare else Wrapped(state, obs, jnp.bool_(False)), obs

    def restart(self, state: Any, key: Array) -> tuple[Any, Array]:
        if self.task.bare:
            return self.reset(key)
        # Going on from gymnax's own reset keeps what wrappers carry over, such as statistics.
        kept = state._replace(fresh=jnp.bool_(False)), state.obs
        return jax.lax.cond(state.fresh, lambda: kept, lambda: self.reset(key))

    def step(self, state: Any, action: Array, key: Array) -> tuple[Any, Outcome]:
        blank = self.spec.blank_action()  # Not the action's own type: in uint8, 0 − 1 wraps.
        action = jnp.asarray(action, blank.dtype).reshape(blank.shape)
        with _explaining_x64(self.task):
            after, outcome = (self._bare if self.task.bare else self._wrapped)(state, action, key)
        reward = jnp.asarray(outcome.reward, float).reshape(())
        terminal, truncated = (jnp.asarray(x, bool).reshape(()) for x in outcome[2:4])
        if self.finite_horizon:
            terminal, truncated = terminal | truncated, jnp.bool_(False)
        return cast_like(state, after), Outcome(outcome.obs, reward, terminal, truncated)

    def _bare(self, state: Any, action: Array, key: Array) -> tuple[Any, Outcome]:
        """A step without the reset that gymnax's `step` computes every time."""
        env = self.task.env
        obs, state, reward, terminal, _ = env.step_env(key, state, action, self.params)
        truncated = env.is_truncated(state, self.params)
        return state, Outcome(self._observation(obs), reward, terminal, truncated)

    def _wrapped(self, state: Wrapped, action: Array, key: Array) -> tuple[Wrapped, Outcome]:
        obs, inner, reward, *ends, info = self.task.env.step(key, state.inner, action, self.params)
        # In gymnax's old interface, one `done` stands for both.
        terminal, truncated = ends if len(ends) == 2 else map(info.get, ("terminated", "truncated"))
        final = info.get("final_observation")
        if terminal is None or truncated is None or final is None:
            raise ValueError(
                f"{type(self.task.env).__name__}.step must return (obs, state, reward, terminated, "
                'truncated, info) with info["final_observation"], as gymnax 1.1 does'
            )
        if (shape := as_array(final).shape) != as_array(obs).shape:
            raise ValueError(
                f'a wrapper changes the observation but not info["final_observation"], whose shape '
                f"is {shape} instead of {as_array(obs).shape}"
            )
        over, obs = jnp.logical_or(terminal, truncated).reshape(()), self._observation(obs)
        seen = jnp.where(over, self._observation(final), obs)
        return Wrapped(inner, obs, over), Outcome(seen, reward, terminal, truncated)

    def _observation(self, obs: Any) -> Array:
        return (
            as_array(obs) if self.spec.states is None else jnp.asarray(obs, jnp.int32).reshape(())
        )

    def settings(self) -> dict[str, Any]:
        return entries(self.params) | super().settings() | {"params": Params(values=self.params)}

    def replace(self, **changes: Any) -> Self:
        if changes.keys() == {"gamma"}:
            # The spec stands as it is. Traced parameters could not give its bounds again.
            same = copy.copy(self)
            same._derive(gamma=checks.fraction("gamma", changes["gamma"]))
            return same
        own = {name: changes.pop(name) for name in super().settings() if name in changes}
        params = own.get("params", self.params)
        params = params.values if isinstance(params, Params) else params
        if isinstance(params, Mapping):
            params, changes = self.params, {**params, **changes}
        if "task" in own and (params is None or params is self.params):
            # Another task has other parameters. What was chosen for this one carries over.
            defaults = entries(self.task.env.default_params)
            chosen = entries(self.params).items() if params is not None else ()
            params = {k: x for k, x in chosen if not np.array_equal(x, defaults[k])} | changes
        elif params is None:
            params = changes
        else:
            params = with_entries(params, changes)
        # The limit follows the parameters, unless theirs is a tracer.
        limit = self.time_limit if checks.is_traced(getattr(params, LIMIT, None)) else None
        return super().replace(**{"time_limit": limit} | own | {"params": params})


@contextlib.contextmanager
def _explaining_x64(task: Task) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if not (jax.enable_x64.value and "32" in str(error) and "64" in str(error)):
            raise
        name = getattr(task.env, "name", type(task.env).__name__)
        raise ValueError(
            f"gymnax's {name} mixes 32-bit and 64-bit numbers, so it cannot run with "
            "jax_enable_x64: turn that off for this environment"
        ) from error
