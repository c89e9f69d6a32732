"""Step sizes that follow a schedule, once α δ is below the spacing of float32 near the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tdl
from tdl.core.sums import Residual, in_residual, with_residuals_as
from tdl.gradients import Sparse, add
from tdl.optimizers import SGD, ObGD, Optax, RunningMax
from tdl.planning import Dyna, DynaQ, LinearDyna, PrioritizedSweeping
from tdl.sweeps.programs import states
from tests.scheduled_states import write as old

KEY = jax.random.key(0)
SPACING = np.spacing(np.float32(1))
ONES = tdl.Tabular(initial=1.0)
SMALL, LARGE = (tdl.Spec(states=n, actions=2, time_limit=10) for n in (3, 3000))


def tiny(t):
    return 4e-9 / (1 + t / 4000)


def recording(steps=4000):
    rng = np.random.default_rng(0)
    obs, actions = rng.integers(3, size=steps + 1), rng.integers(2, size=steps + 1)
    return tdl.Transition(
        obs=obs[:-1],
        action=actions[:-1],
        reward=2.0 + actions[:-1],
        discount=0.5,
        next_obs=obs[1:],
        next_action=actions[1:],
        last=np.arange(steps) % 10 == 9,
        behaviour_prob=0.5,
    )


def case(kind, *, spec=SMALL, quick=False, **settings):
    agent = kind(alpha=tiny, value=ONES, **settings)
    name = f"{kind.__name__}-{type(settings.get('optimizer', SGD())).__name__}-{spec.states}"
    return pytest.param(agent, spec, id=name, marks=() if quick else pytest.mark.slow)


def dyna(**settings):
    return Dyna(tdl.QLambda(**settings), planning_steps=1)


CASES = [
    case(tdl.TDLambda),
    case(tdl.TrueOnlineSarsa),
    case(tdl.TrueOnlineSarsa, spec=LARGE, quick=True),
    case(tdl.QLambda, spec=LARGE),
    case(tdl.NStepTD),
    case(tdl.MonteCarlo),
    case(tdl.OfflineLambdaReturn),
    case(tdl.OnlineLambdaReturn),
    case(tdl.EmphaticTD),
    case(tdl.Retrace),
    case(tdl.GTDLambda, correction_alpha=tiny, quick=True),
    case(tdl.QRCLambda, correction_alpha=tiny),
    case(tdl.ActorCritic, critic_alpha=tiny),
    case(tdl.Reinforce, baseline=True, baseline_alpha=tiny, discounted=False),
    case(tdl.TracePolicyGradient, baseline=True, baseline_alpha=tiny),
    case(tdl.TDLambda, optimizer=ObGD()),
    case(tdl.NStepTD, optimizer=RunningMax()),
    case(tdl.NStepTD, optimizer=Optax(optax.adamw, weight_decay=0.1), quick=True),
    case(DynaQ),
    case(PrioritizedSweeping),
    case(LinearDyna),
    case(dyna),
]


def learn(agent, spec):
    """The change in all that an agent learns by a step size, having started near 1."""
    state = agent.init(KEY, spec)
    own = [name for name in ("h", "mean_reward") if hasattr(state, name)]
    state = state.replace(**{name: getattr(state, name) + 1 for name in own})
    if isinstance(agent, tdl.QRCLambda):
        state = state.replace(correction=state.correction.replace(w=state.correction.w + 1))
        # With a clear best action, rounding decides neither the cuts nor the bootstrap's gradient.
        state = state.replace(weights=state.weights.replace(w=state.weights.w + jnp.arange(2) / 2))

    def learned(state):
        nodes = jax.tree.leaves(state, lambda x: hasattr(x, "w"))
        return [x.w for x in nodes if hasattr(x, "w")] + [getattr(state, name) for name in own]

    end, _ = tdl.replay(agent, state, recording(), key=KEY)
    return jax.tree.map(np.subtract, learned(end), learned(state))


@pytest.mark.parametrize(("agent", "spec"), CASES)
def test_steps_too_small_for_float32_add_up_as_in_float64(agent, spec):
    single = learn(agent, spec)
    with jax.enable_x64():
        double = learn(agent, spec)
    for x, y in zip(single, double, strict=True):
        moved = abs(y).max()
        assert moved > 5 * SPACING
        # Planners draw other samples in float64.
        assert_allclose(x, y, rtol=0, atol=0.1 * moved if hasattr(agent, "plan") else SPACING)


class Coin(tdl.Env):
    @property
    def spec(self):
        return tdl.Spec(states=1)

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, state, action, key):
        return state, tdl.Outcome(obs=state, reward=1.0 * jax.random.bernoulli(key, 0.9))


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_a_harmonic_step_size_gives_the_sample_mean(engine):
    """A prior of 0.5 that weighs as much as 2²⁶ samples starts the run where rounding bites."""
    prior, steps = 2**26, 20_000
    alpha = tdl.schedules.Harmonic(start=1 / (prior + 1), steps=prior + 1)
    agent = tdl.TDLambda(alpha=alpha, lam=0.0, value=tdl.Tabular(initial=0.5))
    measures = {"w": lambda state: state.weights.w[0], "reward": "reward"}
    result = tdl.sweep(
        agent, Coin(gamma=0.0), seeds=2, steps=steps, every=steps, measures=measures, engine=engine
    )
    want = (0.5 * prior + result.reward.astype(float)) / (prior + steps)
    assert_allclose(result.w, want, rtol=0, atol=SPACING / 2)


@pytest.mark.slow
def test_lazy_weights_keep_their_residual_under_vmap_and_derivatives():
    def total(scale):
        agent = tdl.TDLambda(alpha=tdl.schedules.Harmonic(start=scale, steps=4000), value=ONES)
        return (tdl.replay(agent, agent.init(KEY, LARGE), recording())[0].weights.w - 1).sum()

    scales = jnp.array([2e-9, 4e-9])
    totals, slopes = jax.vmap(lambda x: jax.jvp(total, (x,), (jnp.ones(()),)))(scales)
    assert totals.min() > 50 * SPACING
    assert_allclose(totals, slopes * scales, atol=2 * SPACING)  # Such small steps add linearly.
    assert_allclose(jax.vmap(total)(scales), totals, atol=2 * SPACING)


def test_an_index_that_occurs_twice_counts_twice():
    w = jnp.ones(3)
    learned, x = (w, Residual.of(w, tiny)), Sparse(index=(jnp.array([0, 2, 0]),), values=1.0)
    for _ in range(8):
        learned = add(*learned, SPACING / 8, x)
    assert_array_equal(learned[0], 1 + SPACING * np.array([2, 0, 1]))


def test_a_constant_step_size_has_no_residual():
    for agent in (tdl.TDC(), tdl.TracePolicyGradient(baseline=True), tdl.QRCLambda(), LinearDyna()):
        assert not any(in_residual(jax.eval_shape(agent.init, KEY, SMALL)))


def test_an_optimiser_with_a_step_of_its_own_still_takes_it():
    class Projected(SGD):
        def step(self, state, w, alpha, delta, z):
            state, w, used = super().step(state, w, alpha, delta, z)
            return state, jnp.minimum(w, 1.5), used

    agent = tdl.TDLambda(alpha=old.ALPHA, optimizer=Projected())
    state, _ = tdl.replay(agent, agent.init(KEY, SMALL), recording(100))
    assert_array_equal(state.weights.w, 1.5)


class TestStatesWithoutResiduals:
    kept = np.load(old.FOLDER / "kept.npz")

    @pytest.fixture
    def like(self):
        return old.AGENT.init(KEY, old.ENV.spec)

    def check(self, state):
        assert_array_equal(state.actor.w, self.kept["actor"])
        assert_array_equal(state.critic.w, self.kept["critic"])
        assert_array_equal(state.critic.z, self.kept["z"])
        assert state.steps == 30
        assert not state.actor.residual.lost.any()
        assert not state.critic.residual.lost.any()

    def test_a_saved_one_restores(self, like):
        self.check(tdl.restore(old.FOLDER / "saved", jax.tree.map(lambda x: x + 1, like)))

    @pytest.mark.parametrize("padding", [0, 4, 1000])
    def test_a_kept_one_unpacks(self, like, padding):
        self.check(states.unpack(np.pad(self.kept["row"], (0, padding)), like))

    def test_a_row_that_is_cut_short_is_refused(self, like):
        with pytest.raises(ValueError, match="does not fit"):
            states.unpack(self.kept["row"][:-4], like)

    def test_residuals_are_kept_and_saved_and_can_be_left_behind(self, like, tmp_path):
        state = jax.tree.map(lambda x: x + np.arange(x.size).reshape(x.shape) + 1, like)
        tdl.save(tmp_path / "state", state)
        row = states.pack(jax.tree.map(lambda x: np.asarray(x)[None], state), 1)[0]
        for copy in (states.unpack(row, like), tdl.restore(tmp_path / "state", like)):
            jax.tree.map(assert_array_equal, copy, state)
        constant = tdl.ActorCritic().init(KEY, old.ENV.spec)
        plain = tdl.restore(tmp_path / "state", constant)
        jax.tree.map(assert_array_equal, plain, with_residuals_as(state, constant))
        assert jax.tree.structure(with_residuals_as(plain, like)) == jax.tree.structure(like)
