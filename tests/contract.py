"""What every agent must do. test_contract.py applies it to each one that is exported."""

import contextlib
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np

import tdl
from tdl.sweeps.grid.paths import Setup, assign
from tdl.testing import check_agent
from tdl.testing.agents import fingerprint, one_step
from tdl.testing.programs import compare_engines

SEEDS, EPISODES = 2, 6


def small_mdp(**options):
    """Four states and two actions. Some episodes terminate, and some meet the time limit."""
    rng = np.random.default_rng(0)
    return tdl.envs.FiniteMDP(
        transitions=rng.dirichlet(np.ones(5), (5, 2)),
        rewards=rng.normal(size=(5, 2)),
        start=[0.25, 0.25, 0.25, 0.25, 0],
        terminal=[False, False, False, False, True],
        **{"gamma": 0.9, "time_limit": 7} | options,
    )


@contextlib.contextmanager
def quick_compilation():
    """Without LLVM's optimisations, which cost far more than they save on runs this short."""
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", False)


@quick_compilation()
def check_contract(agent, env, axes, compilations, undecided=frozenset(), **horizon):
    """All the checks, at the cost of compiling one update, `run`, and a sweep on each engine.

    `axes` are numeric and change what the agent predicts; None leaves out the sweeps.
    `compilations` is the fixture. Just the checks in `undecided` may be skipped.
    """
    report = check_agent(agent, env, skip="engines")  # They are compared next, on a whole grid.
    assert {name for name in report if report[name] != "passed"} == {"engines", *undecided}, report
    check_types(agent, getattr(env, "spec", env))
    if axes is None:
        return
    horizon = horizon or {"episodes": EPISODES}
    options = {"measures": {"estimate": fingerprint(agent, env.spec)}, **horizon}
    options["measures"]["paid"] = "episode_return" if "episodes" in horizon else "reward"
    result = compare_engines(agent, env, axes, seeds=SEEDS, **options)
    assert not result.diverged.any()
    for path in axes:
        assert result.estimate.std(path).any(), f"{path} has no effect, so it tests nothing"
    check_sweep_is_a_loop(result, agent, env, axes, options, compilations)
    check_new_numbers_compile_nothing(result, agent, env, axes, options, compilations)


def check_types(agent, spec):
    """In float32 and float64, a batch of states keeps its types through a user's own loop."""
    for x64 in (False, True):
        with jax.enable_x64(x64):
            _check_exact_types(agent, spec)


def _check_exact_types(agent, spec):
    """More than `check_agent` asks of users: no type is weak, and `info` is complete."""

    def step(key):
        state = agent.init(key, spec)
        action = agent.act(state, spec.blank_obs(), key) if agent.acts else spec.blank_action()
        return action, *one_step(spec, agent, key)

    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 3))
    action, old, new, info, _ = jax.eval_shape(jax.vmap(step), keys)
    blank = spec.blank_action()
    assert (action.shape[1:], action.dtype) == (blank.shape, blank.dtype)
    chex.assert_trees_all_equal_shapes_and_dtypes(old, new)
    assert [x.weak_type for x in jax.tree.leaves(old)] == [
        x.weak_type for x in jax.tree.leaves(new)
    ]
    chex.assert_type(
        [info["td_error"], info["prediction"], info["step_size"]], jnp.result_type(float)
    )


def check_sweep_is_a_loop(result, agent, env, axes, options, compilations):
    """Each cell of a sweep is `run` with that cell's settings, and `run` compiles once for all."""
    first = None
    for values in itertools.product(*axes.values()):
        setting = dict(zip(axes, values, strict=True))
        for seed in range(SEEDS):
            _, got = tdl.run(*assign(Setup(agent, env), setting), jax.random.key(seed), **options)
            first = len(compilations) if first is None else first
            for name in options["measures"]:
                _assert_close(got[name], result[name].sel(setting).sel(seed=seed))
    assert not compilations[first:]


def check_new_numbers_compile_nothing(result, agent, env, axes, options, compilations):
    backwards, before = {path: values[::-1] for path, values in axes.items()}, len(compilations)
    again = tdl.sweep(agent, env, backwards, seeds=SEEDS, engine="xla", **options)
    assert not compilations[before:]
    _assert_close(again.estimate.sel(axes), result.estimate)


def _assert_close(actual, desired):
    np.testing.assert_allclose(actual, desired, rtol=1e-4, atol=1e-5)
