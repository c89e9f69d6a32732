"""The off-policy rules, against their equations, their forward views and the on-policy rules."""

import jax
import numpy as np
import pytest

import tdl
from tdl import returns
from tests.contract import small_mdp
from tests.recordings import ACTIONS, STATES, ByState, Frozen, history, written

rng = np.random.default_rng(0)
X, W0 = rng.normal(size=(STATES, 3)) / 2, rng.normal(size=3)
Q0 = rng.normal(size=(3, ACTIONS))
LAM, INTEREST = rng.uniform(0.3, 1, STATES), rng.uniform(0, 2, STATES)
B = rng.dirichlet(np.full(ACTIONS, 8), STATES)
PI = np.array([[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0, 0.4, 0.6], [0.3, 0.3, 0.4]])
ALPHA, BETA = 0.02, 0.05
ON_PAIRS = {
    tdl.OffPolicySarsaLambda: lambda pi, b: pi / b,
    tdl.Retrace: lambda pi, b: np.minimum(1, pi / b),
    tdl.TreeBackup: lambda pi, b: pi,
}


def logged(steps=400):
    """Steps under B, with terminals, time limits, and discounts of 0 inside episodes."""
    rng = np.random.default_rng(1)
    last, after = rng.random(steps) < 0.15, rng.integers(STATES, size=steps)
    obs = np.where(np.roll(last, 1), rng.integers(STATES, size=steps), np.roll(after, 1))
    action = np.array([rng.choice(ACTIONS, p=B[s]) for s in obs])
    cut = rng.random(steps) < np.where(last, 0.5, 0.03)
    return tdl.Transition(
        obs=obs,
        action=action,
        reward=rng.normal(size=steps),
        discount=rng.uniform(0.7, 1, steps) * ~cut,
        next_obs=after,
        last=last,
        behaviour_prob=B[obs, action],
    )


STEPS = logged()


def build(kind, **settings):
    initial = Q0 if kind.action_values else W0
    value = tdl.Linear(tdl.features.Table(X), initial=initial)
    shared = {"alpha": ALPHA, "lam": ByState(values=LAM), "value": value}
    if hasattr(kind, "target_policy"):
        shared["target_policy"] = tdl.Fixed(PI)
    return kind(**shared | settings)


def rows():
    """Each step, with γ_t, which is 0 at an episode's start."""
    s = STEPS
    gamma = np.r_[0, (s.discount * ~s.last)[:-1]]
    return zip(s.obs, s.action, s.reward, s.next_obs, gamma, s.discount, s.last, strict=True)


def state_value_rule(name, lam):
    w, h, z, f, rho = W0, np.zeros(3), 0, 0, 0
    for s, a, r, s2, gamma, gamma2, last in rows():
        f = rho * gamma * f + INTEREST[s]
        rho, x, x2 = PI[s, a] / B[s, a], X[s], X[s2]
        delta = r + gamma2 * w @ x2 - w @ x
        m = lam[s] * INTEREST[s] + (1 - lam[s]) * f if name == "emphatic" else 1
        z = rho * (gamma * lam[s] * z + m * x)
        if name == "tdc":
            w, h = (
                w + ALPHA * rho * (delta * x - gamma2 * x2 * (x @ h)),
                h + BETA * rho * (delta - h @ x) * x,
            )
        elif name == "gtd":
            lam2 = 0 if last else lam[s2]
            w = w + ALPHA * delta * z - ALPHA * gamma2 * (1 - lam2) * (z @ h) * x2
            h = h + BETA * delta * z - BETA * (h @ x) * x
        else:
            w = w + ALPHA * delta * z
        yield w


@pytest.mark.parametrize("name", ["td", "gtd", "tdc", "emphatic"])
def test_state_value_rules_follow_their_equations(name, x64):
    agent = {
        "td": build(tdl.OffPolicyTD),
        "gtd": build(tdl.GTDLambda, correction_alpha=BETA),
        "tdc": build(tdl.TDC, lam=tdl.TDC().lam, correction_alpha=BETA),
        "emphatic": build(tdl.EmphaticTD, interest=ByState(values=INTEREST)),
    }[name]
    assert (PI[STEPS.obs, STEPS.action] == 0).any()
    expected = list(state_value_rule(name, LAM * (name != "tdc")))
    np.testing.assert_allclose(history(agent, STEPS)[0].weights.w, expected, atol=1e-12)


