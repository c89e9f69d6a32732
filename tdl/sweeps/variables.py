"""A run's measures as a dataset's variables. A pytree gives one for each of its arrays."""

from collections.abc import Mapping
from typing import Any

import jax

from tdl.core import Agent, Env, Playback, Tree
from tdl.loop import Horizon, Measure
from tdl.loop.measures import Measures
from tdl.policies import Policy


def flat(measured: Mapping[str, Tree]) -> dict[str, Any]:
    """Each array by its path, such as "weights.0.kernel"."""
    return {
        ".".join(
            [name, jax.tree_util.keystr(path, simple=True, separator=".")][: 1 + bool(path)]
        ): x
        for name, tree in measured.items()
        for path, x in jax.tree.leaves_with_path(tree)
    }


def describe(measures: Measures, example: Mapping[str, Tree]) -> dict[str, Measure]:
    """The measure of each variable, given one run's results or their shapes."""
    pairs = [(path, measure) for name, measure in measures for path in flat({name: example[name]})]
    if len(variables := dict(pairs)) < len(pairs):
        raise ValueError(f"two measures have the same name, in {[path for path, _ in pairs]}")
    return variables


def attributes(variables: Mapping[str, Measure]) -> dict[str, dict[str, Any]]:
    """What a dataset says of each variable, in JSON's types."""
    return {name: m.attributes() | {"weight": m.weight} for name, m in variables.items()}


def primary(
    agent: Agent[Any], env: Env[Any], variables: Mapping[str, Measure], horizon: Horizon
) -> str:
    """The variable to rank by, unless told otherwise: for control a return, and else an error."""
    errors = ["rms_error", "value_error", "squared_error"]
    returns = ["episode_return", "reward", "finished_return"]
    if horizon.steps and env.spec.time_limit is None:
        returns.insert(0, "reward")  # The one episode may never end.
    order = returns + errors if _learns_to_act(agent, env) else errors + returns
    ranked = {name: m for name, m in variables.items() if m.better}

    def place(name: str) -> int:
        return [*order, ranked[name].source].index(ranked[name].source)

    return min(ranked, key=place, default="")


def _learns_to_act(agent: Agent[Any], env: Env[Any]) -> bool:
    policy = agent.settings().get("policy")
    fixed = isinstance(env, Playback) or (isinstance(policy, Policy) and not policy.uses_values)
    return agent.acts and not fixed and (agent.target is None or agent.target.optimal)
