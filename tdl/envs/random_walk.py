"""The random walk of Sutton & Barto (2018), examples 7.1 and 9.1."""

import jax.numpy as jnp
import numpy as np

from tdl.core import Array, Env, FiniteModel, Outcome, Spec, checks, field, random
from tdl.exact.chains import check_size


class RandomWalk(Env[Array]):
    """A walk along a row of states, from the middle one until it leaves by either end.

    Leaving pays −1 on the left and +1 on the right. There is no choice of action.

    Attributes:
        states: The length of the row. The walk starts at index (states − 1) // 2.
        jump: Each step goes to one of the `jump` nearest places on either side, all equally likely.
        time_limit: None is 30 times the mean length of a walk, which about 1 in 10¹⁶ exceeds.
    """

    states: int = field(default=19, static=True, check=checks.count)
    jump: int = field(default=1, static=True, check=checks.count)
    time_limit: int | None = field(default=None, static=True, check=checks.optional(checks.count))

    @property
    def spec(self) -> Spec:
        variance = (self.jump + 1) * (2 * self.jump + 1) / 6
        mean_length = (self.states + self.jump) ** 2 / (4 * variance)
        limit = min(max(round(30 * mean_length), 100), 2**31 - 1)
        branching = min(2 * self.jump, self.states)
        return Spec(states=self.states, branching=branching, time_limit=self.time_limit or limit)

    def reset(self, key: Array) -> tuple[Array, Array]:
        middle = jnp.int32((self.states - 1) // 2)
        return middle, middle

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        move = random.below(random.uniform(key), 2 * self.jump) - self.jump
        place = state + move + (move >= 0)
        left, right = place < 0, place >= self.states
        state = jnp.clip(place, 0, self.states - 1)
        return state, Outcome(state, right.astype(float) - left, terminal=left | right)

    def model(self) -> FiniteModel:
        check_size(self.spec, 2 * self.jump)
        moves = np.r_[-self.jump : 0, 1 : self.jump + 1]
        places = np.arange(self.states)[:, None, None] + moves
        left, right = places < 0, places >= self.states
        return FiniteModel(
            successors=places.clip(0, self.states - 1),
            probabilities=~(left | right) / len(moves),
            rewards=right.mean(-1) - left.mean(-1),
            start=(np.arange(self.states) == (self.states - 1) // 2).astype(float),
            terminal=np.zeros(self.states, bool),
            gamma=float(self.gamma),
        )
