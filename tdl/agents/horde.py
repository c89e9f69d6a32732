"""Many predictions from one stream of experience, as with general value functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from tdl.agents.wrappers import Wrapper, WrapperState
from tdl.core import Agent, Array, Info, Spec, Transition, Tree


class HordeState(WrapperState):
    """Every leaf of `inner` has a first axis of predictions."""

    @classmethod
    def of(cls, state: Tree, predictions: int) -> "HordeState":
        """Copies of one learner's state."""
        return cls(
            inner=jax.tree.map(lambda x: jnp.broadcast_to(x, (predictions, *jnp.shape(x))), state)
        )

    def __getitem__(self, prediction: int) -> Tree:
        """The state of one prediction's learner."""
        return jax.tree.map(lambda x: x[range(len(x))[prediction]], self.inner)


class Horde(Wrapper[HordeState]):
    """A copy of `agent` for each entry of the trailing axis of reward and discount.

    The copies start alike, and each has its own weights and trace. Predictions and `info` gain a
    first axis. `run`, `sweep` and `replay` apply this by themselves to data with such an axis.
    """

    def init(self, key: Array, spec: Spec) -> HordeState:
        if spec.predictions is None:
            raise ValueError("a Horde needs Spec(predictions=), as Recorded has for many rewards")
        return HordeState.of(self.agent.init(key, spec), spec.predictions)

    def predict(self, state: HordeState, obs: Array) -> Array:
        return jax.vmap(self.agent.predict, (0, None))(state.inner, obs)

    def update(self, state: HordeState, step: Transition, key: Array) -> tuple[HordeState, Info]:
        return _each(self.agent.update, state, step, key)

    def observe(self, state: HordeState, step: Transition, key: Array) -> tuple[HordeState, Info]:
        return _each(self.agent.observe, state, step, key)

    def end_episode(self, state: HordeState) -> HordeState:
        return HordeState(inner=jax.vmap(self.agent.end_episode)(state.inner))

    def owes_episode_work(self, state: HordeState) -> Any:
        return self.agent.owes_episode_work(state[0])

    def is_finite(self, state: HordeState, obs: Array) -> Array:
        return jax.vmap(self.agent.is_finite, (0, None))(state.inner, obs).all()

    @property
    def acts(self) -> bool:
        return False


def for_predictions(agent: Agent[Any], spec: Spec) -> Agent[Any]:
    """The agent, or a copy of it for each of a task's many predictions."""
    return agent if spec.predictions is None or isinstance(agent, Horde) else Horde(agent)


def _each(
    rule: Callable[..., Any], state: HordeState, step: Transition, key: Array
) -> tuple[HordeState, Info]:
    def one(inner: Tree, reward: Array, discount: Array) -> Any:
        return rule(inner, step.replace(reward=reward, discount=discount), key)

    axes = [0 if jnp.ndim(x) else None for x in (step.reward, step.discount)]
    inner, info = jax.vmap(one, (0, *axes))(state.inner, step.reward, step.discount)
    return HordeState(inner=inner), info
