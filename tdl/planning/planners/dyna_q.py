"""Dyna-Q and Dyna-Q+."""

from typing import Any, ClassVar, Generic, TypeVar

import jax.numpy as jnp
import numpy as np

from tdl.agents.base import ValueAgent, policy_field, report, tick
from tdl.core import Array, Info, Outcome, Scalar, Spec, Target, Transition, checks, field
from tdl.planning.models.base import ModelState
from tdl.planning.models.memory import Visits
from tdl.planning.models.tables import LastOutcome, TableModel
from tdl.planning.planners.base import CHUNKS, Planner, PlanningState, plan_in_chunks
from tdl.policies import EpsilonGreedy, Policy
from tdl.rules.weights import Point, Weights

State = TypeVar("State", bound=PlanningState)


class QPlanner(Planner, ValueAgent[State], Generic[State]):
    """A planner that estimates q_* by one-step backups, whatever its policy."""

    action_values: ClassVar[bool] = True

    policy: Policy = policy_field(EpsilonGreedy())

    @property
    def target(self) -> Target:
        return Target(optimal=True)

    def _init_planning(self, key: Array, spec: Spec) -> dict[str, Any]:
        """The fields of a `PlanningState` before any learning."""
        fields = self._init(key, spec, trace=False)
        return {**fields, "model": self._init_model(key, spec), "planning_updates": jnp.int32(0)}

    def _expected_target(self, model: ModelState, weights: Weights, at: Point) -> Array:
        """The mean of `q_target` under the model."""
        assert isinstance(self.model, TableModel)
        assert at.action is not None
        return self.model.expect(model, at.obs, at.action, lambda then: q_target(weights, then))


def q_target(weights: Weights, then: Outcome) -> Array:
    """R + γ max_a q(S′, a), for a step that is real or imagined."""
    return then.reward + then.discount * weights.read(Point(then.obs)).max()


class DynaQ(QPlanner[PlanningState]):
    """Dyna-Q, and with a bonus Dyna-Q+ (Sutton & Barto, 2018, sections 8.2 and 8.3).

        q(S, A) ← q(S, A) + α (R + γ max_a q(S′, a) − q(S, A))

    That update is made from each real step, and then `planning_steps` times from the model, each
    time at a state seen before and an action tried there. With none it is Q-learning.

    Attributes:
        bonus: κ. Planning adds κ√τ to the reward, where τ counts the real steps since the pair
            was tried. Above 0, it also plans with the untried actions of the states seen.
        expected: Whether planning takes the mean over a table model's outcomes in place of a
            sample (section 8.5), which has no noise but costs as much as there are outcomes.
    """

    bonus: Scalar = field(default=0.0, check=checks.non_negative)
    expected: bool = field(default=False, static=True, check=checks.flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        has_bonus = not checks.is_traced(self.bonus) and np.any(self.bonus)
        if (has_bonus or self.expected) and not isinstance(self.model, TableModel):
            raise ValueError(
                f"{'a bonus' if has_bonus else 'expected=True'} needs a table model, "
                f"such as Counts(), and not {type(self.model).__name__}"
            )

    def init(self, key: Array, spec: Spec) -> PlanningState:
        return PlanningState(**self._init_planning(key, spec))

    def update(
        self, state: PlanningState, step: Transition, key: Array
    ) -> tuple[PlanningState, Info]:
        alpha, weights, here = self._alpha(state), state.weights, self._here(step)
        target = q_target(weights, Outcome(step.next_obs, step.reward, discount=step.discount))
        direct = report(target - weights.read(here), weights.read(here), alpha)
        state = state.replace(weights=self._move(weights, alpha, here, target))
        state, info = self._learn_and_plan(state, step, key, direct)
        return state.replace(steps=tick(state.steps)), info

    def _plan(self, state: PlanningState, stream: Array, steps: Array) -> tuple[Any, Array]:
        model, memory, alpha = state.model, state.model.memory, self._alpha(state)

        def imagine(u: Array, key: Array) -> tuple[Point, Any, Outcome]:
            if isinstance(memory, Visits):
                pair = memory.recall(u, untried=self.bonus > 0)
                bonus = self.bonus * jnp.sqrt(memory.age(*pair).astype(float))
            else:
                pair, bonus = memory.recall(u), jnp.zeros(())
            then = self.model.sample(model, *pair, key)
            return Point(*pair), bonus, then._replace(reward=then.reward + bonus)

        def learn(imagined: tuple[Point, Any, Outcome], weights: Weights) -> Weights:
            at, bonus, then = imagined
            if self.expected:
                target = self._expected_target(model, weights, at) + bonus
            else:
                target = q_target(weights, then)
            return self._move(weights, alpha, at, target)

        # Samples that go unused cost next to nothing from this table, but not from other models.
        sizes = CHUNKS if isinstance(self.model, LastOutcome) else CHUNKS[-1:]
        weights = plan_in_chunks(stream, steps, imagine, learn, state.weights, sizes)
        return state.replace(weights=weights), steps
