"""Whether a run's states and actions stay within its spec.

JAX clamps or drops an index that is out of range, and so would learn about the wrong state. A run
keeps the highest of each as an unsigned number, which makes a negative one higher still.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tdl.core import Agent, Array, Env, Spec, Transition

HIGHEST = "highest index"
"""The entry of a run's results that holds its `Highest`, until the host has checked that."""


class Highest(NamedTuple):
    """None stands for what the spec does not number."""

    obs: Any
    action: Any

    @classmethod
    def zero(cls, spec: Spec) -> "Highest":
        return cls(*(None if size is None else jnp.uint32(0) for size in _sizes(spec)))

    def add(self, step: Transition) -> "Highest":
        obs, action = self
        if obs is not None:  # What follows a terminal step may be anything.
            after = jnp.where(step.discount == 0, 0, step.next_obs)
            obs = jnp.maximum(obs, jnp.maximum(_unsigned(step.obs), _unsigned(after)))
        if action is not None:
            action = jnp.maximum(action, _unsigned(step.action))
        return Highest(obs, action)

    def fits(self, spec: Spec) -> Array:
        fits = jnp.bool_(True)
        for highest, size in zip(self, _sizes(spec), strict=True):
            fits &= highest is None or highest < size
        return fits

    def check(self, agent: Agent[Any], env: Env[Any]) -> None:
        """Raise if any run has left the range. The numbers must be known, and may be many runs'."""
        states, actions = _sizes(env.spec)
        if self.obs is not None and (obs := np.max(np.asarray(self.obs))) >= states:
            raise bad_observation(env, obs.astype(np.int32))
        if self.action is not None and (action := np.max(np.asarray(self.action))) >= actions:
            raise ValueError(
                f"{type(agent).__name__} took the action {action.astype(np.int32)}, but "
                f"{type(env).__name__}'s spec has actions={actions}: number them from 0"
            )


def bad_observation(env: Env[Any], obs: Any) -> ValueError:
    states = env.spec.states or 0
    return ValueError(
        f"{type(env).__name__} gave the observation {obs}, but its spec has states={states}: "
        f"number them from 0 to {states - 1}, or raise states="
    )


def _sizes(spec: Spec) -> tuple[Any, Any]:
    return spec.states, None if spec.continuous or spec.actions == 1 else spec.actions


def _unsigned(x: Any) -> Array:
    return jnp.asarray(x).astype(jnp.int32).astype(jnp.uint32)
