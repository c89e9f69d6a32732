"""A short walk with random actions, which shows what an environment's shapes and types cannot."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tdl._jax.compiling import jit_current
from tdl._jax.dtypes import cast_like
from tdl.core import Array, Env, Outcome, Spec, guards, when
from tdl.core.random import below, key_at, uniform
from tdl.loop.ranges import bad_observation

STEPS = 2000


class Walk(NamedTuple):
    """[STEPS] of each."""

    obs: Any
    action: Any
    outcome: Outcome  # with its discount filled in


@jit_current
def walk(env: Env[Any], stream: Array) -> Walk:
    """Act at random, across the ends of episodes. `stream` is two words, as in `Streams`."""
    env, spec = env.draw(key_at(stream, 3)), guards.spec_of(env)

    def step(carry: Any, i: Array) -> tuple[Any, Walk]:
        (state, obs), t = carry
        action = sample(key_at(stream, 0, i), spec, "action")
        state, outcome = guards.step(env, state, action, key_at(stream, 1, i))
        over = outcome.ends(t + 1, spec)

        def restart(now: Any) -> Any:
            new = guards.reset(env, lambda key: env.restart(now[0], key), key_at(stream, 2, i + 1))
            return cast_like(now, new)

        after = when(over, restart, cast_like(carry[0], (state, outcome.obs)))
        if outcome.discount is None:
            outcome = outcome._replace(discount=env.gamma)
        return (after, jnp.where(over, 0, t + 1)), Walk(obs, action, outcome)

    first = guards.reset(env, env.reset, key_at(stream, 2))
    return jax.lax.scan(step, (first, jnp.int32(0)), jnp.arange(STEPS, dtype=jnp.int32))[1]


def sample(key: Array, spec: Spec, what: str) -> Array:
    """A random "obs" or "action" that the spec allows. A missing bound is 2 from the other."""
    is_obs = what == "obs"
    blank = spec.blank_obs() if is_obs else spec.blank_action()
    u = uniform(key, blank.shape)
    if blank.dtype == jnp.int32:
        return below(u, spec.states if is_obs else spec.actions)
    bounds = (spec.low, spec.high) if is_obs else (spec.action_low, spec.action_high)
    low, high = (np.asarray(np.nan if x is None else x, float) for x in bounds)
    has_low, has_high = abs(low) < 1e30, abs(high) < 1e30
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    high = np.where(has_high, high, low + 2)
    return jnp.asarray(low + u.ravel() * (high - low), float).reshape(blank.shape)


def check_states(env: Env[Any], seen: Walk) -> None:
    """Raise if a state's number is out of range. What follows a terminal step may be anything."""
    states, after = env.spec.states, seen.outcome
    assert states is not None
    numbers = np.append(seen.obs, np.asarray(after.obs)[~np.asarray(after.terminal, bool)])
    if (bad := numbers[(numbers < 0) | (numbers >= states)]).size:
        raise bad_observation(env, bad[0])
