"""The short corridor of Sutton & Barto (2018), example 13.1."""

import jax.numpy as jnp
import numpy as np

from tdl._jax.indexing import take
from tdl.core import Array, Env, FiniteModel, Outcome, Spec, checks, field

GOAL = 3
SUCCESSORS = np.array([[0, 1], [2, 0], [1, GOAL]], np.int32)  # [place, action]


class ShortCorridor(Env[Array]):
    """Three places in a row that look the same. Every step pays −1, until the right-hand exit.

    Action 0 is left and 1 is right, but in the middle place they are swapped. Going right with
    probability p is worth (2p − 4) / (p (1 − p)) from the start, which is best at p = 2 − √2.

    Attributes:
        aliased: Every observation is 0. If False, it is the place.
    """

    aliased: bool = field(default=True, static=True, check=checks.flag)
    time_limit: int | None = field(default=1000, static=True, check=checks.optional(checks.count))

    @property
    def spec(self) -> Spec:
        return Spec(
            states=1 if self.aliased else GOAL, actions=2, branching=1, time_limit=self.time_limit
        )

    def reset(self, key: Array) -> tuple[Array, Array]:
        return jnp.int32(0), jnp.int32(0)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        after = take(jnp.asarray(SUCCESSORS), (state, action))
        place = jnp.minimum(after, GOAL - 1)
        obs = jnp.int32(0) if self.aliased else place
        return place, Outcome(obs, jnp.asarray(-1.0), terminal=after == GOAL)

    def model(self) -> FiniteModel:
        """The dynamics of the three places, whether or not an agent can tell them apart."""
        successors = SUCCESSORS[..., None]
        return FiniteModel(
            successors=np.minimum(successors, GOAL - 1),
            probabilities=(successors != GOAL).astype(float),
            rewards=np.full((GOAL, 2), -1.0),
            start=np.eye(GOAL)[0],
            terminal=np.zeros(GOAL, bool),
            gamma=float(self.gamma),
        )

    @property
    def has_model(self) -> bool:
        """One estimate for all three places has no true value to be scored against."""
        return not self.aliased
