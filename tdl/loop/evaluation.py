"""How well an agent does without learning."""

from typing import Any

from tdl.agents.frozen import Frozen
from tdl.core import Agent, Array, Env, Record
from tdl.loop.pairing import check_pair
from tdl.loop.run import run


def evaluate(agent: Agent[Any], env: Env[Any], state: Any, key: Array, **options: Any) -> Record:
    """The measures of an agent that acts from `state` without learning.

    It explores as its policy says, and what its state declares as its `trajectory`, such as a
    recurrent network's memory, moves on. The options are those of `tdl.run`, such as `episodes=`.
    """
    check_pair(agent, env)
    return run(Frozen(agent), env, key, state=state, **options)[1]
