"""Learning from recorded steps."""

from typing import Any, TypeVar

import jax

from tdl._jax.buffers import check_buffers
from tdl._jax.compiling import jit_current
from tdl.agents.horde import Horde, HordeState
from tdl.core import Agent, Array, Record, Transition, arguments, guards, recordings

State = TypeVar("State")


def replay(
    agent: Agent[State],
    state: State,
    transitions: Transition,
    key: Array | None = None,
    *,
    breaks: str = "error",
    engine: str = "auto",
) -> tuple[State, Record]:
    """Update an agent on recorded steps, in order.

    Args:
        transitions: Steps stacked along the first axis. A single number stands for every step.
            A later call goes on from the final one, unless that is `last`. Steps of shape
            [time, environments] are learned from column by column, each cut at its end.
            With a trailing axis on reward or discount, the state returned is a `Horde`'s.
        key: Needed only if the agent's update draws random numbers.
        breaks: What to do where a row is not `last` and the next does not go on from it: "error",
            or "cut" to treat it as a time limit. Traced steps cannot raise, and are always cut.
        engine: "fused", "xla", or "auto" for the kernel wherever it suits. See `tdl.jit`.

    Returns:
        The agent's state, and each update's `info`, stacked like the steps.
    """
    arguments.check_state(state)
    if key is not None:
        arguments.check_key(key)
    spec = getattr(state, "spec", None)
    steps, columns = recordings.stacked(transitions, spec)
    if spec is not None:
        recordings.check_fit(steps, spec)
    steps = recordings.cut(steps, breaks, columns)
    if (predictions := recordings.predictions_in(steps)) is not None:
        agent, state = _for_many(agent, state, predictions)  # type: ignore[assignment]
    state, info = _replay(agent, state, steps, key, engine=engine)
    check_buffers(state)
    if columns:
        info = jax.tree.map(lambda x: x.reshape(columns, -1, *x.shape[1:]).swapaxes(0, 1), info)
    return state, info


def _for_many(agent: Agent[Any], state: Any, predictions: int) -> tuple[Horde, HordeState]:
    if not isinstance(state, HordeState):
        state = HordeState.of(state, predictions)
    if (held := len(jax.tree.leaves(state)[0])) != predictions:
        raise ValueError(f"the state has {held} predictions, but the steps have {predictions}")
    return agent if isinstance(agent, Horde) else Horde(agent), state


@jit_current
def _replay(agent: Agent[Any], state: Any, transitions: Transition, key: Any) -> tuple[Any, Record]:
    keys = None if key is None else jax.random.split(key, len(transitions.last))

    def update(state: Any, inputs: tuple[Transition, Any]) -> tuple[Any, Record]:
        state, info = guards.learn(agent, "update", state, recordings.tidy(inputs[0]), inputs[1])
        return state, Record(info)

    return jax.lax.scan(update, state, (transitions, keys))
