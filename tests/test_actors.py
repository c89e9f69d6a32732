"""Actors against their definitions and identities, and learning through gymnax."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import tdl
from tests.recordings import ACTIONS, STATES, ByState, Frozen, episode_slices, history, recording

RNG = np.random.default_rng(2)
X, THETA, W = RNG.normal(size=(STATES, 3)) / 2, RNG.normal(size=(3, ACTIONS)), RNG.normal(size=3)
LAMS = np.array([0.9, 0.2, 1.0, 0.6])
STEPS = recording()
DENSE = {
    "actor": tdl.Linear(tdl.features.Table(X), initial=THETA),
    "value": tdl.Linear(tdl.features.Table(X), initial=W),
}
EXACT = {"rtol": 1e-10, "atol": 1e-12}


def score(theta, steps, t, x=X):
    """∇ ln π for a linear softmax (Sutton & Barto, equation 13.9)."""
    features = x[steps.obs[t]]
    return np.outer(features, np.eye(ACTIONS)[steps.action[t]] - softmax(features @ theta))


def return_from(steps, t, stop, final=0.0):
    discounts = np.cumprod([1, *steps.discount[t:stop]])
    return discounts @ [*steps.reward[t:stop], final]


@pytest.mark.usefixtures("x64")
class TestDefinitions:
    @pytest.mark.parametrize("baseline", [False, True])
    def test_trace_policy_gradient(self, baseline):
        theta, z, b, want = np.zeros((STATES, ACTIONS)), 0, 0, []
        for t, reward in enumerate(STEPS.reward):
            z = z + score(theta, STEPS, t, np.eye(STATES))
            theta = theta + 0.2 * (reward - b) * z
            b += baseline * 0.3 * (reward - b)
            z = z * STEPS.discount[t] * (not STEPS.last[t])
            want.append(theta)
        agent = tdl.TracePolicyGradient(alpha=0.2, baseline=baseline, baseline_alpha=0.3)
        assert_allclose(history(agent, STEPS)[0].actor.w, want, **EXACT)

    @pytest.mark.parametrize("discounted", [False, True])
    def test_actor_critic(self, discounted):
        agent = tdl.ActorCritic(
            alpha=0.2, lam=ByState(values=LAMS), critic_lam=0.4, discounted=discounted, **DENSE
        )
        states, infos = history(agent, STEPS)
        theta, w, z_theta, z_w, weight = THETA, W, 0, 0, 1
        for t, (s, after) in enumerate(zip(STEPS.obs, STEPS.next_obs, strict=True)):
            delta = STEPS.reward[t] + STEPS.discount[t] * X[after] @ w - X[s] @ w
            assert_allclose([infos.td_error[t], infos.prediction[t]], [delta, X[s] @ w], **EXACT)
            z_theta, z_w = z_theta + weight * score(theta, STEPS, t), z_w + X[s]
            theta, w = theta + 0.2 * delta * z_theta, w + 0.1 * delta * z_w
            gamma = STEPS.discount[t] * (not STEPS.last[t])
            z_theta, z_w = gamma * LAMS[after] * z_theta, gamma * 0.4 * z_w
            weight = weight * gamma if discounted and not STEPS.last[t] else 1
            assert_allclose(states.actor.w[t], theta, **EXACT)
            assert_allclose(states.critic.w[t], w, **EXACT)

    @pytest.mark.parametrize("baseline", [False, True])
    def test_reinforce(self, baseline):
        states, _ = history(tdl.Reinforce(alpha=0.2, baseline=baseline, **DENSE), STEPS)
        theta, w = THETA, W * baseline
        for episode in episode_slices():
            for t in range(episode.start, episode.stop):
                final, x = X[STEPS.next_obs[episode][-1]] @ w, X[STEPS.obs[t]]
                delta = return_from(STEPS, t, episode.stop, final) - x @ w
                w = w + baseline * 0.1 * delta * x
                gamma_t = STEPS.discount[episode.start : t].prod()
                theta = theta + 0.2 * gamma_t * delta * score(theta, STEPS, t)
            assert_allclose(states.actor.w[episode][-1], theta, **EXACT)
        if baseline:
            assert_allclose(states.critic.w[-1], w, **EXACT)

    def test_gaussian_score(self):
        theta, actions = RNG.normal(size=(3, 4)), RNG.normal(size=(len(STEPS.obs), 2))
        value = tdl.Linear(tdl.features.Table(X), initial=theta)
        agent = tdl.TracePolicyGradient(alpha=1, lam=0, value=value, optimizer=Frozen())
        spec = tdl.Spec(states=STATES, action_shape=(2,))
        states, _ = history(agent, STEPS.replace(action=actions), spec)
        x = X[STEPS.obs]
        mean, spread = np.split(x @ theta, 2, axis=1)
        std, error = 0.01 + np.log1p(np.exp(spread)), actions - mean
        slopes = np.hstack([error / std**2, (error**2 / std**3 - 1 / std) * expit(spread)])
        want = np.einsum("t,ti,tj->ij", STEPS.reward, x, slopes)
        assert_allclose(states.actor.optimizer_state[-1], want, **EXACT)


def total(agent, steps):
    """The sum of the updates to θ, which stays fixed."""
    states, _ = history(agent.replace(alpha=1.0, optimizer=Frozen()), steps)
    return jax.tree.map(lambda x: x[-1], states.actor.optimizer_state)


@pytest.mark.usefixtures("x64")
class TestIdentities:
    def test_summing_over_every_start_gives_a_trace(self):
        """The book's REINFORCE from each start s is Σ_m r_m Σ_k c_k γ^(m−k) g_k."""
        gamma, length = 0.8, episode_slices()[0].stop
        steps = jax.tree.map(lambda x: x[:length], recording(gamma=gamma))
        g, c = (
            [score(THETA, steps, k) for k in range(length)],
            np.cumsum(gamma ** np.arange(length)),
        )
        want = sum(
            steps.reward[m] * c[k] * gamma ** (m - k) * g[k]
            for m in range(length)
            for k in range(m + 1)
        )
        suffixes = np.concatenate([np.arange(s, length) for s in range(length)])
        every_start = jax.tree.map(lambda x: x[suffixes], steps)
        assert_allclose(total(tdl.Reinforce(**DENSE), every_start), want, **EXACT)

    @pytest.mark.parametrize("gamma", [0.8, 1.0, None])
    def test_the_trace_sums_to_reinforce_without_its_discount(self, gamma):
        steps = recording(gamma=gamma)
        want = sum(
            score(THETA, steps, t) * return_from(steps, t, episode.stop)
            for episode in episode_slices()
            for t in range(episode.start, episode.stop)
        )
        assert_allclose(total(tdl.TracePolicyGradient(**DENSE), steps), want, **EXACT)
        assert_allclose(total(tdl.Reinforce(discounted=False, **DENSE), steps), want, **EXACT)

    def test_and_so_it_does_for_a_network(self):
        value = tdl.Network(tdl.networks.MLP((5,)))
        backward = total(tdl.TracePolicyGradient(value=value), STEPS)
        forward = total(tdl.Reinforce(value=value, discounted=False), STEPS)
        for x, y in zip(jax.tree.leaves(backward), jax.tree.leaves(forward), strict=True):
            assert abs(x).max() > 0.01
            assert_allclose(x, y, **EXACT)


