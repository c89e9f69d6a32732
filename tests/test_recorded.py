"""Recorded data as a task: what is learned, what is scored, and what is held in memory."""

import jax
import numpy as np
import pytest

import tdl
from tdl.envs import Recorded
from tdl.sweeps.programs.program import Program
from tests.recordings import ACTIONS, LENGTHS, SPEC, STATES, recording

KEY, T = jax.random.key(0), 120
GAMMAS = np.array([0.0, 0.5, 0.9])
LINEAR = tdl.TDLambda(alpha=0.05, lam=0.7, value=tdl.Linear(tdl.features.Identity()))


def stream():
    """Three predictions of one stream, which has a terminal at step 30 and a time limit at 70."""
    rng = np.random.default_rng(0)
    obs, t = rng.normal(size=(T + 1, 2)), np.arange(T)
    return tdl.Transition(
        obs=obs[:-1],
        reward=obs[:-1, :1] + rng.normal(size=(T, 3)),
        discount=np.outer(t != 30, GAMMAS),
        next_obs=obs[1:],
        last=np.isin(t, [30, 70]),
    )


def realised(reward, discount, last, tolerance=1e-3):
    """Each step's return, or NaN if too much of it is missing."""
    for t in range(len(reward)):
        total, weight = 0, 1
        for k in range(t, len(reward)):
            total, weight = total + weight * reward[k], weight * discount[k]
            if last[k]:
                break
        yield total if weight <= tolerance else np.nan


def column(steps, i):
    return steps.replace(reward=steps.reward[:, i], discount=steps.discount[:, i])


def test_each_prediction_is_learned_alone_and_scored_before_its_update():
    steps, env = stream(), Recorded(stream())
    state, got = tdl.run(LINEAR, env, KEY, steps=T, every=10)
    together, _ = tdl.replay(LINEAR, LINEAR.init(KEY, env.spec), steps)
    estimates = tdl.Horde(LINEAR).predict(state, steps.obs[0])
    assert got.scored.sum(0).tolist() == [T, T - 2 * 9, 31]
    for i in range(3):
        one = column(steps, i)
        alone, info = tdl.replay(LINEAR, LINEAR.init(KEY, env.spec), one)
        for many in (state, together):
            np.testing.assert_allclose(many[i].weights.w, alone.weights.w, atol=1e-5)
        np.testing.assert_allclose(estimates[i], LINEAR.predict(alone, steps.obs[0]), atol=1e-5)
        truth = list(realised(one.reward, one.discount, one.last))
        squares = np.ma.masked_invalid((np.asarray(info.prediction) - truth) ** 2).reshape(-1, 10)
        np.testing.assert_array_equal(got.scored[:, i], squares.count(1))
        expected = squares.mean(1).filled(np.nan)
        np.testing.assert_allclose(got.squared_error[:, i], expected, rtol=1e-4)


@pytest.mark.parametrize(
    "agent", [tdl.SarsaLambda(), tdl.Retrace(target_policy=tdl.Fixed()), tdl.NStepTD(n=3)]
)
def test_a_run_on_logged_actions_is_their_replay(agent):
    steps = recording().replace(behaviour_prob=np.linspace(0.2, 0.9, sum(LENGTHS)))
    env = Recorded(steps)
    assert (env.spec.states, env.spec.actions, env.spec.time_limit) == (STATES, ACTIONS, 8)
    state, got = tdl.run(agent, env, KEY, episodes=len(LENGTHS))
    expected, info = tdl.replay(agent, agent.init(KEY, SPEC), steps)
    np.testing.assert_allclose(state.weights.w, expected.weights.w, atol=1e-6)
    np.testing.assert_array_equal(got.episode_length, LENGTHS)
    errors = np.asarray(info.prediction) - list(realised(steps.reward, steps.discount, steps.last))
    total = np.nansum(got.squared_error * got.scored)
    assert total == pytest.approx(np.nansum(errors**2), rel=1e-5)


def test_many_predictions_by_an_agent_that_stores_episodes():
    agent, env = tdl.MonteCarlo(alpha=0.05, value=LINEAR.value), Recorded(stream())
    many, _ = tdl.run(agent, env, KEY, episodes=3)
    alone, _ = tdl.run(agent, Recorded(column(stream(), 2)), KEY, episodes=3)
    np.testing.assert_allclose(many[2].weights.w, alone.weights.w, atol=1e-5)


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_a_sweep_is_its_runs(engine):
    axes, horizon = {"alpha": [0.05, 1e4], "env.gamma": [0.5, 1]}, {"steps": T, "every": 10}
    result = tdl.sweep(LINEAR, Recorded(stream()), axes, seeds=2, engine=engine, **horizon)
    assert result.squared_error.dims[-2:] == result.scored.dims[-2:] == ("step", "question")
    for gamma in axes["env.gamma"]:
        env = Recorded(stream().replace(discount=gamma * stream().discount))
        _, expected = tdl.run(LINEAR, env, KEY, **horizon)
        cell = result.sel({"alpha": 0.05, "env.gamma": gamma, "seed": 1})
        np.testing.assert_allclose(cell.squared_error, expected.squared_error, rtol=1e-4)
        np.testing.assert_array_equal(cell.scored, expected.scored)
    assert np.isposinf(result.squared_error.sel(alpha=1e4).isel(step=-1)).all()
    assert (result.scored.sel(alpha=1e4) == result.scored.sel(alpha=0.05)).all()


def test_all_runs_share_one_copy_of_the_data(monkeypatch):
    env, jobs, make_job = Recorded(stream()), [], Program.inputs
    monkeypatch.setattr(Program, "inputs", lambda *x: jobs.append(make_job(*x)) or jobs[-1])
    tdl.sweep(LINEAR, env, {"alpha": [0.1, 0.2], "lam": [0, 0.5, 1]}, seeds=4, steps=T)
    held = jobs[-1].loop.env.transitions.obs
    assert held.shape == (1, 1, 1, T, 2)
    assert np.shares_memory(held, np.asarray(env.transitions.obs))


def test_scoring_is_in_the_datas_own_units_under_normalisation(x64):
    steps = column(stream(), 1)
    errors = [
        tdl.run(
            tdl.Normalized(LINEAR),
            Recorded(steps.replace(reward=k * steps.reward)),
            KEY,
            steps=T,
            every=60,
        )[1].squared_error[-1]
        for k in (1, 100)
    ]
    np.testing.assert_allclose(errors[1], 1e4 * errors[0], rtol=0.05)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: tdl.run(LINEAR, Recorded(s), KEY, steps=T + 1), "more than the 120"),
        (lambda s: tdl.sweep(LINEAR, Recorded(s), seeds=1, episodes=4), "more than the 3"),
        (lambda s: Recorded(s.replace(reward=s.reward[:, :2])), r"\[steps, predictions\]"),
        (lambda s: Recorded(s.replace(reward=s.reward[1:])), "one first axis"),
        (lambda s: Recorded(s.replace(reward=np.nan)), "reward must be a finite"),
        (lambda s: Recorded(s.replace(next_obs=s.obs[:, :1])), "next_obs has"),
        (lambda s: Recorded(s, like=tdl.Spec(obs_shape=(3,))), "each obs must have shape"),
        (lambda s: Recorded(s.replace(obs=-1, next_obs=2)), "obs must be from 0"),
        (lambda s: Recorded(jax.tree.map(lambda x: x[:0], s)), "no steps"),
        (lambda s: jax.jit(Recorded)(s), "outside jit"),
        (lambda s: tdl.run(tdl.Horde(LINEAR), tdl.envs.RandomWalk(), KEY, steps=1), "Horde needs"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(stream())
