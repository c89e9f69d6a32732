"""The Boyan chain, as in the paper on linear Dyna (Sutton et al., 2008)."""

import jax.numpy as jnp
import numpy as np

from tdl.core import Array, Env, FiniteModel, Outcome, Spec, checks, field, memory, random
from tdl.exact.chains import check_size

PEAK_SPACING = 4


class BoyanChain(Env[Array]):
    """A descent from state `states` − 1 to the terminal state 0, with no choice of action.

    From s > 2 it goes to s − 1 or s − 2 with equal chance, and pays −3. The step from 2 to 1 pays
    −2, and that from 1 to 0 pays nothing. So with γ = 1, v(s) = −2 (s − 1) for s ≥ 1.
    """

    states: int = field(default=99, static=True, check=checks.whole(3))

    @property
    def spec(self) -> Spec:
        return Spec(states=self.states, branching=2, time_limit=self.states - 1)

    @property
    def feature_matrix(self) -> np.ndarray:
        """Triangles with peaks at states 2, 6, 10, …, as [states, features]: 25 for 99 states.

        States 0 and 1 have no features, so the undiscounted values can be represented exactly.
        """
        size = 24 * self.states**2 // PEAK_SPACING
        memory.require(size, f"the features of {self.states:,} states", "use fewer states")
        s = np.arange(self.states)[:, None]
        peaks = np.arange(2, self.states + PEAK_SPACING - 1, PEAK_SPACING)
        return np.maximum(1 - abs(s - peaks) / PEAK_SPACING, 0) * (s >= 2)

    def reset(self, key: Array) -> tuple[Array, Array]:
        top = jnp.int32(self.states - 1)
        return top, top

    def step(self, state: Array, action: Array, key: Array) -> tuple[Array, Outcome]:
        after = jnp.maximum(state - 1 - ((state > 2) & (random.uniform(key) < 0.5)), 0)
        reward = jnp.where(state > 2, -3.0, jnp.where(state == 2, -2.0, 0.0))
        return after, Outcome(after, reward, terminal=after == 0)

    def model(self) -> FiniteModel:
        check_size(self.spec)
        s = np.arange(self.states)
        return FiniteModel(
            successors=np.stack([s - 1, s - 1 - (s > 2)], -1).clip(0)[:, None],
            probabilities=np.full((self.states, 1, 2), 0.5),
            rewards=np.select([s > 2, s == 2], [-3.0, -2.0])[:, None],
            start=(s == self.states - 1).astype(float),
            terminal=s == 0,
            gamma=float(self.gamma),
        )
