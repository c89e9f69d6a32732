"""The gymnax adapter and MinAtar, against gymnax's own `step`."""

import subprocess
import sys

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax import wrappers
from gymnax.environments.classic_control.cartpole import CartPole
from gymnax.wrappers.purerl import GymnaxWrapper

import tdl
from tdl.envs import Gymnax, MinAtar
from tdl.envs.minatar import GAMES
from tdl.sweeps.grid.comparisons import compare
from tdl.sweeps.grid.paths import Setup
from tdl.sweeps.grid.variants import variants

KEY = jax.random.key(0)
NAMES = [name for name in gymnax.registered_envs if "MNIST" not in name]  # That one downloads.
AGENT = tdl.TDLambda(alpha=0.01, value=tdl.Linear(tdl.features.Identity()))


class Doubled(GymnaxWrapper):
    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = self._env.step(key, state, action, params)
        return obs, state, 2 * reward, *rest


class Tripled(CartPole):
    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = super().step(key, state, action, params)
        return obs, state, 3 * reward, *rest


class Forgetful(GymnaxWrapper):
    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs[:2], state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return obs[:2], *rest


def check_shapes(env):
    def trace(env):
        state, obs = env.reset(KEY)
        after, outcome = env.step(state, env.spec.blank_action(), KEY)
        scalars = (outcome.reward, outcome.terminal, outcome.truncated)
        assert [(x.shape, x.dtype.kind) for x in scalars] == [((), "f"), ((), "b"), ((), "b")]
        blank = env.spec.blank_obs()
        return (state, blank), (state, obs), (after, outcome.obs), env.restart(after, KEY)

    first, *others = jax.eval_shape(trace, env)
    assert all(other == first for other in others)


@pytest.mark.parametrize("name", NAMES)
def test_every_registered_environment_fits_its_spec(name):
    env = Gymnax(name)
    check_shapes(env)
    assert env.spec.time_limit == env.params.max_steps_in_episode
    assert jax.tree.structure(env) == jax.tree.structure(Gymnax(*gymnax.make(name)))


def test_x64_works_or_says_why_not():
    with jax.enable_x64():
        for name in "CartPole-v1", "Pendulum-v1", "Catch-bsuite", "FrozenLake-misc":
            check_shapes(Gymnax(name))
        with pytest.raises(ValueError, match="jax_enable_x64"):
            check_shapes(Gymnax("DiscountingChain-bsuite"))


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("CartPole-v1", lambda env: env),
        ("Pendulum-v1", lambda env: env),
        ("CartPole-v1", Doubled),
        ("CartPole-v1", lambda env: Tripled()),
    ],
)
def test_steps_equal_gymnaxs_own_with_the_true_final_observation(name, wrap):
    source, params = gymnax.make(name)
    source, params = wrap(source), params.replace(max_steps_in_episode=12)
    env = Gymnax(source, params=params)

    def step(state, key):
        action = source.action_space(params).sample(jax.random.fold_in(key, 1))
        after, ours = env.step(state, action, key)
        inner = state if env.task.bare else state.inner
        _, _, *theirs, info = source.step(key, inner, action, params)
        over = ours.terminal | ours.truncated
        after = jax.lax.cond(over, lambda: env.restart(after, key)[0], lambda: after)
        return after, (ours[:4], (info["final_observation"], *theirs))

    run = jax.jit(lambda: jax.lax.scan(step, env.reset(KEY)[0], jax.random.split(KEY, 400))[1])
    ours, theirs = jax.device_get(run())
    for mine, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, expected, atol=1e-5)
    _, _, terminal, truncated = ours
    assert (truncated & ~terminal).any()
    assert terminal.any() == (name == "CartPole-v1")


def test_what_a_wrapper_remembers_outlasts_an_episode():
    env = Gymnax(wrappers.LogWrapper(CartPole()), time_limit=1)

    @jax.jit
    def run():
        state, _ = env.reset(KEY)
        return env.restart(env.step(state, 0, KEY)[0], KEY)

    state, obs = run()
    assert state.inner.returned_episode_lengths == 1
    assert state.inner.env_state.time == 0
    assert obs[0] == state.inner.env_state.x


def test_wrapped_observations_and_the_old_interface():
    env = Gymnax(wrappers.FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0]))
    assert env.spec.obs_shape == (50,)
    check_shapes(env)
    check_shapes(Gymnax(wrappers.LegacyStepAPIWrapper(CartPole())))
    with pytest.raises(ValueError, match="final_observation"):
        check_shapes(Gymnax(Forgetful(CartPole())))


def test_equal_constructions_compile_once():
    traces = []
    probe = jax.jit(lambda env: traces.append(env) or env.gamma)

    def sticky(p):
        return Gymnax(wrappers.StickyActionWrapper(CartPole(), p))

    probe(Gymnax("CartPole-v1"))
    probe(Gymnax(CartPole(), params={"gravity": 5}, gamma=1))
    assert len(traces) == 1
    probe(sticky(0.1)), probe(sticky(0.1))
    assert len(traces) == 2
    probe(sticky(0.2))
    assert len(traces) == 3
    lakes = [gymnax.make("FrozenLake-misc", desc=[row])[0] for row in ("SFG", "SHG")]
    assert Gymnax(lakes[0]).task != Gymnax(lakes[1]).task


