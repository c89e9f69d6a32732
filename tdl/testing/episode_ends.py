"""Checks of what an agent learns at an episode's end.

An agent's rule is unknown, so nothing is compared with an expected number. Instead two copies learn
from steps that differ in one respect, and the contract says whether they may then differ too.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tdl.core import Agent, Array, Spec, Transition, Tree, graft
from tdl.loop.trial import sample
from tdl.testing.programs import identical
from tdl.testing.report import Failed, Undecided

GAMMA = 0.9
A, B, C = range(3)
"""Three observations."""
MOST_ACTIONS = 4
QUICK: Any = {"xla_backend_optimization_level": 0}
"""These programs run a few dozen times, so optimising them would cost more than it saves."""


class Learned(NamedTuple):
    state: Tree
    td_error: Any  # 0 if the agent reports none
    before: Any  # [3, ...]: all that the agent shows of itself at A, B and C
    after: Any


class EpisodeEnds:
    """One-step episodes for one agent. Each check tries several actions, since a rule may rightly
    learn nothing from one that its policy would not take."""

    def __init__(self, agent: Agent[Any], spec: Spec) -> None:
        self.agent, self.spec, self.name = agent, spec, type(agent).__name__
        self.actions = range(1 if spec.continuous else min(spec.actions, MOST_ACTIONS))
        self._learn = jax.jit(self._update, compiler_options=QUICK)

    @functools.cached_property
    def fresh(self) -> Tree:
        init = jax.jit(lambda key: self.agent.init(key, self.spec), compiler_options=QUICK)
        return init(jax.random.key(0))

    def episode(
        self, state: Tree, obs: int, action: int, reward: Any, discount: float, next_obs: int
    ) -> Learned:
        """Learn from one step that ends an episode."""
        numbers = np.array([obs, action, next_obs], np.int32), np.array([reward, discount], float)
        state, *rest = self._learn(state, *numbers, np.True_)
        return Learned(state, *map(np.asarray, rest))

    def check_repeatable(self) -> None:
        if not identical(*(self.episode(self.fresh, A, 0, 1, GAMMA, B) for _ in range(2))):
            raise Failed(
                f"two updates of {self.name} with the same arguments gave different results: "
                "look for a callback that draws random numbers or keeps a state of its own"
            )

    def check_traces(self) -> None:
        """After an episode with no error to learn from, it must not matter where that was."""
        if self.spec.states is not None and self.spec.states < 3:
            raise Undecided("it takes a task with at least three states")
        for discount, end in ((0, "a terminal state"), (GAMMA, "a time limit")):
            leaks = [self._leak(action, discount) for action in self.actions]
            if not (known := [leak for leak in leaks if leak is not None]):
                raise Undecided("found no episode that leaves the estimates as they were")
            if max(known) > 0.01:
                raise Failed(
                    f"a trace of {self.name} survives an episode that ends at {end}, so the next "
                    "episode's reward changes the estimates for this one's states. After the "
                    "update, decay it by jnp.where(step.last, 0, step.discount * lam). If the "
                    "memory is meant to last, as a replay buffer is, name its field on the state's "
                    'class: real = ("buffer",)'
                )

    def _leak(self, action: int, discount: float) -> float | None:
        """How much an earlier episode's place changes a later update, as a share of that update."""
        states = []
        for place in (A, B):
            error = self.episode(self.fresh, place, action, 0, discount, place).td_error
            reward = -error if error.shape == () else 0
            states.append(self.episode(self.fresh, place, action, reward, discount, place).state)
        states[1] = graft(states[1], states[0], "real")  # Models and normalisers rightly remember.
        x, y = (self.episode(state, C, action, 1, 0, C) for state in states)
        change = _gap(x.after, x.before)
        if not _gap(x.before, y.before) < 1e-4 * change:
            return None
        return _gap(x.after, y.after) / change

    def check_time_limit(self) -> None:
        """A last step into a state of some value must teach one thing if cut, another if ended."""
        if not self.agent.predicts_values:
            raise Undecided("the agent has no values to bootstrap from")
        decided = False
        for action in self.actions:
            taught = self.episode(self.fresh, B, action, 1, 0, B)
            cut, ended, paid, elsewhere = (
                self.episode(taught.state, A, action, *step)
                for step in ((0, GAMMA, B), (0, 0, B), (1, 0, B), (0, 0, C))
            )
            valued = _gap(taught.after[B], taught.before[B]) > 0
            if not (valued and _gap(paid.after, ended.after) > 0):
                continue
            if _gap(cut.after, ended.after) > 0:
                return
            if not identical(graft(cut.state, ended.state, "real"), cut.state):
                raise Undecided("the agent's model tells the two apart, but its estimates do not")
            if _gap(ended.after, elsewhere.after) > 0:
                raise Failed(
                    f"{self.name} bootstraps from a terminal state, which is worth nothing: "
                    "multiply the next value by step.discount, which is 0 there, and not by a γ "
                    "of its own"
                )
            decided = True
        if not decided:
            raise Undecided("the agent's estimates did not respond to a reward")
        raise Failed(
            f"{self.name} takes a time limit for a terminal state, so its values are biased "
            "towards 0. Bootstrap with step.discount * v(step.next_obs) even when step.last is "
            "set: the discount is already 0 if the state is terminal"
        )

    def _update(self, state: Tree, indices: Array, numbers: Array, last: Array) -> Learned:
        agent, spec, key = self.agent, self.spec, jax.random.key(1)
        if spec.states is None:
            places = jax.vmap(lambda key: sample(key, spec, "obs"))(jax.random.split(key, 3))
        else:
            places = jnp.arange(3, dtype=jnp.int32) % spec.states
        action = sample(key, spec, "action") if spec.continuous else indices[1]
        step = Transition(
            obs=places[indices[0]],
            action=action,
            reward=numbers[0],
            discount=numbers[1],
            next_obs=places[indices[2]],
            last=last,
            next_action=action if agent.needs_next_action else None,
            behaviour_prob=jnp.asarray(1 / spec.actions, float),
        )

        def shown(state: Tree, obs: Array) -> Array:
            estimate = agent.predict(state, obs)
            if estimate.ndim == 0 and agent.acts:  # An actor's trace does not show in its critic.
                try:
                    return jnp.append(estimate, agent.action_probability(state, obs, action))
                except (NotImplementedError, ValueError):
                    pass  # Not every policy knows its probabilities.
            return estimate

        new, info = agent.update(state, step, key)
        before, after = (jax.vmap(shown, (None, 0))(x, places) for x in (state, new))
        return Learned(new, info.get("td_error", 0.0), before, after)


def _gap(x: np.ndarray, y: np.ndarray) -> float:
    return float(abs(x - y).max())
