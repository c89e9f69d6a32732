"""Every optimiser of optax, through an agent, against optax used directly."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import tdl
from tdl.optimizers import Optax

KEY = jax.random.key(0)
SPEC = tdl.Spec(states=4, actions=2)
RNG = np.random.default_rng(0)
FIRST = RNG.normal(size=(4, 2))
STEPS = tdl.Transition(
    obs=RNG.integers(4, size=20),
    action=RNG.integers(2, size=20),
    reward=RNG.normal(size=20),
    discount=0.0,
    next_obs=0,
    next_action=0,
    last=True,
)
DECAYING = tdl.schedules.Harmonic(start=0.05, steps=4)


def takes_a_rate(f):
    return inspect.isfunction(f) and "learning_rate" in next(
        iter(inspect.signature(f).parameters), ""
    )


def own_state(rate, shrink=None):
    """Keeps its rate in a state of its own, and may adapt it there."""

    def update(gradient, state, w=None):
        return -state * gradient, state if shrink is None else shrink * state

    return optax.GradientTransformation(lambda w: jnp.asarray(rate), update)


injected_sgd = optax.inject_hyperparams(optax.sgd)
FACTORIES = {
    name: f
    for module in (optax, optax.contrib)
    for name, f in inspect.getmembers(module, takes_a_rate)
    if not name.startswith("_")
} | {
    "injected": injected_sgd,
    "injected adam": lambda rate: optax.inject_hyperparams(optax.adam)(learning_rate=rate),
    "injected rprop": optax.inject_hyperparams(optax.rprop),
    "injected schedule": lambda rate: injected_sgd(lambda t: rate / (1 + t)),
    "injected, if finite": lambda rate: optax.apply_if_finite(injected_sgd(rate), 3),
    "injected, in pairs": lambda rate: optax.MultiSteps(
        injected_sgd(rate), 2
    ).gradient_transformation(),
    "own": own_state,
    "own, adapted": functools.partial(own_state, shrink=0.9),
    "lbfgs, no search": functools.partial(optax.lbfgs, linesearch=None),
    "mechanized": lambda rate: optax.contrib.mechanize(optax.sgd(rate)),
    "sam": lambda rate: optax.contrib.sam(optax.sgd(rate), optax.sgd(0.01)),
}
ARGUMENTS = {
    "noisy_sgd": {"key": 0},
    "dpsgd": {"l2_norm_clip": 1.0, "noise_multiplier": 0.1, "key": 0},
}
UNUSABLE = dict.fromkeys(["lbfgs", "polyak_sgd", "momo", "momo_adam"], "'value'.*no loss value") | {
    "sophia": "obj_fn.*loss function",
    "dpsgd": "batch of gradients",
}
ADAPTED = {"rprop", "scale_by_rprop", "injected rprop", "own, adapted"}
QUICK = {"rprop", "injected adam", "sam"}
USABLE = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in FACTORIES
    if name not in UNUSABLE
]


def by_agent(name, alpha):
    optimizer = Optax(FACTORIES[name], **ARGUMENTS.get(name, {}))
    agent = tdl.SarsaLambda(alpha=alpha, value=tdl.Tabular(initial=FIRST), optimizer=optimizer)
    return tdl.replay(agent, agent.init(KEY, SPEC), STEPS)[0].weights.w


def by_optax(name, rate):
    """Each step is terminal, so Sarsa descends the squared error of one entry."""
    optimizer, w = FACTORIES[name](rate, **ARGUMENTS.get(name, {})), jnp.asarray(FIRST)

    @jax.jit
    def step(w, state, s, a, r):
        updates, state = optimizer.update(jax.grad(lambda w: (w[s, a] - r) ** 2 / 2)(w), state, w)
        return optax.apply_updates(w, updates), state

    state = optimizer.init(w)
    for row in zip(STEPS.obs, STEPS.action, STEPS.reward, strict=True):
        w, state = step(w, state, *row)
    return w


@pytest.mark.parametrize("name", USABLE)
def test_each_alpha_of_a_batch_is_the_learning_rate(x64, name):
    alphas = [0.003, 0.05]
    for alpha, w in zip(
        alphas, jax.vmap(lambda x: by_agent(name, x))(jnp.array(alphas)), strict=True
    ):
        assert_allclose(w - FIRST, by_optax(name, alpha) - FIRST, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "same"),
    [
        pytest.param("injected", "sgd", marks=pytest.mark.slow),
        pytest.param("injected adam", "adam", marks=pytest.mark.slow),
        pytest.param("injected, if finite", "sgd", marks=pytest.mark.slow),
        ("injected, in pairs", "sgd"),
        ("own", "sgd"),
    ],
)
def test_a_rate_in_the_state_follows_a_schedule(x64, monkeypatch, name, same):
    if "pairs" in name:  # It takes its steps at t = 1, 3, 5, ...
        monkeypatch.setitem(
            FACTORIES, same, lambda f: optax.MultiSteps(optax.sgd(lambda n: f(2 * n + 1)), 2)
        )
    assert_allclose(by_agent(name, DECAYING), by_optax(same, DECAYING), rtol=1e-9)


@pytest.mark.parametrize("name", sorted(ADAPTED))
def test_a_rate_that_is_read_once_refuses_a_schedule(name):
    with pytest.raises(ValueError, match=r"first step sizes.*not a schedule"):
        by_agent(name, DECAYING)


@pytest.mark.parametrize("name", UNUSABLE)
def test_one_that_needs_more_than_a_gradient_says_so(name):
    with pytest.raises(ValueError, match=f"{name}.*{UNUSABLE[name]}"):
        by_agent(name, 0.1)


def test_a_state_goes_on_with_new_settings():
    first = tdl.SarsaLambda(alpha=0.5, optimizer=Optax(injected_sgd, momentum=0.9))
    second = tdl.SarsaLambda(alpha=0.1, optimizer=Optax(injected_sgd, momentum=0.2))
    got, want = (tdl.replay(second, x.init(KEY, SPEC), STEPS)[0] for x in (first, second))
    assert_allclose(got.weights.w, want.weights.w)


def test_an_episode_too_long_for_its_buffer_still_shows_under_rprop():
    agent = tdl.MonteCarlo(capacity=3, optimizer=Optax(optax.rprop))
    steps = STEPS.replace(obs=0, action=0, next_obs=0, next_action=0, last=np.arange(20) == 19)
    state, _ = jax.jit(tdl.replay)(agent, agent.init(KEY, SPEC), steps)
    assert not agent.is_finite(state, 0)


@pytest.mark.parametrize("engine", [pytest.param("xla", marks=pytest.mark.slow), "fused"])
def test_a_sweep_gives_rprop_each_alpha(engine):
    log = tdl.Transition(obs=np.zeros(2, int), reward=1.0, discount=0.0, next_obs=0, last=True)
    agent, alphas = tdl.TDLambda(optimizer=Optax(optax.rprop)), [0.001, 0.1]
    measures = {"w": lambda state: state.weights.w[0]}
    options = {"seeds": 1, "steps": 2, "every": 2, "measures": measures, "engine": engine}
    result = tdl.sweep(agent, tdl.envs.Recorded(log), {"alpha": alphas}, **options)

    def direct(alpha):
        optimizer, w = optax.rprop(alpha), jnp.zeros(())
        state = optimizer.init(w)
        for _ in range(2):
            update, state = optimizer.update(w - 1, state)
            w += update
        return w

    assert_allclose(result.w.values.ravel(), list(map(direct, alphas)), rtol=1e-6)
