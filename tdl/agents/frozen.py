"""An agent with its learning turned off."""

from typing import Any

import jax

from tdl._jax.buffers import Buffer
from tdl.agents.wrappers import Wrapper
from tdl.core import Array, Info, Spec, Transition, Tree, graft, guards
from tdl.core.struct import declared
from tdl.rules import Weights

LEARNING = (Weights, Buffer)
"""Their trajectories are eligibility traces and stored episodes, which serve learning alone."""


class Frozen(Wrapper[Any]):
    """`agent`, which keeps nothing from an update but its trajectory. The state is its own."""

    def inner(self, state: Any) -> Any:
        return state

    def init(self, key: Array, spec: Spec) -> Any:
        return self.agent.init(key, spec)

    def observe(self, state: Any, step: Transition, key: Array) -> tuple[Any, Info]:
        if not _has_memory(state):
            return state, {}
        return _moved_on(state, guards.learn(self.agent, "observe", state, step, key)[0]), {}

    def end_episode(self, state: Any) -> Any:
        return _moved_on(state, self.agent.end_episode(state)) if _has_memory(state) else state

    @property
    def needs_episode_ends(self) -> bool:  # type: ignore[override]
        return False


def _moved_on(state: Tree, updated: Tree) -> Tree:
    """`state`, with the trajectory that `updated` has, apart from what serves learning."""

    def held(old: Any, new: Any) -> Any:
        return old if isinstance(old, LEARNING) else new

    moved = graft(state, updated, "trajectory")
    return jax.tree.map(held, state, moved, is_leaf=lambda x: isinstance(x, LEARNING))


def _has_memory(node: Tree) -> bool:
    if isinstance(node, LEARNING):
        return False
    children = jax.tree.leaves(node, lambda x: x is not node)
    nested = (_has_memory(child) for child in children if child is not node)
    return bool(declared(node, "trajectory")) or any(nested)
