"""SwiftTD against a float64 reference, and against its authors' package if that is installed."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tdl
from benchmarks.peers.swift_td import Indices
from tdl import rules
from tests import recordings, references
from tests.recordings import ACTIONS, STATES, ByState

KEY, LAMBDAS = jax.random.key(0), np.array([0.9, 0.0, 1.0, 0.6])
STEPS = recordings.recording(lengths=(7, 1, 40, 2, 5, 33))
DENSE = np.random.default_rng(0).normal(size=(STATES, 3)) * (np.eye(STATES, 3) == 0)
SETTINGS = {
    "free": {"alpha": 0.01, "meta_alpha": 0.002, "eta": 0.9, "eta_min": 1e-9, "decay": 0.9},
    "bounded": {"alpha": 0.2, "meta_alpha": 0.3, "eta": 0.12, "eta_min": 0.04, "decay": 0.9},
}


class SwiftSarsa(rules.OnPairs, tdl.SwiftTD):
    pass


@pytest.mark.parametrize("actions", [None, ACTIONS], ids=["dense v", "tabular q"])
def test_every_update_matches_the_definition_and_at_rest_is_true_online(actions, x64):
    features = np.eye(STATES) if actions else DENSE
    value = tdl.Linear(tdl.features.Identity() if actions else tdl.features.Table(DENSE), initial=1)
    first = np.ones(features.shape[1] * (actions or 1))
    episodes = references.episodes_of(STEPS, features, LAMBDAS, actions)

    def learned(**settings):
        kind = SwiftSarsa if actions else tdl.SwiftTD
        states, _ = recordings.history(
            kind(lam=ByState(values=LAMBDAS), value=value, **settings), STEPS
        )
        return states.weights.w.reshape(len(STEPS.last), -1)

    for settings in SETTINGS.values():
        wanted = references.swift(first, episodes, *settings.values())
        assert_allclose(learned(**settings), wanted, atol=1e-12, equal_nan=False)
        assert abs(learned(**settings | {"meta_alpha": 0.0}) - wanted).max() > 1e-6
    at_rest = learned(**SETTINGS["free"] | {"alpha": 0.07, "meta_alpha": 0.0, "eta": 9.0})
    assert_allclose(
        at_rest, references.online_lambda_return(first, episodes, 0.07), atol=1e-12, equal_nan=False
    )


def test_a_step_size_that_equals_the_bound_does_not_pass_it():
    episodes = references.episodes_of(STEPS, np.eye(STATES), 0.9)
    for eta in (0.01, 0.03, 0.05, 0.1, 0.2, 0.3):
        states, _ = recordings.history(tdl.SwiftTD(alpha=eta, eta=eta, meta_alpha=0.0), STEPS)
        wanted = references.online_lambda_return(np.zeros(STATES), episodes[:2], eta)
        assert_allclose(states.weights.w[: len(wanted)], wanted, atol=1e-6)
        assert_allclose(np.exp(states.weights.own["beta"]), eta, rtol=1e-5)


def sparse_stream(size, active, steps, ends):
    """Active features, some of which are frequent, and the steps between them."""
    rng = np.random.default_rng(0)
    chances = 1 / np.arange(1, size + 1)
    x = np.array(
        [rng.choice(size, active, False, chances / chances.sum()) for _ in range(steps + 1)]
    )
    last, reward = np.isin(np.arange(steps), ends), 1 + rng.normal(size=steps)
    return x, tdl.Transition(obs=x[:-1], reward=reward, discount=0.9, next_obs=x[1:], last=last)


def predictions(agent, steps):
    spec = tdl.Spec(obs_shape=steps.obs.shape[1:])
    state, info = tdl.replay(agent, agent.init(KEY, spec), steps)
    return state.weights, info.prediction


def test_many_sparse_features_match_the_definition_on_a_short_list(x64):
    size, ends = 4000, (0, 30, 31, 400)
    indices, steps = sparse_stream(size, 4, 900, ends)
    x = np.zeros((len(indices), size))
    np.put_along_axis(x, indices, 1, 1)
    for lam, settings in zip((0.0, 0.8), SETTINGS.values(), strict=True):
        rows = [references.Step(x[t], r, 0.9, x[t + 1], lam) for t, r in enumerate(steps.reward)]
        episodes = [rows[a + 1 : b + 1] for a, b in zip((-1, *ends), (*ends, 899), strict=True)]
        wanted = references.swift(np.zeros(size), episodes, *settings.values())
        agent = tdl.SwiftTD(lam=lam, value=tdl.Linear(Indices(size=size)), **settings)
        weights, v = predictions(agent, steps)
        assert_allclose(weights.w, wanted[-1], atol=1e-12, equal_nan=False)
        assert_allclose(v[1:], (wanted[:-1] * x[1:-1]).sum(1), atol=1e-12, equal_nan=False)
        assert weights.length < x.any(0).sum() / 2


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_it_follows_its_authors_package(form):
    swifttd = pytest.importorskip("swifttd", "0.2.2")
    x, steps = sparse_stream(4000, 4, 500, ())
    size, kind, features = 4000, swifttd.SwiftTDBinaryFeatures, Indices(size=4000)
    if form == "dense":
        x = np.random.default_rng(1).normal(0.2, 0.3, size=(501, 8))
        size, kind, features = 8, swifttd.SwiftTDNonSparse, tdl.features.Identity()
        steps = steps.replace(obs=x[:-1], next_obs=x[1:])
    # At the bound their sparse learner departs from their dense one, which is the one followed.
    for settings in SETTINGS.values() if form == "dense" else [SETTINGS["free"]]:
        alpha, meta_alpha, eta, eta_min, decay = settings.values()
        theirs = kind(size, 0.8, alpha, 0.9, 0.0, eta, decay, meta_alpha, eta_min)
        wanted = []
        for features_now, reward in zip(x.tolist(), [0, *steps.reward[:-1]], strict=False):
            theirs.step(features_now, reward)
            wanted.append(theirs.predict(features_now))
        _, v = predictions(tdl.SwiftTD(lam=0.8, value=tdl.Linear(features), **settings), steps)
        assert_allclose(v, wanted, rtol=1e-4, atol=1e-4, equal_nan=False)


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="eta_min must be at most eta"):
        tdl.SwiftTD(eta=0.01, eta_min=0.1)
    with pytest.raises(TypeError, match="alpha must be finite and above 0"):
        tdl.SwiftTD(alpha=tdl.schedules.Linear(start=0.1, steps=9))
    with pytest.raises(ValueError, match="needs a table or a linear function"):
        tdl.SwiftTD(value=tdl.Network(tdl.networks.MLP((3,))))
