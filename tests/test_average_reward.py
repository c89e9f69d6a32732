"""Exact reward rates and differential values, the agents that learn them, and their task."""

import itertools
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tdl
from tdl import exact
from tests import recordings, references
from tests.contract import small_mdp
from tests.recordings import ACTIONS, STATES, ByState

KEY = jax.random.key(0)


def random_task(seed, states=4):
    """p [S, A, S] with restarts, r, and the task. Many have several closed or periodic classes."""
    rng = np.random.default_rng(seed)
    successors = rng.integers(states, size=(states, 2, 2))
    chances = np.array([[1, 0], [1, 0], [1, 0], [0.3, 0.7], [0.5, 0]])
    chances = chances[rng.integers(4 + seed % 2, size=(states, 2))]
    rewards, start = rng.integers(-2, 3, (states, 2)).astype(float), rng.dirichlet(np.ones(states))
    p = np.einsum("sak,sakt->sat", chances, np.eye(states)[successors])
    p += (1 - p.sum(-1, keepdims=True)) * start
    task = tdl.FiniteModel(successors, chances, rewards, start, np.zeros(states, bool), 0.5)
    return p, rewards, task


def rates_and_values(p, r):
    """From the limiting matrix, which a lazy copy of the chain shares and converges to."""
    limit = (p + np.eye(len(p))) / 2
    for _ in range(40):
        limit = limit @ limit
        limit /= limit.sum(1, keepdims=True)
    return limit @ r, np.linalg.solve(np.eye(len(p)) - p + limit, r - limit @ r)


def test_every_deterministic_policy_and_the_best_of_them():
    states, undefined = np.arange(4), 0
    for seed in range(20):
        p, r, task = random_task(seed)
        best = np.full(4, -np.inf)
        for actions in itertools.product(range(2), repeat=4):
            rates, v = rates_and_values(p[states, actions], r[states, actions])
            best, pi = np.maximum(best, rates), np.eye(2)[list(actions)]
            assert exact.reward_rate(task, pi) == pytest.approx(task.start @ rates)
            if np.ptp(rates) > 1e-9:
                undefined += 1
                with pytest.raises(exact.Undefined, match="from some states"):
                    exact.differential_v_pi(task, pi)
            else:
                assert_allclose(exact.differential_v_pi(task, pi), v, atol=1e-9)
                assert_allclose(exact.differential_q_pi(task, pi), r - rates[0] + p @ v, atol=1e-9)
        assert exact.optimal_reward_rate(task) == pytest.approx(task.start @ best)
        if np.ptp(best) < 1e-9:
            v = exact.differential_v_star(task)
            assert_allclose(exact.differential_q_star(task), r - best[0] + p @ v, atol=1e-9)
    assert undefined > 10


def test_the_best_rate_in_a_maze_is_one_goal_for_each_shortest_path():
    assert exact.optimal_reward_rate(tdl.envs.DynaMaze()) == pytest.approx(1 / 14)
    assert exact.optimal_reward_rate(tdl.envs.CliffWalking()) == pytest.approx(-1)
    large = tdl.envs.GridWorld("S" + "." * 598 + "G")
    assert exact.optimal_reward_rate(large) == pytest.approx(1 / 599)


def test_the_best_rate_is_found_even_where_any_slight_discount_prefers_another():
    # State 0 may stay and earn 1 for ever, or pay dearly to earn a little more in state 1.
    p = np.array([[[1, 0], [0, 1]], [[0, 1], [0, 1]]])
    env = tdl.envs.FiniteMDP(transitions=p, rewards=[[1, -1e4], [1.001, 0]], start=[1, 0])
    assert exact.optimal_reward_rate(env) == pytest.approx(1.001, abs=1e-9)


def test_access_control_is_the_books_task():
    p, r = np.zeros((11, 4, 2, 11, 4)), np.zeros((11, 4, 2))
    for free, kind, action in np.ndindex(r.shape):
        served = action == 1 and free > 0
        r[free, kind, action], busy = served * 2**kind, 10 - free + served
        for k in range(busy + 1):
            chance = math.comb(busy, k) * 0.06**k * 0.94 ** (busy - k)
            p[free, kind, action, 10 - busy + k] = chance / 4
    p, r, env = p.reshape(44, 2, 44), r.reshape(44, 2), tdl.envs.AccessControl()
    assert_allclose(env.model().probabilities, p, atol=1e-15)
    assert_allclose(env.model().rewards, r)
    v = np.zeros(44)
    for _ in range(2000):  # Relative value iteration.
        v = (r + p @ v).max(1) - v[0]
    assert exact.optimal_reward_rate(env) == pytest.approx(v[0])
    assert np.ptp(exact.differential_v_star(env) - v) < 1e-9
    with pytest.raises(ValueError, match="payments needs a number for each kind"):
        tdl.envs.AccessControl(payments=[])


