"""An agent and an environment, stepped together. Both engines compile this one definition."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tdl._jax.buffers import repeat_while, row, with_row
from tdl.agents.horde import for_predictions
from tdl.core import (
    Agent,
    Array,
    Env,
    Info,
    Playback,
    Record,
    Spec,
    Struct,
    Transition,
    Tree,
    all_finite,
    field,
    guards,
    when,
)
from tdl.core.random import Streams, below, key_at, uniform
from tdl.core.sums import Sum
from tdl.loop import measures, scoring, step_returns
from tdl.loop.carry import Budget, Carry, Tally, World, firm, like
from tdl.loop.horizon import Horizon
from tdl.loop.measures import Measures
from tdl.loop.ranges import Highest
from tdl.loop.resuming import between_episodes, can_stop_anywhere
from tdl.loop.truth import Truth, root_mean_square


def choose_action(
    agent: Agent[Any], spec: Spec, learner: Tree, obs: Array, key: Array
) -> tuple[Array, Array | None]:
    """An action, and its probability if the agent needs that. With no `act`, it is uniform."""
    if not agent.acts:
        if spec.continuous:
            raise ValueError(f"{type(agent).__name__} must define act for continuous actions")
        return below(uniform(key), spec.actions), jnp.asarray(1 / spec.actions, float)
    action = guards.act(agent, spec, learner, obs, key)
    if not agent.needs_behaviour_prob:
        return action, None
    return action, agent.action_probability(learner, obs, action)


class Loop(Struct):
    """One run: `start`, then `advance` in one piece or in several, with the same result."""

    agent: Agent[Any]
    env: Env[Any]
    truth: Truth | None
    horizon: Horizon = field(static=True)
    measures: Measures = field(static=True)

    def start(self, key: Array, learner: Tree = None) -> Carry:
        """The carry before the first step. `learner` is an agent's state to go on from."""
        streams = Streams.of(key)
        fresh = guards.init(self._agent, key_at(streams.init), self.env.spec)
        learner = fresh if learner is None else between_episodes(self._agent, learner, fresh)
        world = self._begin(streams, learner, jnp.int32(0), self.env.reset)
        keys = measures.info_keys(self.measures, self.horizon)
        scored = isinstance(self.env, Playback) and set(keys) & set(self.env.measures)
        zero, sums = jnp.int32(0), {}
        if keys := [key for key in keys if key not in self.env.measures]:
            _, _, info = jax.eval_shape(self._interact, streams, learner, world)
            measures.check_info(keys, info, self.horizon)
            sums = {key: Sum.zero(info[key].shape) for key in keys}
        score = scoring.Score.zero(self._reward_shape) if scored else None
        by_step = self.horizon.steps and "episode_return" in measures.sources(self.measures)
        ended = step_returns.Ended.zero(self._reward_shape) if by_step else None
        tally = Tally(zero, zero, world.rewards, world.rewards, sums, score, ended)
        # Recorded steps have been checked already.
        highest = Highest.zero(Spec() if isinstance(self.env, Playback) else self.env.spec)
        carry = Carry(streams, learner, world, tally, zero, jnp.bool_(False), highest, Record())
        _, example = jax.eval_shape(self._measure, carry._replace(tally=self._score(carry)))
        table = jax.tree.map(lambda x: jnp.zeros((self.horizon.rows, *x.shape), x.dtype), example)
        return jax.tree.map(firm, carry._replace(table=table))

    def advance(self, carry: Carry, budget: Budget | None = None) -> tuple[Carry, Record]:
        """Go on to the end, or as far as `budget` allows, which may be into an episode.

        Also returns the measures, of which the first `carry.row` rows are filled.
        """
        if budget is not None:
            unfinished = carry.row < self.horizon.rows
            carry = lax.fori_loop(
                budget.first, budget.stop, lambda i, c: self._row(c, i, budget.steps), carry
            )
            if self.horizon.steps:
                carry = when(unfinished & (carry.row == self.horizon.rows), self._finish, carry)
        else:
            # Static counts make scans, through which reverse-mode derivatives pass.
            full, rest = divmod(self.horizon.steps or self.horizon.rows, self.horizon.every)
            carry = lax.fori_loop(0, full, lambda i, c: self._whole_row(c, i), carry)
            if rest:
                carry = self._whole_row(carry, full, rest)
            if self.horizon.steps:
                carry = self._finish(carry)
        return carry, carry.results

    @property
    def _reward_shape(self) -> tuple[int, ...]:
        return () if (size := self.env.spec.predictions) is None else (size,)

    @property
    def _agent(self) -> Agent[Any]:
        return for_predictions(self.agent, self.env.spec)

    def _cuts(self, learner: Tree) -> bool:
        """Whether the agent is shown the run's last step as a time limit."""
        wanted = self.horizon.steps is not None and not self.horizon.format_1
        return wanted and not can_stop_anywhere(self._agent, learner)

    def _finish(self, carry: Carry) -> Carry:
        """What is due after the last of `steps`, which may lie inside an episode."""
        if self._cuts(carry.learner) and self._agent.has_episode_work:
            carry = carry._replace(
                learner=when(carry.world.t > 0, self._end_episode, carry.learner)
            )
        if carry.tally.ended is None:
            return carry
        table = Record(carry.table)
        owed = step_returns.owed(table[step_returns.OPEN], carry.world.rewards.total)
        for name, measure in self.measures:
            if measure.source == "episode_return":
                value = table[name] + owed
                table[name] = jnp.where(jnp.isfinite(value), value, measure.infinity)
        return carry._replace(table=table)

    def _end_episode(self, learner: Tree) -> Tree:
        return like(learner, guards.end_episode(self._agent, learner))

    def _whole_row(self, carry: Carry, index: Any, steps: int | None = None) -> Carry:
        table, carry = carry.table, carry._replace(table=Record())
        if self.horizon.episodes:
            carry = self._turn_over(self._play(carry, lambda c: True))
        else:
            carry = self._take_steps(carry, steps or self.horizon.every)
        carry, values = self._measure(carry)
        return carry._replace(table=with_row(table, index, values))

    def _row(self, carry: Carry, index: Array, budget: Array) -> Carry:
        """Work on one row, unless the run is past it or has yet to reach it."""
        table, carry = carry.table, carry._replace(table=Record())
        current, before = carry.row == index, carry.tally.steps
        if self.horizon.steps:
            length = jnp.minimum(
                self.horizon.every, self.horizon.steps - index * self.horizon.every
            )
            steps = jnp.where(current, jnp.minimum(length - before, budget), 0)
            carry = self._take_steps(carry, steps)
            finished = current & (carry.tally.steps == length)
        else:
            carry = self._play(carry, lambda c: current & (c.tally.steps - before < budget))
            finished = carry.world.over
            carry = when(finished, self._turn_over, carry)
        carry, values = when(finished, lambda x: self._measure(x[0]), (carry, row(table, index)))
        return carry._replace(table=with_row(table, index, values))

    def _take_steps(self, carry: Carry, steps: Any) -> Carry:
        """Take a number of steps, across the ends of episodes."""
        if not self._agent.has_episode_work:
            return lax.fori_loop(0, steps, lambda _, c: self._restart(self._step(c)), carry)
        stop = carry.tally.steps + steps

        def more(carry: Carry) -> Array:
            return carry.tally.steps < stop

        def fragment(carry: Carry) -> Carry:
            carry = self._play(carry, more)
            return when(carry.world.over, self._turn_over, carry)

        return lax.while_loop(more, fragment, carry)

    def _play(self, carry: Carry, allowed: Callable[[Carry], Any]) -> Carry:
        """Take steps while they are allowed, until the episode is over."""
        return repeat_while(lambda c: ~c.world.over & allowed(c), self._step, carry)

    def _step(self, carry: Carry) -> Carry:
        cut = None
        if self._cuts(carry.learner):
            cut = carry.row * self.horizon.every + carry.tally.steps + 1 == self.horizon.steps
        learner, (world, step), info = self._interact(
            carry.streams, carry.learner, carry.world, cut
        )
        tally = self._score(carry)._replace(
            steps=carry.tally.steps + 1,
            info={key: total.add(info[key]) for key, total in carry.tally.info.items()},
        )
        if self.horizon.steps:  # An episode's rewards are summed in the world.
            tally = tally._replace(rewards=tally.rewards.add(step.reward))
        highest = carry.highest.add(step)
        return like(
            carry, carry._replace(learner=learner, world=world, tally=tally, highest=highest)
        )

    def _score(self, carry: Carry) -> Tally:
        """The tally with the prediction for the coming step, made before the agent sees it."""
        if carry.tally.score is None or not isinstance(self.env, Playback):
            return carry.tally
        step, realised = self.env.read(carry.world.state)
        estimate = scoring.prediction(self._agent, carry.learner, step, self._reward_shape)
        return carry.tally._replace(score=carry.tally.score.add(estimate, realised))

    def _interact(
        self, streams: Streams, learner: Tree, world: World, cut: Any = None
    ) -> tuple[Tree, tuple[World, Transition], Info]:
        if isinstance(self.env, Playback):
            step, _ = self.env.read(world.state)
            after = world._replace(
                state=world.state + 1,
                obs=step.next_obs,
                t=world.t + 1,
                rewards=world.rewards.add(step.reward),
                over=step.last,
            )
        else:
            step, after = self._act(streams, learner, world)
        if cut is not None:
            step = step.replace(last=step.last | cut)
        key = key_at(streams.update, world.episode, world.t)
        learner, info = guards.learn(self._agent, "observe", learner, step, key)
        return learner, (after, step), info

    def _act(self, streams: Streams, learner: Tree, world: World) -> tuple[Transition, World]:
        agent, env, now = self.agent, self.env, (world.episode, world.t)
        action, probability = world.choice or self._choose(streams, learner, world)
        state, outcome = guards.step(env, world.state, action, key_at(streams.step, *now))
        reward, t = jnp.asarray(outcome.reward, float), world.t + 1
        over = jnp.logical_or(outcome.terminal, outcome.truncated)
        if env.spec.time_limit is not None:
            over |= t >= env.spec.time_limit
        after = World(state, outcome.obs, None, world.episode, t, world.rewards.add(reward), over)
        if agent.needs_next_action:
            after = after._replace(choice=self._choose(streams, learner, after))
        gamma = env.gamma if outcome.discount is None else outcome.discount
        step = Transition(
            obs=world.obs,
            action=action,
            reward=reward,
            discount=jnp.where(outcome.terminal, 0, jnp.asarray(gamma, float)),
            next_obs=outcome.obs,
            last=over,
            next_action=after.choice[0] if after.choice else None,
            behaviour_prob=probability,
        )
        return step, after

    def _choose(self, streams: Streams, learner: Tree, world: World) -> tuple[Array, Array | None]:
        key = key_at(streams.act, world.episode, world.t)
        return choose_action(self._agent, self.env.spec, learner, world.obs, key)

    def _begin(
        self, streams: Streams, learner: Tree, episode: Array, reset: Callable[[Array], Any]
    ) -> World:
        state, obs = guards.reset(self.env, reset, key_at(streams.reset, episode))
        rewards = Sum.zero(self._reward_shape)
        world = World(state, obs, None, episode, jnp.int32(0), rewards, jnp.bool_(False))
        if self.agent.needs_next_action and not isinstance(self.env, Playback):
            return world._replace(choice=self._choose(streams, learner, world))
        return world

    def _turn_over(self, carry: Carry) -> Carry:
        """End the episode that is over, and begin the next."""
        return self._restart(carry._replace(learner=self._end_episode(carry.learner)), over=True)

    def _restart(self, carry: Carry, over: bool | None = None) -> Carry:
        """Count the episode and begin the next, if it is over."""

        def restart(parts: tuple[World, Tally]) -> tuple[World, Tally]:
            world, tally = parts
            returns = tally.returns.add(world.rewards.total)
            tally = tally._replace(episodes=tally.episodes + 1, returns=returns)
            if tally.ended is not None:
                tally = tally._replace(
                    ended=tally.ended.add(world.rewards.total, world.t, tally.steps)
                )
            new = self._begin(
                carry.streams,
                carry.learner,
                world.episode + 1,
                lambda key: self.env.restart(world.state, key),
            )
            return like(world, new), tally

        world, tally = when(over or carry.world.over, restart, (carry.world, carry.tally))
        return carry._replace(world=world, tally=tally)

    def _measure(self, carry: Carry) -> tuple[Carry, Record]:
        """Close a row: its measures, and the carry that begins the next."""
        tally, learner = carry.tally, carry.learner
        with guards.explained(self.agent, "predict"):
            finite = self._agent.is_finite(learner, carry.world.obs)
        finite &= carry.highest.fits(self.env.spec)  # The only way to complain under jit.
        finite &= all_finite((tally.rewards if self.horizon.steps else tally.returns).total)
        known = {
            "reward": tally.rewards.total,
            "episodes": tally.episodes,
            "episode_return": tally.returns.total,
            "finished_return": tally.returns.total / tally.episodes,
            "episode_length": tally.steps.astype(float),
        } | {key: total.total / tally.steps for key, total in tally.info.items()}
        if tally.score is not None:
            known |= {"squared_error": tally.score.mean, "scored": tally.score.scored}
        if self.truth is not None:
            states = jnp.arange(len(self.truth.values), dtype=jnp.int32)
            estimates = jax.vmap(lambda s: self._agent.predict(learner, s))(states)
            finite &= jnp.isfinite(estimates).all()
            for name, weights in self.truth.weights.items():
                known[name] = root_mean_square(estimates - self.truth.values, weights)
        diverged, values = carry.diverged | ~finite, Record()
        if tally.ended is not None:
            closed = tally.ended.close(carry.world.t, tally.steps, diverged)
            known["episode_return"], values[step_returns.OPEN] = closed
        for name, measure in self.measures:
            if isinstance(measure.source, str):
                value = known[measure.source]
            else:
                value = measure.of(learner, self._agent, self.env)
            values[name] = measure.marked(name, value, diverged)
        values = jax.tree.map(firm, values)
        tally = jax.tree.map(jnp.zeros_like, tally)
        return carry._replace(tally=tally, row=carry.row + 1, diverged=diverged), values
