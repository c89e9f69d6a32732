"""`check_env`."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tdl.core import (
    Agent,
    Array,
    Env,
    Info,
    Playback,
    Spec,
    Transition,
    Tree,
    checks,
    field,
    guards,
)
from tdl.core.random import key_at
from tdl.loop import trial
from tdl.loop.pairing import check_kind
from tdl.testing import programs
from tdl.testing.report import Checks, Failed, Report, Undecided, run_checks

STREAM = np.zeros(2, np.uint32)


def check_env(env: Env[Any], *, skip: Iterable[str] = ()) -> Report:
    """Test an environment against the contract, on 2,000 steps with random actions.

    | Check | The environment must |
    |---|---|
    | `jit` | Run with its fields traced, match its spec's shapes, and keep its state's types |
    | `pure` | Do the same when called again |
    | `vmap` | Run on a batch of seeds and settings |
    | `ranges` | Give finite numbers, observations within the spec, and discounts from 0 to 1 |
    | `time_limit` | Not report its time limit as a terminal state |
    | `model` | Start, move, pay and end as its `model()` says |
    | `engines` | Do the same on both engines |

    Args:
        env: An instance.
        skip: Checks to leave out.

    Returns:
        How each check went. One that cannot tell is skipped, with the reason.

    Raises:
        ContractError: For the first check that fails, with the cause and the fix.
    """
    check_kind(env)
    jaxpr = functools.cache(lambda: programs.trace(_one_step, env))
    walk = functools.cache(lambda: jax.device_get(trial.walk(env, STREAM)))

    def pure() -> None:
        programs.check_pure(_one_step, env, jaxpr())
        if not programs.identical(walk(), trial.walk(env, STREAM)):
            raise Failed(
                f"two walks in {type(env).__name__} with the same keys differed: look for a "
                "callback that draws random numbers or keeps a state of its own"
            )

    def engines() -> None:
        measures = {"the observations' mean size": "seen", "the mean reward": "paid"}
        watcher = Watcher(spec=env.spec)
        programs.compare_engines(watcher, env, measures=measures, **programs.briefly(env))

    tests: Checks = {
        "jit": jaxpr,
        "pure": pure,
        "vmap": lambda: programs.check_vmap(_one_step, env),
        "ranges": lambda: _check_ranges(env, walk()),
        "time_limit": lambda: _check_time_limit(env, walk()),
        "model": lambda: _check_model(env, walk()),
        "engines": engines,
    }
    return run_checks(tests, skip)


def _one_step(env: Env[Any], key: Array) -> Tree:
    name, spec, env = type(env).__name__, guards.spec_of(env), env.draw(key)
    first, action = guards.reset(env, env.reset, key), trial.sample(key, spec, "action")
    state, outcome = programs.unchanged(
        f"{name}.step", lambda old: guards.step(env, old, action, key), first[0]
    )
    again = guards.reset(env, lambda key: env.restart(state, key), key)
    return first, outcome, guards.same_types(f"{name}.restart", first[0], again[0]), again[1]


def _check_ranges(env: Env[Any], seen: trial.Walk) -> None:
    name, spec, after = type(env).__name__, env.spec, seen.outcome
    obs = np.concatenate([seen.obs, after.obs[~after.terminal.astype(bool)]])
    obs = obs.reshape(len(obs), -1)
    for what, values in (("a reward", after.reward), ("an observation", obs)):
        if not np.isfinite(values).all():
            raise Failed(f"{name} gave {what} that is NaN or infinite")
    checks.fraction(f"the discount that {name}.step gives", after.discount)
    if spec.states is not None:
        trial.check_states(env, seen)
    for option, sign in (("low", -1), ("high", 1)):
        if (bound := getattr(spec, option)) is not None:
            bound = np.asarray(bound)
            if len(beyond := np.argwhere(sign * (obs - bound) > 1e-5 * abs(bound))):
                row, entry = beyond[0]
                raise Failed(
                    f"entry {entry} of an observation of {name} was {obs[row, entry]:.6g}, beyond "
                    f"the spec's {option}={bound[entry]:.6g}. Features are laid out within the "
                    "bounds, so widen those or clip the observation"
                )


def _episodes(env: Env[Any], seen: trial.Walk) -> list[tuple[int, int]]:
    """The first and last step of each whole episode."""
    episodes, first = [], 0
    for t, over in enumerate(np.logical_or(seen.outcome.terminal, seen.outcome.truncated)):
        if over or t - first + 1 == env.spec.time_limit:
            episodes.append((first, t))
            first = t + 1
    return episodes


def _check_time_limit(env: Env[Any], seen: trial.Walk) -> None:
    """Suspect a clock if every episode ends in a terminal state at the limit, at varied places."""
    if isinstance(env, Playback):
        raise Undecided("recorded steps have no time limit of their own")
    limit, after = env.spec.time_limit, seen.outcome
    ends = [last for first, last in _episodes(env, seen) if last - first + 1 == limit]
    if ends and not after.terminal[ends].all():
        return
    if len(ends) < 10:
        raise Undecided("too few episodes reached a time limit")
    # A real end differs from the places where episodes go on, if only by the time that it shows.
    ordinary = {obs.tobytes() for obs in np.asarray(seen.obs, after.obs.dtype)}
    if env.spec.states is not None and not any(after.obs[t].tobytes() in ordinary for t in ends):
        return
    raise Failed(
        f"{type(env).__name__} sets terminal whenever it reaches its time limit, so agents learn "
        "that the state there is worth nothing. Leave the limit to the spec, or set truncated. If "
        'the task really ends there, pass skip="time_limit"'
    )


def _check_model(env: Env[Any], seen: trial.Walk) -> None:
    env, name = env.draw(key_at(jnp.asarray(STREAM), 3)), type(env).__name__
    if not env.has_model or (model := env.model()) is None:
        raise Undecided("there is no model of the observed states")
    if model.rewards.shape != (wanted := (env.spec.states, env.spec.actions)):
        raise Failed(f"{name}.model has rewards of shape {model.rewards.shape}, not {wanted}")
    s, a, after, fix = seen.obs, seen.action, seen.outcome, "Runs are scored against the model"
    starts = s[[0, *(first for first, _ in _episodes(env, seen))]]
    if (bad := starts[model.start[starts] == 0]).size:
        raise Failed(f"{name} started in state {bad[0]}, where its model never does. {fix}")
    successors = model.successors[s, a]
    onward = model.probabilities[s, a] * ~model.terminal[successors]
    arrival = (onward * (successors == after.obs[:, None])).sum(1)
    if (bad := np.flatnonzero(np.where(after.terminal, 1 - onward.sum(1), arrival) < 1e-12)).size:
        t = bad[0]
        result = "ended the episode" if after.terminal[t] else f"led to state {after.obs[t]}"
        raise Failed(f"action {a[t]} in state {s[t]} {result}, which {name}.model rules out. {fix}")
    surprises = {  # Each has a mean of 0, whatever came before it.
        "rewards": (after.reward - model.rewards[s, a], abs(model.rewards).max()),
        "next states": (
            np.where(after.terminal, 0, after.obs + 1) - (onward * (successors + 1)).sum(1),
            len(model.start),
        ),
    }
    pairs = s * env.spec.actions + a
    for what, (x, scale) in surprises.items():
        for groups in (a, pairs):
            total, squares = np.bincount(groups, x), np.bincount(groups, x**2)
            # Six standard deviations, and room for outcomes too rare to have been seen.
            if (abs(total) > 6 * np.sqrt(squares) + 10 * scale).any():
                raise Failed(f"the {what} of {name} differ on average from its model's. {fix}")


class Watcher(Agent[Array]):
    """Acts at random, and reports what it sees."""

    spec: Spec = field(static=True)

    def init(self, key: Array, spec: Spec) -> Array:
        return jnp.zeros(())  # Never used, but a Horde needs something to copy.

    def predict(self, state: Array, obs: Array) -> Array:
        return jnp.zeros(())

    def act(self, state: Array, obs: Array, key: Array) -> Array:
        return trial.sample(key, self.spec, "action")

    def update(self, state: Array, step: Transition, key: Array) -> tuple[Array, Info]:
        return state, {"seen": jnp.sum(abs(jnp.asarray(step.next_obs, float))), "paid": step.reward}
