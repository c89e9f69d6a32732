"""gymnax's MinAtar games, corrected where they leave the rules of Young & Tian's own.

Each game's class is made on first use, because importing gymnax starts the JAX backend.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from tdl.core import Array


class AsterixRules:
    """An entity enters a free row, or else not at all. gymnax's may wipe out one in a taken row."""

    def step_env(self: Any, key: Array, state: Any, action: Array, params: Any) -> tuple[Any, ...]:
        from gymnax.environments.minatar import asterix

        state = asterix.step_agent(self._spawn(key, state), self.action_set[action])
        state, reward, terminal = asterix.step_entities(state)
        state = asterix.step_timers(state, params).replace(time=state.time + 1, terminal=terminal)
        return self.get_obs(state), state, reward, terminal, {}

    def _spawn(self, key: Array, state: Any) -> Any:
        side, kind, place = jax.random.uniform(key, (3,))
        rightward, gold, due = side < 1 / 2, kind < 1 / 3, state.spawn_timer == 0
        free = state.entities[:, 4] == 0
        chosen = due & free & (jnp.cumsum(free) == 1 + jnp.floor(place * free.sum()))
        # Each row's entity is [x, y, rightward, gold, present].
        new = jnp.broadcast_arrays(jnp.where(rightward, 0, 9), jnp.arange(1, 9), rightward, gold, 1)
        return state.replace(
            entities=jnp.where(chosen[:, None], jnp.stack(new, 1), state.entities),
            spawn_timer=jnp.where(due, state.spawn_speed, state.spawn_timer),
        )


class SeaquestRules:
    """Entities are rows of [x, y, rightward, steps until it moves, steps until it fires]."""

    def _step_divers(self, state: Any, params: Any) -> Any:
        """If there is no room for all the divers that are met, the newest board first."""
        from gymnax.environments.minatar import seaquest_helpers as lists

        x, y, rightward, wait = state.divers.T
        present, ahead = (
            lists.active_mask(state.divers_count),
            x + (2 * rightward - 1) * (wait == 0),
        )
        met = present & (y == state.sub_y) & ((x == state.sub_x) | (ahead == state.sub_x))
        boards = met & (state.diver_count + jax.lax.cumsum(1 * met, reverse=True) <= 6)
        left = lists.compact(state.divers, present & ~boards)
        divers, count = lists.move_entities(*left, params.diver_move_interval)
        aboard = state.diver_count + boards.sum()
        return state.replace(divers=divers, divers_count=count, diver_count=aboard)

    def _step_enemy_subs(self, state: Any, params: Any) -> tuple[Any, Array, Array]:
        """A submarine that runs into a bullet still fires the shot that was due."""
        from gymnax.environments.minatar import seaquest_helpers as lists

        subs, count = lists.move_entities(state.e_subs, state.e_subs_count, state.move_speed)
        fires = lists.active_mask(count) & (subs[:, 4] == 0)
        shots, count = lists.append_many(state.e_bullets, state.e_bullet_count, subs[:, :3], fires)
        state, reward, terminal = super()._step_enemy_subs(state, params)  # type: ignore[misc]
        return state.replace(e_bullets=shots, e_bullet_count=count), reward, terminal


RULES: dict[str, tuple[type, ...]] = {
    "Asterix": (AsterixRules,),
    "Breakout": (),
    "Freeway": (),
    "Seaquest": (SeaquestRules,),
    "SpaceInvaders": (),
}


@functools.cache
def __getattr__(game: str) -> type:
    """A game's class, as an attribute of this module so that it can be pickled."""
    if game not in RULES:
        raise AttributeError(game)
    from gymnax.environments import minatar

    return type(game, (*RULES[game], getattr(minatar, f"Min{game}")), {"__module__": __name__})
