"""The actor that waits for the return."""

from typing import Any, ClassVar

import jax.numpy as jnp

from tdl._jax.buffers import Buffer, repeat
from tdl.agents.actors import Actor, ActorState, state_value, td_error
from tdl.agents.episodic import Visit, episode_capacity, returns_to_go
from tdl.core import Array, Info, Spec, Transition, checks, field
from tdl.rules import (
    Point,
    ScalarOrSchedule,
    Weights,
    alpha_field,
    evaluate,
    flag_field,
    td_info,
)


class ReinforceState(ActorState):
    trajectory: ClassVar[tuple[str, ...]] = ("episode",)

    episode: Buffer  # of Visit


class Reinforce(Actor[ReinforceState]):
    """REINFORCE (Sutton & Barto, 2018, sections 13.3 and 13.4).

    For t = 0..T−1 in turn, once the episode has ended:

        δ = G_t − v(S_t)
        w ← w + α^w δ ∇v(S_t)
        θ ← θ + α γ^t δ ∇ ln π(A_t | S_t)

    With no baseline, v is 0. If a time limit ended the episode, G_T is v(S_T).

    Attributes:
        baseline: Whether v is learned.
        baseline_alpha: α^w, or a schedule.
        discounted: Whether there is the factor γ^t.
        capacity: The most steps in an episode. None is the spec's time limit, or else 10,000.
    """

    needs_episode_ends: ClassVar[bool] = True

    baseline: bool = flag_field(False)
    baseline_alpha: ScalarOrSchedule = alpha_field(0.1)
    discounted: bool = flag_field(True)
    capacity: int | None = field(default=None, static=True, check=checks.optional(checks.count))

    @property
    def predicts_values(self) -> bool:
        return self.baseline

    def init(self, key: Array, spec: Spec) -> ReinforceState:
        obs, zero = spec.blank_obs(), jnp.zeros(())
        visit = Visit(Point(obs, spec.blank_action()), zero, zero, Point(obs))
        critic = self.optimizer if self.baseline else None
        episode = Buffer.empty(episode_capacity(self.capacity, spec), visit)
        return self.init_state(
            ReinforceState,
            key,
            spec,
            critic,
            trace=False,
            critic_alpha=self.baseline_alpha,
            episode=episode,
        )

    def observe(
        self, state: ReinforceState, step: Transition, key: Array
    ) -> tuple[ReinforceState, Info]:
        info = td_info(*td_error(state.critic, step), evaluate(self.alpha, state.steps))
        here = Point(step.obs, step.need("action", self))
        visit = Visit(here, step.reward, step.discount, Point(step.next_obs))
        return state.advance(episode=state.episode.push(visit)), info

    def owes_episode_work(self, state: ReinforceState) -> Array:
        return state.episode.length > 0

    def end_episode(self, state: ReinforceState) -> ReinforceState:
        episode = state.episode
        returns, final = returns_to_go(episode), episode[episode.length - 1].there.obs
        alpha = evaluate(self.alpha, state.steps) * episode.poison
        baseline_alpha = evaluate(self.baseline_alpha, state.steps)

        def update(t: Array, learned: tuple[Weights, Any, Array]) -> tuple[Weights, Any, Array]:
            (actor, critic, gamma_t), visit = learned, episode[t]
            rewards, discount = returns(t)
            delta = (
                rewards
                + discount * state_value(critic, final)
                - state_value(critic, visit.here.obs)
            )
            if critic is not None:
                x = critic.gradient(Point(visit.here.obs))
                critic, _ = critic.step(self.optimizer, baseline_alpha, delta, along=x)
            g = self.score(state.replace(actor=actor), visit.here, delta, gamma_t)
            actor, _ = actor.step(self.optimizer, alpha, delta, along=g)
            return actor, critic, gamma_t * visit.discount if self.discounted else gamma_t

        first = (state.actor, state.critic, jnp.ones(()))
        actor, critic, _ = repeat(0, episode.length, update, first)
        return state.replace(actor=actor, critic=critic, episode=episode.cleared())
