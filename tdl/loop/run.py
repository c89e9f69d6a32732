"""Learning from an environment, or from recorded steps."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax

from tdl import exact
from tdl.agents.horde import Horde, HordeState
from tdl.buffers import buffers_in, row
from tdl.core import Agent, Array, Env, Record, Transition, arguments, guards, logs
from tdl.core.compiling import jit_loop
from tdl.core.derivatives import forward_only
from tdl.core.random import Streams, key_at
from tdl.loop import truth
from tdl.loop.horizon import Horizon
from tdl.loop.interaction import Loop
from tdl.loop.measures import Measure, choose, errors_in
from tdl.loop.pairing import check_lam, check_pair

State = TypeVar("State")


def run(
    agent: Agent[State],
    env: Env[Any],
    key: Array,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    state: State | None = None,
    measures: Sequence[Measure] | Mapping[str, Measure] | None = None,
) -> tuple[State, Record]:
    """Let an agent learn in an environment. This is pure: jit, vmap or shard it.

    Seed s of a sweep is this function with `jax.random.key(s)`.

    Args:
        episodes, steps: How long to run. Give one of them.
        every: With `steps`, the length of a measured interval. By default there are about 100.
        state: An agent's state to learn on from, in a new episode. If it stopped inside
            one, that ends as at a time limit.
        measures: What to record: built-in names, keys of `info`, or functions of the state.

    Returns:
        The agent's state, and the measures: [episodes] or [intervals] each, and `diverged`.
    """
    check_pair(agent, env)
    horizon = Horizon.of(episodes, steps, every)
    arguments.check_key(key)
    arguments.check_state(state)
    if state is not None and env.is_random:
        raise ValueError(
            f"{type(env).__name__} draws a new problem for each key, which state= has not seen: "
            "go on with tdl.problem(env, key), for the key of the first run"
        )
    env = problem(env, key)
    horizon.check(agent, env)
    check_lam(agent, env)
    named = choose(measures, horizon, env.has_model and agent.target is not None, env.measures)
    known = None
    if (errors := errors_in(named)) and agent.target is not None:
        action_values = truth.predicts_action_values(agent, env.spec)
        try:
            known = truth.solve_anywhere(env, agent.target, action_values, errors)
        except exact.Undefined:
            if measures is not None:
                raise
            named = choose(None, horizon, scored=False)
    loop = Loop(agent=agent, env=env, truth=known, horizon=horizon, measures=named)
    results = _run(loop, key, state)
    if horizon.episodes or agent.has_episode_work:
        results = forward_only(results)
    return _checked(*results)


def problem(env: Env[Any], key: Array) -> Env[Any]:
    """The problem that `run` faces with this key: `env` itself, unless it is drawn at random."""
    return env.draw(key_at(Streams.of(key).problem)) if env.is_random else env


def replay(
    agent: Agent[State], state: State, transitions: Transition, key: Array | None = None
) -> tuple[State, Record]:
    """Update an agent on recorded steps, in order.

    Args:
        transitions: Steps stacked along the first axis. A single number stands for every step.
            With a trailing axis on reward or discount, the state returned is a `Horde`'s.
        key: Needed only if the agent's update draws random numbers.

    Returns:
        The agent's state, and each update's `info`, stacked.
    """
    arguments.check_state(state)
    if key is not None:
        arguments.check_key(key)
    steps = logs.stacked(transitions)
    if (spec := getattr(state, "spec", None)) is not None:
        logs.check_fit(steps, spec)
    if (predictions := logs.predictions_in(steps)) is not None:
        return _checked(*_replay(*_for_many(agent, state, predictions), steps, key))
    return _checked(*_replay(agent, state, steps, key))


def _for_many(agent: Agent[Any], state: Any, predictions: int) -> tuple[Horde, HordeState]:
    if not isinstance(state, HordeState):
        state = HordeState.of(state, predictions)
    if (held := len(jax.tree.leaves(state)[0])) != predictions:
        raise ValueError(f"the state has {held} predictions, but the steps have {predictions}")
    return agent if isinstance(agent, Horde) else Horde(agent), state


def _checked(state: Any, record: Record) -> tuple[Any, Record]:
    for buffer in buffers_in(state):
        if buffer.overflowed.ndim:  # A Horde's buffers all fill together.
            buffer = row(buffer, 0)
        buffer.checked()
    return state, record


@jit_loop
def _run(loop: Loop, key: Array, state: Any) -> tuple[Any, Record]:
    carry, table = loop.advance(loop.start(key, state))
    return carry.learner, table


@jit_loop
def _replay(agent: Agent[Any], state: Any, transitions: Transition, key: Any) -> tuple[Any, Record]:
    keys = None if key is None else jax.random.split(key, len(transitions.last))

    def update(state: Any, inputs: tuple[Transition, Any]) -> tuple[Any, Record]:
        state, info = guards.learn(agent, "update", state, logs.tidy(inputs[0]), inputs[1])
        return state, Record(info)

    return jax.lax.scan(update, state, (transitions, keys))
