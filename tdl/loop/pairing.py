"""Checks on the agent and the environment that `run` and `sweep` are given."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tdl.agents.differential import DifferentialTD
from tdl.agents.recurrent import Recurrent
from tdl.agents.wrappers import has_layer
from tdl.core import Agent, Env, checks
from tdl.core.messages import describe
from tdl.rules.fields import lams


def check_pair(agent: Any, env: Any) -> None:
    if isinstance(agent, Env):
        raise TypeError("the agent comes first and the environment second: swap them")
    checks.instance(Agent, "tdl.TDLambda()")("the agent", agent)
    check_kind(env)
    if np.ndim(env.gamma):
        raise ValueError("gamma must be one number: for several, sweep the axis 'env.gamma'")


def check_lam(agent: Agent[Any], env: Env[Any]) -> None:
    """Check each λ that is a function, wherever a model says that an episode goes on."""
    functions = [(name, lam) for name, lam in lams(agent) if callable(lam)]
    if not functions or not env.has_model or env.is_random or checks.is_traced(env):
        return
    if has_layer(agent, Recurrent):  # Its functions see a memory too, and not a state's number.
        return
    with jax.ensure_compile_time_eval():
        model = env.model()
        assert model is not None
        states = np.flatnonzero(~model.terminal)
        for name, lam in functions:
            values = jax.vmap(lam)(jnp.asarray(states))
            if checks.is_traced(values) or np.shape(values) != states.shape:
                continue
            for i in np.flatnonzero(~(abs(np.asarray(values) - 0.5) < 0.5 + 1e-6))[:1]:  # Rounding.
                raise ValueError(
                    f"{name} must be between 0 and 1, not {values[i]:g} as in state {states[i]}"
                )


def check_kind(env: Any) -> None:
    """Raise unless `env` is an `Env`, and say what to do with another library's."""
    if isinstance(env, Env):
        return
    start = f"the environment must be a tdl.Env, not {describe(env)}"
    if isinstance(env, str | tuple) or hasattr(env, "default_params"):
        raise TypeError(
            f"{start}: take one from tdl.envs, or for gymnax write tdl.envs.Gymnax(name) or "
            "tdl.envs.Gymnax(env, params)"
        )
    if hasattr(env, "observation_space"):
        raise TypeError(
            f"{start}. A Gymnasium task cannot be compiled: call agent.act and agent.update in a "
            "loop of your own, or use its JAX version through tdl.envs.Gymnax(name)"
        )
    checks.instance(Env, "tdl.envs.RandomWalk()")("the environment", env)


def is_differential(agent: Agent[Any]) -> bool:
    """Whether its values are those of the average reward. In control it declares no target."""
    return has_layer(agent, DifferentialTD) or bool(agent.target and agent.target.differential)
