"""Every agent under jit and vmap, in a sweep, and on both engines."""

import optax
import pytest

import tdl
from tdl import agents
from tdl.schedules import Exponential, Harmonic, Linear
from tests.contract import check_contract, small_mdp

LAM, ALPHA, N = {"lam": [0.3, 0.9]}, {"alpha": [0.05, 0.2]}, {"n": [1, 3]}
DENSE = tdl.Linear(tdl.features.Table([[1, 0.5], [0, 1], [-0.5, 0.5], [0.3, 0], [0, 0]]))
NETWORK = tdl.Network(tdl.networks.MLP((4,)))

# Between them, the cases also cover each kind of approximator, policy, schedule and optimiser.
CASES = [
    (tdl.TDLambda(), LAM | ALPHA),
    (tdl.TrueOnlineTD(alpha=Harmonic(start=0.3, steps=5), value=DENSE), {"alpha.power": [0.6, 1]}),
    (tdl.NStepTD(policy=tdl.Fixed([0.2, 0.8])), N),
    (tdl.OfflineLambdaReturn(), LAM),
    (tdl.OnlineLambdaReturn(), LAM),
    (tdl.MonteCarlo(), ALPHA),
    (
        tdl.SarsaLambda(trace="clearing", policy=tdl.EpsilonGreedy(Linear(start=1, steps=9))),
        LAM | {"policy.epsilon.end": [0.0, 1.0]},
    ),
    (tdl.TrueOnlineSarsa(alpha=Exponential(start=0.3, half_life=9)), {"alpha.start": [0.1, 0.3]}),
    (tdl.NStepSarsa(), N),
    (tdl.OfflineSarsaLambda(value=DENSE), LAM),
    (tdl.OnlineSarsaLambda(), LAM),
    (tdl.MonteCarloControl(), ALPHA),
    (tdl.ExpectedSarsaLambda(policy=tdl.Softmax()), {"policy.temperature": [0.1, 1.0]}),
    (
        tdl.QLambda(alpha=0.01, value=NETWORK, optimizer=tdl.optimizers.Optax(optax.adam)),
        {"optimizer.b1": [0.0, 0.9]},
    ),
    (tdl.TracePolicyGradient(alpha=0.3, baseline=True), {"baseline_alpha": [0.01, 0.5]}),
    (tdl.Reinforce(baseline=True), ALPHA | {"baseline_alpha": [0.1, 0.5]}),
    (tdl.ActorCritic(alpha=0.3, critic_lam=0.5, discounted=True), {"critic_lam": [0.0, 0.9]}),
]


@pytest.mark.parametrize(("agent", "axes"), CASES, ids=[type(agent).__name__ for agent, _ in CASES])
def test_contract(agent, axes, compilations):
    report = check_contract(agent, small_mdp(), axes, compilations)
    assert report["traces"] == "passed"
    assert (report["time_limit"] == "passed") == agent.predicts_values


def test_contract_with_continuous_actions(compilations):
    agent = tdl.ActorCritic(value=NETWORK, critic_alpha=0.001, alpha=0.001)
    env = tdl.envs.Gymnax("Pendulum-v1", time_limit=5)
    check_contract(agent, env, LAM, compilations, steps=12, every=4)


def test_each_family_is_covered():
    families = {"td_lambda", "n_step", "episodic", "lambda_return", "control"}
    families |= {"actors", "reinforce"}
    public = [x for name in agents.__all__ if callable(x := getattr(agents, name))]
    wanted = {kind for kind in public if kind.__module__.rpartition(".")[2] in families}
    assert {type(agent) for agent, _ in CASES} == wanted