@pytest.mark.parametrize("actions", [None, ACTIONS])
def test_every_update_matches_the_definition(actions, x64):
    steps, lam = recordings.recording(), np.array([0.9, 0.0, 1.0, 0.6])
    steps = steps.replace(discount=np.where(steps.last, 0.5, steps.discount))
    kind = tdl.DifferentialSarsa if actions else tdl.DifferentialTD
    states, info = recordings.history(kind(alpha=0.2, lam=ByState(values=lam), eta=0.4), steps)
    episodes = references.episodes_of(steps, np.eye(STATES), lam, actions)
    wanted = references.differential(np.zeros(STATES * (actions or 1)), episodes, 0.2, 0.4)
    assert_allclose(states.weights.w.reshape(len(wanted), -1), wanted[:, :-1], atol=1e-12)
    assert_allclose(info.reward_rate, wanted[:, -1], atol=1e-12)


def test_differential_td_reaches_the_rate_and_values_and_is_scored_by_them():
    env = tdl.envs.AccessControl(servers=2, release=0.3)
    model, alpha = env.model(), tdl.schedules.Harmonic(start=0.05, steps=500)
    rates, v = rates_and_values(model.probabilities.mean(1), model.rewards.mean(1))
    state, metrics = tdl.run(tdl.DifferentialTD(alpha=alpha, lam=0.5), env, KEY, steps=2_000_000)
    assert state.reward_rate == pytest.approx(rates[0], abs=0.02)
    error = np.std(state.weights.w - v)
    assert error < 0.03 < v.std() / 20
    assert metrics.rms_error[-1] == pytest.approx(float(error), rel=1e-3)


def test_differential_sarsa_reaches_the_rate_and_values_across_episodes():
    env, alpha = small_mdp(), tdl.schedules.Harmonic(start=0.05, steps=1000)
    p = env.transitions[:4, :, :4] + env.transitions[:4, :, 4:] * env.start[:4]
    rates, v = rates_and_values(p.mean(1), env.rewards[:4].mean(1))
    agent = tdl.DifferentialSarsa(alpha=alpha, lam=0.5, policy=tdl.Fixed())
    state, metrics = tdl.run(agent, env, KEY, steps=2_000_000)
    assert state.reward_rate == pytest.approx(rates[0], abs=0.02)
    error = np.std(state.weights.w[:4] - (env.rewards[:4] + p @ v))
    assert error < 0.02
    assert metrics.rms_error[-1] == pytest.approx(float(error), rel=1e-3)


@pytest.mark.slow
def test_differential_sarsa_finds_the_best_rate_of_access_control():
    env, epsilon = tdl.envs.AccessControl(), tdl.schedules.Linear(start=0.3, steps=3_000_000)
    agent = tdl.DifferentialSarsa(alpha=0.002, lam=0.5, policy=tdl.EpsilonGreedy(epsilon))
    measures = ["reward", "reward_rate", "value_error"]
    result = tdl.sweep(agent, env, seeds=4, steps=4_000_000, every=500_000, measures=measures)
    final = result.isel(step=-1).mean("seed")
    assert result.attrs["target"] == "differential q_*"
    assert_allclose(
        [final.reward / 500_000, final.reward_rate], exact.optimal_reward_rate(env), atol=0.03
    )
    assert final.value_error < exact.differential_v_star(env).std() / 10


def test_rewards_cannot_be_scaled_by_a_sum_that_has_no_bound():
    with pytest.raises(ValueError, match="rewards=False"):
        tdl.Normalized(tdl.DifferentialTD())
    assert tdl.Normalized(tdl.DifferentialTD(), rewards=False).target.differential


@pytest.mark.parametrize("kind", [tdl.DifferentialTD, tdl.DifferentialSarsa])
def test_a_differential_agent_is_not_scored_against_a_logs_discounted_returns(kind):
    same = np.zeros(8, np.int32)
    steps = tdl.Transition(
        obs=same, action=same, reward=1.0, discount=0.5, next_obs=same, next_action=same, last=False
    )
    log = tdl.envs.Recorded(steps)
    assert "squared_error" not in tdl.run(kind(), log, KEY, steps=8)[1]
    with pytest.raises(ValueError, match="a differential agent does not estimate"):
        tdl.run(kind(), log, KEY, steps=8, measures=["squared_error"])