def test_an_episode_beyond_the_capacity_is_not_cut_silently():
    states, _ = history(tdl.Reinforce(capacity=3), STEPS, tdl.Spec(states=STATES, actions=ACTIONS))
    assert np.isnan(states.actor.w[-1]).any()


def test_the_policy_must_suit_the_actions():
    key, continuous = jax.random.key(0), tdl.Spec(states=2, action_shape=(1,))
    with pytest.raises(ValueError, match="Softmax needs discrete actions"):
        tdl.ActorCritic(policy=tdl.Softmax()).init(key, continuous)
    with pytest.raises(ValueError, match="Gaussian needs continuous actions"):
        tdl.ActorCritic(policy=tdl.Gaussian()).init(key, tdl.Spec(states=2, actions=2))
    with pytest.raises(TypeError, match=r"policy must be something like tdl\.Softmax"):
        tdl.ActorCritic(policy=tdl.EpsilonGreedy())


def first_and_last_returns(agent, env):
    """The mean returns of 5 seeds, over the first 2,000 steps of 80,000 and the last 10,000."""
    result = tdl.sweep(agent, env, seeds=5, steps=80_000, every=2000, measures="finished_return")
    last = result.isel(step=slice(-5, None))
    mean = (last.finished_return * last.episodes).sum("step") / last.episodes.sum("step")
    return result.finished_return.isel(step=0).values, mean.values


def test_actor_critic_learns_cart_pole():
    value = tdl.Network(tdl.networks.MLP((32,)))
    agent = tdl.ActorCritic(alpha=3e-4, critic_alpha=1e-3, lam=0.8, value=value)
    first, last = first_and_last_returns(agent, tdl.envs.Gymnax("CartPole-v1"))
    assert first.max() < 100
    assert np.median(last) > 300


def test_actor_critic_improves_on_pendulum():
    value = tdl.Linear(tdl.features.Tiles(tilings=8, tiles=6))
    agent = tdl.ActorCritic(alpha=1e-3, critic_alpha=0.03, lam=0.7, value=value)
    first, last = first_and_last_returns(agent, tdl.envs.Gymnax("Pendulum-v1", gamma=0.95))
    assert first.max() < -900
    assert np.median(last) > -300
