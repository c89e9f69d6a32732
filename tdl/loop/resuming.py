"""Learning on from a state that may have stopped inside an episode."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tdl.agents.wrappers import declares_trajectory
from tdl.core import Agent, Array, Spec, Transition, Tree, graft, guards, when
from tdl.loop.carry import firm, like, outline


def between_episodes(agent: Agent[Any], spec: Spec, state: Tree, fresh: Tree, key: Array) -> Tree:
    """`state`, with any episode in progress ended as at a time limit. `fresh` is from `init`."""
    if outline(state) != outline(fresh):
        raise ValueError(
            f"state= does not fit this {type(agent).__name__} and environment: "
            "it must come from the same kind of agent, on a task with the same spec"
        )
    declared = declares_trajectory(state)
    if declared and not agent.has_episode_work:
        return graft(state, fresh, "trajectory")
    state, fresh = jax.tree.map(firm, (state, fresh))
    moved, reset = _probe(agent, spec, state, fresh, key)
    # No episode is in progress if some array shows when one is, and all such are as at first.
    ended = (moved & reset).any() & (_same(state, fresh) | ~reset).all()
    state = when(~ended, lambda x: like(x, guards.end_episode(agent, x)), state)
    if not declared:
        flags = jax.tree.unflatten(jax.tree.structure(state), list(reset))
        state = graft(jax.tree.map(lax.select, flags, fresh, state), state, "real")
    return graft(state, fresh, "trajectory")


def _probe(
    agent: Agent[Any], spec: Spec, state: Tree, fresh: Tree, key: Array
) -> tuple[Array, Array]:
    """For each array, whether a step moves it from its first value, and a last step resets it.

    A copy of the state is shown two last steps, so that a count which only wraps round is spared.
    """
    obs, action = spec.blank_obs(), spec.blank_action()
    number = jnp.asarray(0.618, float)  # Nothing that is learned from it is 0 or 1 by chance.

    def learn(copy: Tree, last: Array) -> tuple[Tree, Array]:
        step = Transition(
            obs=obs,
            action=action,
            reward=number,
            discount=number,
            next_obs=obs,
            last=last,
            next_action=action,
            behaviour_prob=number,
        )
        copy = like(copy, guards.learn(agent, "update", copy, step, key)[0])
        return copy, _same(copy, fresh)

    _, same = lax.scan(learn, state, jnp.array([False, True, True]))
    return ~same[0], same[1] & same[2]


def _same(a: Tree, b: Tree) -> Array:
    """For each array, whether it is the same in both."""
    return jnp.asarray(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b)), bool)
