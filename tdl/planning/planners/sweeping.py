"""Prioritized sweeping."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from tdl.core import Array, Info, Scalar, Spec, Transition, checks, field
from tdl.planning.models.counts import Counts
from tdl.planning.models.tables import TableModel
from tdl.planning.planners.base import PlanningState, model_field
from tdl.planning.planners.dyna_q import QPlanner
from tdl.planning.planners.queues import Predecessors, PriorityQueue
from tdl.rules import Point, ScalarOrSchedule, Weights, alpha_field, td_info


class SweepingState(PlanningState):
    real: ClassVar[tuple[str, ...]] = (*PlanningState.real, "predecessors")

    queue: PriorityQueue  # of the pairs, numbered s · A + a
    predecessors: Predecessors


class PrioritizedSweeping(QPlanner[SweepingState]):
    """Prioritized sweeping (Sutton & Barto, 2018, section 8.4), with expected updates.

        δ(s, a) = E[R + γ max_a′ q(S′, a′) | s, a] − q(s, a), under the model
        q(s, a) ← q(s, a) + α δ(s, a)

    A real step only teaches the model, and queues its pair at priority |δ|. Then up to
    `planning_steps` times, the most urgent pair is updated and its state's predecessors are
    queued. The pair is queued again too, for what an α below 1 leaves of its error.

    Attributes:
        threshold: θ. An error no larger than this is not queued.
    """

    alpha: ScalarOrSchedule = alpha_field(1.0)
    model: TableModel = model_field(Counts(), TableModel)
    threshold: Scalar = field(default=1e-6, check=checks.non_negative)

    def init(self, key: Array, spec: Spec) -> SweepingState:
        state = self.init_state(SweepingState, key, spec, queue=None, predecessors=None)
        assert spec.states is not None
        return state.replace(
            queue=PriorityQueue.of(jnp.zeros(spec.states * spec.actions)),
            predecessors=Predecessors.empty(spec.states, self.model.slots(spec)),
        )

    def update(self, state: SweepingState, step: Transition, key: Array) -> tuple[Any, Info]:
        direct = td_info(*self.td_error(state, step), self.step_size(state))
        state, info = self._learn_and_plan(state, step, key, direct)
        return state.advance(), info

    def _noticed(self, state: SweepingState, step: Transition) -> SweepingState:
        step = self.model.plain(state.spec, step)
        pair = step.obs * state.spec.actions + step.action
        slot = self.model.slot(state.model, step.obs, step.action, step.next_obs)
        return state.replace(
            predecessors=state.predecessors.link(slot, pair, step.next_obs),
            queue=self._enqueue(state, state.weights, pair, state.queue),
        )

    def _plan(self, state: SweepingState, stream: Array, steps: Array) -> tuple[Any, Array]:
        def update(carry: tuple[Array, Weights, PriorityQueue]) -> Any:
            done, weights, queue = carry
            pair = queue.first
            at = _point(state, pair)
            target = self._expected_target(state.replace(weights=weights), at)
            weights = self.move(weights, self.step_size(state), at, target)

            def enqueue(pair: Array, queue: PriorityQueue) -> PriorityQueue:
                return self._enqueue(state, weights, pair, queue)

            queue = queue.set(pair, self._priority(state, weights, pair))
            return done + 1, weights, state.predecessors.fold(at.obs, enqueue, queue)

        done, weights, queue = lax.while_loop(
            lambda c: (c[0] < steps) & (c[2].highest > 0),
            update,
            (jnp.int32(0), state.weights, state.queue),
        )
        return state.replace(weights=weights, queue=queue), done

    def _start_over(self, state: SweepingState, key: Array) -> SweepingState:
        state = super()._start_over(state, key)
        tried = state.model.memory.times.ravel() > 0
        pairs = jnp.arange(len(tried), dtype=jnp.int32)
        priorities = jax.vmap(lambda pair: self._priority(state, state.weights, pair))(pairs)
        return state.replace(queue=PriorityQueue.of(jnp.where(tried, priorities, 0)))

    def _priority(self, state: SweepingState, weights: Weights, pair: Array) -> Array:
        """|δ|, or 0 if that is within the threshold. A NaN comes first, and so shows in q."""
        at = _point(state, pair)
        size = abs(self._expected_target(state.replace(weights=weights), at) - weights.read(at))
        return jnp.where(size <= self.threshold, 0, jnp.where(jnp.isnan(size), jnp.inf, size))

    def _enqueue(
        self, state: SweepingState, weights: Weights, pair: Array, queue: PriorityQueue
    ) -> PriorityQueue:
        """A pair that is in the queue already keeps the higher of its two priorities."""
        return queue.set(pair, jnp.maximum(queue[pair], self._priority(state, weights, pair)))


def _point(state: SweepingState, pair: Array) -> Point:
    actions = jnp.int32(state.spec.actions)
    return Point(lax.div(pair, actions), lax.rem(pair, actions))
