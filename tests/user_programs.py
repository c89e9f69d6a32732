"""Agents and environments as users write them, and a plain Python loop to run them in."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import tdl
from tdl.core.random import Streams, key_at


class Cue(tdl.Env):
    """A cue, a blank step, and then +1 for the cue's action or −1. The state is a hidden tuple."""

    @property
    def spec(self):
        return tdl.Spec(states=3, actions=2, time_limit=3)

    def reset(self, key):
        cue = jax.random.randint(key, (), 0, 2)
        return (cue, jnp.int32(0)), cue

    def step(self, state, action, key):
        cue, t = state
        reward = (t == 1) * jnp.where(action == cue, 1.0, -1.0)
        return (cue, t + 1), tdl.Outcome(obs=jnp.int32(2), reward=reward, terminal=t == 1)


class Corridor(tdl.Env):
    """Its end pays a prize that is drawn at the start, unless the time limit comes first."""

    length: tdl.Scalar = 3.0
    room: int = tdl.field(default=4, static=True)

    @property
    def spec(self):
        return tdl.Spec(states=self.room, actions=2, time_limit=7)

    def reset(self, key):
        return {"place": jnp.int32(0), "prize": jax.random.normal(key)}, jnp.int32(0)

    def step(self, state, action, key):
        place = jnp.maximum(state["place"] + 2 * (action ^ jax.random.bernoulli(key, 0.2)) - 1, 0)
        done = place >= self.length
        return state | {"place": place}, tdl.Outcome(place, done * state["prize"], done)


class Wear(NamedTuple):
    parts: jax.Array  # [3]
    clock: jax.Array  # outlasts episodes


class Machine(tdl.Env):
    """It is cut at random, pays by an array that it updates in place, and keeps a clock."""

    @property
    def spec(self):
        return tdl.Spec(states=3, actions=2, time_limit=5)

    def reset(self, key):
        return Wear(jax.random.uniform(key, (3,)), jnp.int32(0)), jnp.int32(0)

    def restart(self, state, key):
        fresh, obs = self.reset(key)
        return fresh._replace(clock=state.clock), obs

    def step(self, state, action, key):
        part = (state.clock + action) % 3
        after = Wear(state.parts.at[part].add(1.0), state.clock + 1)
        cut = jax.random.bernoulli(key, 0.2)
        return after, tdl.Outcome(part, state.parts[part] - state.parts[0], truncated=cut)


class TupleTD(tdl.Agent):
    """TD(λ), whose state is a bare tuple, under a policy that mostly takes action 1."""

    def init(self, key, spec):
        return jnp.zeros(spec.states), jnp.zeros(spec.states)

    def predict(self, state, obs):
        return state[0][obs]

    def act(self, state, obs, key):
        return jax.random.bernoulli(key, 0.8).astype(jnp.int32)

    def update(self, state, step, key):
        w, z = state
        delta = step.reward + step.discount * w[step.next_obs] - w[step.obs]
        z = z.at[step.obs].add(1)
        return (w + 0.2 * delta * z, jnp.where(step.last, 0, 0.9 * step.discount) * z), {}


class Memory(NamedTuple):
    q: jax.Array  # [previous observation, observation, action]
    previous: jax.Array

    trajectory = ("previous",)


class RecurrentQ(tdl.Agent[Memory]):
    """Q-learning on the last two observations, from random first values."""

    def init(self, key, spec):
        shape = (spec.states, spec.states, spec.actions)
        return Memory(0.1 * jax.random.normal(key, shape), jnp.int32(0))

    def predict(self, state, obs):
        return state.q[state.previous, obs]

    def act(self, state, obs, key):
        return self.predict(state, obs).argmax()

    def update(self, state, step, key):
        q, at = state.q, (state.previous, step.obs, step.action)
        delta = step.reward + step.discount * q[step.obs, step.next_obs].max() - q[at]
        return Memory(q.at[at].add(0.5 * delta), jnp.where(step.last, 0, step.obs)), {}


class EpisodeMean(TupleTD):
    """At each episode's end, the states that it visited move towards its noisy return."""

    def init(self, key, spec):
        return {"v": jnp.zeros(spec.states), "seen": jnp.zeros(spec.states, bool), "sum": 0.0}

    def predict(self, state, obs):
        return state["v"][obs]

    update = tdl.Agent.update

    def observe(self, state, step, key):
        total = state["sum"] + step.reward + 0.1 * jax.random.normal(key)
        return state | {"seen": state["seen"].at[step.obs].set(True), "sum": total}, {}

    def end_episode(self, state):
        v = state["v"] + 0.3 * state["seen"] * (state["sum"] - state["v"])
        return {"v": v, "seen": jnp.zeros_like(state["seen"]), "sum": 0.0}


def python_loop(agent, env, key, *, episodes=None, steps=None, cut=False):
    """The final state, and each episode's rewards. `cut` makes the last step a time limit."""
    act, move, update = map(jax.jit, (agent.act, env.step, agent.update))
    streams = Streams.of(key)
    state, rewards, taken = agent.init(key_at(streams.init), env.spec), [], 0
    world, obs = env.reset(key_at(streams.reset))
    while len(rewards) != episodes and taken != steps:
        episode, last = len(rewards), False
        rewards.append([])
        while not last and taken != steps:
            t, taken = len(rewards[-1]), taken + 1
            action = act(state, obs, key_at(streams.act, episode, t))
            world, then = move(world, action, key_at(streams.step, episode, t))
            last = bool(then.terminal or then.truncated or t + 1 == env.spec.time_limit)
            step = tdl.Transition(
                obs=obs,
                action=action,
                reward=then.reward,
                discount=0.0 if then.terminal else env.gamma,
                next_obs=then.obs,
                last=np.bool_(last or (cut and taken == steps)),
            )
            state, _ = update(state, step, key_at(streams.update, episode, t))
            obs = then.obs
            rewards[-1].append(float(then.reward))
        world, obs = env.restart(world, key_at(streams.reset, episode + 1))
    return state, rewards
