"""An agent and its experience, stepped together. Both engines compile this one definition."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from tdl._jax.buffers import repeat_while
from tdl._jax.dtypes import cast_like, strongly_typed
from tdl._jax.indexing import row, with_row
from tdl.agents.horde import for_predictions
from tdl.agents.recurrent import next_action_in
from tdl.core import (
    Agent,
    Array,
    Env,
    Info,
    Playback,
    Record,
    Struct,
    Transition,
    Tree,
    field,
    guards,
    when,
)
from tdl.core.env import facing
from tdl.core.random import Streams, key_at
from tdl.core.sums import Sum
from tdl.loop import measures, rows, step_returns, true_values
from tdl.loop.carry import Budget, Carry, Totals, World
from tdl.loop.horizon import Horizon
from tdl.loop.measures import Measures, Wanted
from tdl.loop.pairing import check_lam, is_differential
from tdl.loop.ranges import Highest
from tdl.loop.resuming import between_episodes, can_stop_anywhere
from tdl.loop.sources import Source, source_of
from tdl.loop.true_values import TrueValues


class Loop(Struct):
    """One run: `start`, then `advance` in one piece or in several, with the same result.

    Attributes:
        origin: A state of the environment, alone in a tuple, to restart every episode from.
        time_limit: A limit on an episode's steps, beside the environment's own.
    """

    agent: Agent[Any]
    env: Env[Any]
    truth: TrueValues | None
    horizon: Horizon = field(static=True)
    measures: Measures = field(static=True)
    origin: tuple[Tree] | None = None
    time_limit: int | None = field(default=None, static=True)

    @classmethod
    def of(cls, agent: Agent[Any], env: Env[Any], horizon: Horizon, wanted: Wanted) -> Self:
        """Check a run, and choose its measures. Its true values are NaN until they are solved."""
        guards.spec_of(env)
        horizon.check(agent, env)
        check_lam(agent, env)
        scored = env.has_model and agent.target is not None
        differential = isinstance(env, Playback) and is_differential(agent)
        named = measures.choose(wanted, horizon, scored, () if differential else env.measures)
        if differential and "squared_error" in measures.sources(named):
            raise ValueError(
                "squared_error compares predictions with discounted returns, which a differential "
                "agent does not estimate: record td_error or reward_rate"
            )
        unsolved = None
        if errors := measures.errors_in(named):
            unsolved = true_values.unknown(
                env.spec,
                agent.target,
                true_values.predicts_action_values(facing(agent, env), env.spec),
                errors,
            )
        return cls(agent=agent, env=env, truth=unsolved, horizon=horizon, measures=named)

    def start(self, key: Array, learner: Tree = None) -> Carry:
        """The carry before the first step. `learner` is an agent's state to go on from."""
        streams, shape = Streams.of(key), self.env.spec.reward_shape
        agent = facing(self.learning_agent, self.env, key_at(streams.problem))
        fresh = guards.init(agent, key_at(streams.init), self.env.spec)
        learner = (
            fresh if learner is None else between_episodes(self.learning_agent, learner, fresh)
        )
        world = self._begin(streams, learner, jnp.int32(0), self.env.reset)
        zero, sources = jnp.int32(0), measures.sources(self.measures)
        totals = Totals(zero, zero, Sum.zero(shape), Sum.zero(shape), {}, None, None)
        if keys := measures.info_keys(self.measures, self.horizon, self.env.measures):
            _, _, info = jax.eval_shape(self._interact, streams, learner, world)
            measures.check_info(keys, info, self.horizon)
            totals = totals._replace(info={key: Sum.zero(info[key].shape) for key in keys})
        if names := measures.per_step(self.measures):
            latest = jax.eval_shape(
                lambda: _kept(names, world, *self._interact(streams, learner, world))
            )
            totals = totals._replace(latest=jax.tree.map(jnp.zeros_like, latest))
        if set(sources) & set(self.env.measures):
            totals = totals._replace(score=self._source.score(None, learner, world))
        if self.horizon.steps and "episode_return" in sources:
            totals = totals._replace(ended=step_returns.Ended.zero(shape))
        highest = Highest.zero(self._source.unchecked)
        carry = Carry(streams, learner, world, totals, zero, jnp.bool_(False), highest, Record())
        _, example = jax.eval_shape(self.close_row, carry)
        table = jax.tree.map(lambda x: jnp.zeros((self.horizon.rows, *x.shape), x.dtype), example)
        return strongly_typed(carry._replace(table=table))

    def advance(self, carry: Carry, budget: Budget | None = None) -> tuple[Carry, Record]:
        """Go on to the end, or as far as `budget` allows, which may be into an episode.

        Also returns the results, of which the first `carry.row` rows are filled.
        """
        if budget is not None:
            unfinished = carry.row < self.horizon.rows
            carry = lax.fori_loop(
                budget.first, budget.stop, lambda i, c: self._row(c, i, budget.steps), carry
            )
            finished: Any = unfinished & (carry.row == self.horizon.rows)
        else:
            # Static counts make scans, through which reverse-mode derivatives pass.
            full, rest = divmod(self.horizon.steps or self.horizon.rows, self.horizon.every)
            carry = lax.fori_loop(0, full, lambda i, c: self._whole_row(c, i), carry)
            carry, finished = self._whole_row(carry, full, rest) if rest else carry, True
        carry = when(self.horizon.steps is not None and finished, self.finish, carry)
        return carry, carry.results

    @property
    def learning_agent(self) -> Agent[Any]:
        """The agent, or a `Horde` of it."""
        return for_predictions(self.agent, self.env.spec)

    @property
    def _source(self) -> Source:
        return source_of(self.learning_agent, self.env)

    def _whole_row(self, carry: Carry, index: Any, steps: int | None = None) -> Carry:
        table, carry = carry.table, carry._replace(table=Record())
        if self.horizon.episodes:
            carry = self.turn_over(self._play(carry, lambda c: True))
        else:
            carry = self._take_steps(carry, steps or self.horizon.every)
        carry, values = self.close_row(carry)
        return carry._replace(table=with_row(table, index, values))

    def _row(self, carry: Carry, index: Array, budget: Array) -> Carry:
        """Work on one row, unless the run is past it or has yet to reach it."""
        table, carry = carry.table, carry._replace(table=Record())
        current, before, every = carry.row == index, carry.totals.steps, self.horizon.every
        if self.horizon.steps:
            length = jnp.minimum(every, self.horizon.steps - index * every)
            steps = jnp.where(current, jnp.minimum(length - before, budget), 0)
            carry = self._take_steps(carry, steps, resumed=True)
            finished = current & (carry.totals.steps == length)
        else:
            carry = self._play(carry, lambda c: current & (c.totals.steps - before < budget))
            finished = current & carry.world.over
            carry = when(finished, self.turn_over, carry)
        carry, values = when(finished, lambda x: self.close_row(x[0]), (carry, row(table, index)))
        return carry._replace(table=with_row(table, index, values))

    def _take_steps(self, carry: Carry, steps: Any, *, resumed: bool = False) -> Carry:
        """Take a number of steps, across the ends of episodes.

        A `resumed` run may still owe the work at an episode's end, as a `FixedLoop` leaves it.
        """
        if not self.learning_agent.has_episode_work:
            return lax.fori_loop(0, steps, lambda _, c: self.restart(self.step(c)), carry)
        stop = carry.totals.steps + steps

        def more(carry: Carry) -> Array:
            return carry.totals.steps < stop

        def fragment(carry: Carry) -> Carry:
            carry = self._play(carry, more)
            return when(carry.world.over, self.turn_over, carry)

        return lax.while_loop(
            lambda c: more(c) | c.world.over if resumed else more(c), fragment, carry
        )

    def _play(self, carry: Carry, allowed: Callable[[Carry], Any]) -> Carry:
        """Take steps while they are allowed, until the episode is over."""
        return repeat_while(lambda c: ~c.world.over & allowed(c), self.step, carry)

    def step(self, carry: Carry) -> Carry:
        """Act and learn once. An episode that this ends is left `over`."""
        totals, cut = carry.totals, None
        if totals.score is not None:
            totals = totals._replace(
                score=self._source.score(totals.score, carry.learner, carry.world)
            )
        if self._cuts(carry.learner):
            cut = carry.row * self.horizon.every + totals.steps + 1 == self.horizon.steps
        learner, (step, world), info = self._interact(
            carry.streams, carry.learner, carry.world, cut
        )
        totals = totals._replace(
            steps=totals.steps + 1,
            info={key: total.add(info[key]) for key, total in totals.info.items()},
        )
        if self.horizon.steps:  # An episode's rewards are summed in the world.
            totals = totals._replace(rewards=totals.rewards.add(step.reward))
        if totals.latest is not None:
            latest = _kept(list(totals.latest), carry.world, learner, (step, world), info)
            totals = totals._replace(latest=cast_like(totals.latest, latest))
        highest = carry.highest.add(step)
        after = carry._replace(learner=learner, world=world, totals=totals, highest=highest)
        return cast_like(carry, after, only_weak=True)

    def _interact(
        self, streams: Streams, learner: Tree, world: World, cut: Any = None
    ) -> tuple[Tree, tuple[Transition, World], Info]:
        step, after = self._source.step(streams, learner, world)
        if self.time_limit is not None:
            after = after._replace(over=after.over | (after.t >= self.time_limit))
            step = step.replace(last=after.over)
        if cut is not None:
            step = step.replace(last=step.last | cut)
        key = key_at(streams.update, world.episode, world.t)
        learner, info = guards.learn(self.learning_agent, "observe", learner, step, key)
        return learner, (step, after), info

    def _begin(
        self, streams: Streams, learner: Tree, episode: Array, reset: Callable[[Array], Any]
    ) -> World:
        if self.origin is not None:
            reset = functools.partial(self.env.restart_midway, *self.origin)
        state, obs = guards.reset(self.env, reset, key_at(streams.reset, episode))
        rewards = Sum.zero(self.env.spec.reward_shape)
        world = World(state, obs, None, episode, jnp.int32(0), rewards, jnp.bool_(False))
        return self._source.ready(streams, learner, world)

    def turn_over(self, carry: Carry) -> Carry:
        """End the episode that is over, and begin the next."""
        return self.restart(carry._replace(learner=self._end_episode(carry.learner)), over=True)

    def _end_episode(self, learner: Tree) -> Tree:
        return cast_like(learner, guards.end_episode(self.learning_agent, learner), only_weak=True)

    def restart(self, carry: Carry, over: bool | None = None) -> Carry:
        """Count the episode and begin the next, if it is over."""

        def restart(parts: tuple[World, Totals]) -> tuple[World, Totals]:
            world, totals = parts
            new = self._begin(
                carry.streams,
                carry.learner,
                world.episode + 1,
                lambda key: self.env.restart(world.state, key),
            )
            return cast_like(world, new, only_weak=True), totals.with_episode(world)

        world, totals = when(over or carry.world.over, restart, (carry.world, carry.totals))
        return carry._replace(world=world, totals=totals)

    def close_row(self, carry: Carry) -> tuple[Carry, Record]:
        """The carry that begins the next row, and this one's measures."""
        values, diverged = rows.measure(self, carry)
        totals = jax.tree.map(jnp.zeros_like, carry.totals)
        return carry._replace(totals=totals, row=carry.row + 1, diverged=diverged), values

    def _cuts(self, learner: Tree) -> bool:
        """Whether the agent is shown the run's last step as a time limit."""
        wanted = self.horizon.steps is not None and not self.horizon.format_1
        return wanted and not can_stop_anywhere(self.learning_agent, learner)

    def finish(self, carry: Carry) -> Carry:
        """What is due after the last of `steps`, which may lie inside an episode."""
        learner = carry.learner
        if self._cuts(learner) and self.learning_agent.has_episode_work:
            learner = when(carry.world.t > 0, self._end_episode, learner)
        return carry._replace(learner=learner, table=rows.completed(self.measures, carry))


def _kept(
    names: list[str], before: World, learner: Tree, moved: tuple[Transition, World], info: Info
) -> Record:
    """The named parts of a step. See `measures.PER_STEP`."""
    step, after = moved
    step = step.replace(next_action=next_action_in(learner, step.next_action))
    parts = Record(
        transition=step, info=Record(info), env_state=before.state, next_env_state=after.state
    )
    return strongly_typed(Record({name: parts[name] for name in names}))