@pytest.mark.parametrize("kind", ON_PAIRS)
def test_action_value_rules_follow_their_equations(kind, x64):
    w, z, expected = Q0, 0, []
    for s, a, r, s2, gamma, gamma2, _ in rows():
        delta = r + gamma2 * PI[s2] @ (X[s2] @ w) - X[s] @ w[:, a]
        z = gamma * LAM[s] * ON_PAIRS[kind](PI[s, a], B[s, a]) * z
        z = z + np.outer(X[s], np.eye(ACTIONS)[a])
        w = w + ALPHA * delta * z
        expected.append(w)
    np.testing.assert_allclose(history(build(kind), STEPS)[0].weights.w, expected, atol=1e-12)


def test_a_ratio_counts_once_and_at_its_own_step():
    """Ratios 2, 0.5 and 4 along states 0, 1, 2, and a reward at the end. Then a ratio of 0."""
    steps = written(
        (0, 0, 0, 0.5, 1, 0, False), (1, 0, 0, 0.5, 2, 0, False), (2, 0, 1, 0, 3, 0, True)
    )
    steps = steps.replace(behaviour_prob=np.array([0.25, 1, 0.125]))
    shared = {"alpha": 1, "target_policy": tdl.Fixed([0.5, 0.5, 0])}

    def learned(agent, steps):
        return history(agent, steps)[0].weights.w[-1, :3]

    td = tdl.OffPolicyTD(lam=1, **shared)
    np.testing.assert_allclose(learned(td, steps), [2 * 0.5 * 0.5 * 0.5 * 4, 0.5 * 0.5 * 4, 4])
    np.testing.assert_allclose(learned(td, steps.replace(action=np.array([0, 2, 0]))), [0, 0, 4])
    followon = 0.5 * 0.5 * (2 * 0.5 * 1 + 1) + 1
    np.testing.assert_allclose(
        learned(tdl.EmphaticTD(lam=0, **shared), steps), [0, 0, 4 * followon]
    )


@pytest.mark.parametrize(
    ("kind", "settings", "plain"),
    [
        (tdl.OffPolicyTD, {}, tdl.TDLambda),
        (tdl.OffPolicyTD, {"trace": "replacing"}, tdl.TDLambda),
        (tdl.GTDLambda, {"correction_alpha": 0}, tdl.TDLambda),
        (tdl.EmphaticTD, {"lam": 1}, tdl.TDLambda),
        (tdl.OffPolicySarsaLambda, {}, tdl.ExpectedSarsaLambda),
        (tdl.Retrace, {}, tdl.ExpectedSarsaLambda),
    ],
)
def test_with_ratios_of_one_the_rules_are_on_policy(kind, settings, plain, x64):
    shared = {name: x for name, x in settings.items() if name != "correction_alpha"}
    off = history(build(kind, target_policy=tdl.Fixed(B), **settings), STEPS)[0]
    on = history(build(plain, policy=tdl.Fixed(B), **shared), STEPS)[0]
    np.testing.assert_allclose(off.weights.w, on.weights.w, atol=1e-12)
    np.testing.assert_allclose(off.weights.z, on.weights.z, atol=1e-12)


def test_tree_backup_towards_greedy_is_watkins(x64):
    backup = build(tdl.TreeBackup, target_policy=tdl.EpsilonGreedy(0))
    unlabelled = STEPS.replace(behaviour_prob=None)
    got, expected = (history(x, unlabelled)[0].weights.w for x in (backup, build(tdl.QLambda)))
    np.testing.assert_allclose(got, expected, atol=1e-12)


