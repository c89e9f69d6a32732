"""How long a run lasts, and how its measures divide it into rows."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from tdl.core import Agent, Env, checks

DEFAULT_INTERVALS = 100


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Horizon:
    """Either `episodes`, a row each, or `steps`, in rows of `every`. The last may be shorter."""

    episodes: int | None
    steps: int | None
    every: int

    format_1: ClassVar[bool] = False
    """Whether the run is to join a sweep stored in format 1. See `tdl.sweeps.results.upgrade`."""

    @classmethod
    def of(cls, episodes: int | None, steps: int | None, every: int | None) -> "Horizon":
        """Check a user's arguments, and fill in `every`."""
        if (episodes is None) == (steps is None):
            raise ValueError("give either episodes= or steps=")
        if episodes is not None:
            if every is not None:
                raise ValueError("every= goes with steps=; with episodes= each episode is measured")
            return cls(_static_count("episodes", episodes), None, 1)
        total = _static_count("steps", steps)
        every = -(-total // DEFAULT_INTERVALS) if every is None else _static_count("every", every)
        return cls(None, total, min(every, total))

    @property
    def rows(self) -> int:
        return self.episodes or -(-(self.steps or 0) // self.every)

    @property
    def lengths(self) -> np.ndarray:
        """How many episodes or steps each row has."""
        starts = np.arange(self.rows) * self.every
        return np.minimum((self.steps or self.rows) - starts, self.every)

    @property
    def uneven(self) -> bool:
        """Whether the last row is shorter than the others."""
        return bool((self.steps or 0) % self.every)

    def check(self, agent: Agent[Any], env: Env[Any]) -> None:
        """Raise if a run of this kind could hang, run out, or could never learn."""
        env.check_length(self.episodes, self.steps)
        if env.spec.time_limit is not None:
            return
        task = f"{type(env).__name__} has no time limit"
        if self.episodes:
            raise ValueError(f"{task}, so episodes= might never end: use steps=, or set a limit")
        if agent.needs_episode_ends:
            raise ValueError(f"{type(agent).__name__} stores whole episodes, but {task}")


def _static_count(name: str, value: Any) -> int:
    if checks.is_traced(value):
        raise TypeError(f"{name} sets the shape of the results, so under jit it must be static")
    value = checks.count(name, value)
    if not isinstance(value, int):
        raise TypeError(f"{name} must be one number, not {value!r}")
    return value