def test_specs():
    pendulum = Gymnax("Pendulum-v1", params={"max_torque": 3}).spec
    assert (pendulum.action_low, pendulum.action_high, pendulum.high) == ((-3,), (3,), (1, 1, 8))
    assert Gymnax("CartPole-v1").spec.high[1] == np.inf
    assert Gymnax("FrozenLake-misc").spec == tdl.Spec(states=16, actions=4, time_limit=100)
    assert Gymnax("CartPole-v1").gamma == 0.99


def test_parameters_are_swept_by_path():
    axes = {"env.params.gravity": [1, 100], "env.force_mag": [1.0, 10.0]}
    setup = Setup(AGENT, Gymnax("CartPole-v1"))
    assert len(list(variants(compare(*setup, axes)))) == 1
    swept = tdl.sweep(*setup, axes, seeds=1, episodes=3).episode_length
    alone = Gymnax("CartPole-v1", params={"gravity": 100, "force_mag": 1})
    lengths = tdl.run(AGENT, alone, KEY, episodes=3)[1].episode_length
    np.testing.assert_array_equal(swept[1, 0, 0], lengths)
    assert swept[0, 0].mean() > 2 * lengths.mean()


def test_replacing_keeps_the_spec_true():
    env = Gymnax("Pendulum-v1", time_limit=50)
    assert env.replace(max_torque=1).spec.action_high == (1,)
    assert env.replace(g=1, gamma=0.5).spec.time_limit == 50
    assert env.replace(max_steps_in_episode=7).spec.time_limit == 7
    assert env.replace(time_limit=9).params.max_steps_in_episode == 9
    assert jax.eval_shape(lambda env: env.replace(gamma=0.5).spec, env) == env.spec
    other = env.replace(task="CartPole-v1")
    assert (other.spec.actions, other.spec.time_limit) == (2, 50)


def test_parameters_may_be_tracers():
    def fall(g):
        env = Gymnax("Pendulum-v1", params={"g": g})
        assert env.spec == Gymnax("Pendulum-v1").spec
        state, _ = env.reset(KEY)
        return env.step(state, jnp.zeros(1), KEY)[0].theta_dot - state.theta_dot

    change = jax.jit(jax.vmap(fall))(jnp.array([0.0, 5.0, 10.0]))
    np.testing.assert_allclose(change, np.array([0, 0.5, 1]) * change[2], atol=1e-6)
    assert change[2] != 0


def test_a_small_unsigned_action_does_not_wrap():
    env = Gymnax("MountainCar-v0", params={"gravity": 0})
    obs = jax.jit(lambda a: env.step(env.reset(KEY)[0], a, KEY)[1].obs)(np.uint8(0))
    assert obs[1] == pytest.approx(-0.001)


@pytest.mark.parametrize("finite", [False, True])
def test_a_finite_horizon_is_terminal(finite):
    env = Gymnax("DiscountingChain-bsuite", time_limit=1, finite_horizon=finite)
    outcome = jax.jit(lambda: env.step(env.reset(KEY)[0], 0, KEY)[1])()
    assert (bool(outcome.terminal), bool(outcome.truncated)) == (finite, not finite)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Gymnax("Cartpole-v1"), "did you mean 'CartPole-v1'"),
        (lambda: Gymnax(gymnax.make("CartPole-v1")), r"Gymnax\(env, params=params\)"),
        (lambda: Gymnax("CartPole-v1", params={"gravty": 1}), "did you mean 'gravity'"),
        (lambda: Gymnax("CartPole-v1", params={"gravity": np.nan}), "gravity must be"),
        (lambda: Gymnax("MemoryChain-bsuite", params={"memory_length": 1.5}), "whole number"),
        (lambda: Gymnax("CartPole-v1", params=gymnax.make("Pendulum-v1")[1]), "cartpole"),
        (lambda: MinAtar("breakout"), "did you mean 'Breakout'"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_importing_the_environments_does_not_import_gymnax():
    code = "import sys, tdl.envs; sys.exit('gymnax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("game", "actions", "limit"),
    [
        ("Asterix", 5, 100_000),
        ("Breakout", 3, 100_000),
        ("Freeway", 3, 2501),
        ("Seaquest", 6, 100_000),
        ("SpaceInvaders", 4, 100_000),
    ],
)
def test_minatar_has_the_minimal_actions_and_no_short_limit(game, actions, limit):
    env = MinAtar(game)
    assert (env.spec.actions, env.spec.time_limit) == (actions, limit)

    @jax.jit
    def late_step(time):
        state, _ = env.reset(KEY)
        state = state._replace(game=state.game.replace(time=time))
        return env.step(state, 0, KEY)[1][2:4]

    if game in ("Breakout", "Freeway"):
        assert not any(late_step(2499))
        assert list(map(bool, late_step(2500))) == [game == "Freeway", False]


@pytest.mark.slow
@pytest.mark.parametrize("game", GAMES)
def test_every_minatar_game_is_the_same_on_both_engines(game):
    assert tdl.testing.check_env(MinAtar(game), skip="time_limit")["engines"] == "passed"


def test_minatar_actions_stick_but_not_across_a_reset():
    env = MinAtar("Breakout")

    @jax.jit
    @jax.vmap
    def paddle_moves(key):
        state = env.reset(KEY)[0]._replace(last_action=jnp.int32(1))  # left
        fresh, _ = env.restart(state, KEY)
        return [env.step(s, 2, key)[0].game.pos - s.game.pos for s in (state, fresh)]

    within, across = jax.device_get(paddle_moves(jax.random.split(KEY, 4000)))
    assert set(within) == {-1, 1}
    assert np.mean(within == -1) == pytest.approx(0.1, abs=0.02)
    assert set(across) == {0, 1}