@pytest.mark.parametrize("kind", [tdl.OffPolicyTD, *ON_PAIRS])
def test_summed_updates_are_those_of_the_forward_view(kind, x64):
    s, total = STEPS, history(build(kind, optimizer=Frozen()), STEPS)[0].weights.optimizer_state[-1]
    pi, lam = PI[s.obs, s.action], LAM[s.next_obs]
    if kind.action_values:
        value, after = (X @ Q0)[s.obs, s.action], (PI * (X @ Q0)).sum(1)[s.next_obs]
        gradients = X[s.obs, :, None] * np.eye(ACTIONS)[s.action, None]
    else:
        value, after, gradients = X[s.obs] @ W0, X[s.next_obs] @ W0, X[s.obs]
    view, weights = {
        tdl.OffPolicyTD: (returns.off_policy_returns, pi / s.behaviour_prob),
        tdl.OffPolicySarsaLambda: (returns.corrected_returns, pi / s.behaviour_prob),
        tdl.Retrace: (returns.retrace_returns, pi / s.behaviour_prob),
        tdl.TreeBackup: (returns.tree_backup_returns, pi),
    }[kind]
    targets = view(s.reward, s.discount, value, after, lam, weights, s.last)
    np.testing.assert_allclose(total, ALPHA * np.tensordot(targets - value, gradients, 1))


@pytest.mark.parametrize("kind", [tdl.OffPolicyTD, tdl.Retrace])
def test_runs_find_the_targets_values_and_weigh_errors_by_the_behaviour(kind):
    env, b, pi = small_mdp(), np.array([0.3, 0.7]), np.array([0.8, 0.2])
    alpha = tdl.schedules.Harmonic(start=0.1, steps=500)
    agent = kind(alpha=alpha, lam=0.5, policy=tdl.Fixed(b), target_policy=tdl.Fixed(pi))
    state, got = tdl.run(agent, env, jax.random.key(0), steps=100_000, measures=["value_error"])
    solve = tdl.exact.q_pi if kind.action_values else tdl.exact.v_pi
    errors = np.asarray(state.weights.w) - solve(env, pi)
    assert abs(errors).max() < abs(solve(env, b) - solve(env, pi)).max() / 4
    squares = errors**2 @ b if kind.action_values else errors**2
    expected = np.sqrt(tdl.exact.stationary_distribution(env, b) @ squares)
    assert got.value_error[-1] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", [tdl.OffPolicyTD, tdl.GTDLambda, tdl.EmphaticTD, tdl.QRCLambda])
def test_a_large_table_learns_as_a_small_one(kind):
    """Large tables keep their traces lazily, wherever the rule allows."""
    agent = build(kind, value=tdl.Tabular(), lam=0.9)
    if kind is not tdl.QRCLambda:
        agent = agent.replace(target_policy=tdl.Fixed([0.7, 0.3, 0]))
    small, large = (replayed(agent, states)[0].weights.w[:STATES] for states in (STATES, 5000))
    np.testing.assert_allclose(large, small, atol=1e-5)


def replayed(agent, states=STATES, **changes):
    state = agent.init(jax.random.key(0), tdl.Spec(states=states, actions=ACTIONS))
    return tdl.replay(agent, state, STEPS.replace(**changes))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: replayed(tdl.OffPolicyTD(), behaviour_prob=None), "needs .*behaviour_prob"),
        (lambda: replayed(tdl.OffPolicyTD(), action=None), "needs .*action"),
        (lambda: replayed(tdl.Retrace(), behaviour_prob=0.0), "behaviour_prob .* above 0"),
        (lambda: replayed(tdl.Retrace(), behaviour_prob=2.0), "behaviour_prob .* between"),
        (lambda: replayed(tdl.Retrace(target_policy=tdl.Fixed([0.5, 0.5]))), "policy has shape"),
        (lambda: tdl.TDC(policy=tdl.Fixed(PI), target_policy=tdl.Fixed(B)), "2 in state 0"),
        (lambda: tdl.EmphaticTD(target_policy=tdl.EpsilonGreedy()), "must be Fixed"),
        (lambda: tdl.TDC(value=tdl.Network(tdl.networks.MLP())), "linear function"),
        (lambda: tdl.TDC(optimizer=tdl.optimizers.ObGD()), "plain SGD"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
