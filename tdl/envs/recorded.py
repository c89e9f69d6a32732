"""A user's own data, as a task to run and sweep on."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tdl import returns
from tdl._jax.indexing import row
from tdl.core import Array, Playback, Realised, Scalar, Spec, Transition, checks, field, recordings


class Recorded(Playback):
    """Recorded steps, played in order. All the runs of a sweep read one copy of them.

    Actions are the recorded ones, whatever the agent's policy. The final step ends an episode.

    Attributes:
        transitions: As for `tdl.replay`. Reward and discount may have a last axis of predictions.
        gamma: Multiplies the recorded discounts.
        tolerance: A step is scored only if what was not recorded of its return, past a time limit
            or the end of the data, is discounted to this or less.
        like: The spec of the task that the data came from. By default the numbers of states and
            actions, and the bounds, are the least that hold the data.
        breaks: What to do where a row is not `last` and the next does not go on from it: "error",
            or "cut" to treat it as a time limit.
    """

    transitions: Transition = field(kw_only=False, repr=False)
    tolerance: Scalar = field(default=1e-3, check=checks.fraction)
    like: Spec | None = field(
        default=None, static=True, check=checks.optional(checks.instance(Spec, "env.spec"))
    )
    breaks: str = field(default="error", static=True, check=recordings.check_breaks)
    _realised: Realised = field(init=False, repr=False)
    _spec: Spec = field(static=True, init=False, repr=False)
    _size: tuple[int, int] = field(static=True, init=False, repr=False)  # episodes and steps

    def __post_init__(self) -> None:
        super().__post_init__()
        if checks.is_traced(self.transitions):
            raise ValueError("Recorded reads its data on the host: make it outside jit and vmap")
        with jax.ensure_compile_time_eval():
            steps, columns = recordings.stacked(self.transitions, self.like)
            steps = jax.tree.map(jnp.asarray, steps)
            if not steps.reward.size * steps.discount.size:
                raise ValueError("there are no steps to play")
            if not np.isfinite(steps.next_obs).all():
                steps = jax.vmap(recordings.tidy)(steps)
            for name in ("obs", "action", "reward", "next_obs"):
                if (x := getattr(steps, name)) is not None and not np.isfinite(x).all():
                    checks.finite(name, x)
            spec = self.like or _least_spec(steps)
            recordings.check_fit(steps, spec)
            last = recordings.cut(steps, self.breaks, columns).last
            steps = steps.replace(last=returns.stops(jnp.asarray(last)))
        ends = np.flatnonzero(steps.last)
        longest = int(np.diff(ends, prepend=-1).max())
        spec = dataclasses.replace(
            spec, time_limit=longest, predictions=recordings.predictions_in(steps)
        )
        realised = _realise(steps.reward, steps.discount * self.gamma, steps.last, self.tolerance)
        size = len(ends), len(steps.last)
        self._derive(transitions=steps, _realised=realised, _spec=spec, _size=size)

    @property
    def spec(self) -> Spec:
        return self._spec

    def check_length(self, episodes: int | None, steps: int | None) -> None:
        for name, wanted, held in zip(
            ("episodes", "steps"), (episodes, steps), self._size, strict=True
        ):
            if (wanted or 0) > held:
                raise ValueError(f"{name}={wanted} is more than the {held} that were recorded")

    def read(self, index: Array) -> tuple[Transition, Realised]:
        step, realised = row((self.transitions, self._realised), index)
        obs, action, number = self.spec.blank_obs(), self.spec.blank_action(), jnp.zeros(())
        kinds = {"obs": obs, "next_obs": obs, "action": action, "next_action": action}
        fields = {
            name: x.astype(kinds.get(name, number).dtype)
            for name, x in vars(step).items()
            if x is not None and name != "last"
        }
        return step.replace(**fields | {"discount": self.gamma * fields["discount"]}), realised


@jax.jit
def _realise(reward: Array, discount: Array, last: Array, tolerance: Scalar) -> Realised:
    realised = returns.lambda_returns(reward, discount, 0, 1, last)
    # The weight that each return would put on a value where its record stops.
    unseen = returns.lambda_returns(jnp.zeros_like(realised), discount, 1, 1, last)
    return Realised(realised, unseen <= tolerance)


def _least_spec(steps: Transition) -> Spec:
    obs, fields = np.asarray(steps.obs), dict[str, Any]()
    if obs.ndim == 1 and obs.dtype.kind in "iu":
        fields["states"] = max(obs.max(), np.max(steps.next_obs), 0) + 1
    elif steps.next_obs.shape == obs.shape:
        low, high = _bounds(obs, np.asarray(steps.next_obs))
        fields |= {"obs_shape": obs.shape[1:], "low": low, "high": high}
    else:
        raise ValueError(f"obs has shape {obs.shape}, but next_obs has {steps.next_obs.shape}")
    actions = [np.asarray(x) for x in (steps.action, steps.next_action) if x is not None]
    if actions and actions[0].dtype.kind == "f":
        low, high = _bounds(actions[0])
        fields |= {"action_shape": actions[0].shape[1:], "action_low": low, "action_high": high}
    elif actions:
        fields["actions"] = max(0, *(int(x.max()) for x in actions)) + 1
    return Spec(**fields)


def _bounds(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's range over time. One that never varies gets a width of 1 all the same."""
    low = np.min([x.min(0) for x in arrays], 0).astype(float)
    high = np.max([x.max(0) for x in arrays], 0).astype(float)
    return low, np.where(high > low, high, low + 1)
