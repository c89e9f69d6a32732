import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import tdl
from tdl.envs import FiniteMDP, RandomWalk
from tdl.sweeps.execute import plan
from tdl.sweeps.grid.paths import Setup, assign
from tests.my_td import MyTD, State

WALK = RandomWalk(states=5)
AXES = {"lam": [0, 0.9], "alpha": np.array([0.1, 0.3, 0.2])}


def sweep(axes=AXES, agent=None, seeds=4, **options):
    return tdl.sweep(agent or tdl.TDLambda(), WALK, axes, seeds=seeds, episodes=5, **options)


@pytest.fixture(scope="module")
def result():
    return sweep()


def assert_equals_runs(result, build, **horizon):
    """Each cell is `tdl.run` on `build(*its settings)`, with its seed's key."""
    dims = result.diverged.dims
    for index in itertools.product(*(range(result.sizes[dim]) for dim in dims)):
        cell = result.isel(dict(zip(dims, index, strict=True)))
        *settings, seed = (cell[dim].item() for dim in dims)
        _, measures = tdl.run(*build(*settings), jax.random.key(seed), **horizon)
        assert set(cell) == set(measures)
        for name, values in measures.items():
            np.testing.assert_allclose(cell[name], values, rtol=1e-4, atol=1e-6)


def test_a_sweep_equals_a_loop_of_runs(result):
    assert_equals_runs(result, lambda lam, a: (tdl.TDLambda(lam=lam, alpha=a), WALK), episodes=5)


def test_the_dataset_is_labelled_with_the_users_values(result):
    assert result.rms_error.dims == ("lam", "alpha", "seed", "episode")
    assert result.diverged.dims == ("lam", "alpha", "seed")
    assert result.diverged.dtype == bool
    assert set(result) == {"episode_return", "episode_length", "rms_error", "diverged"}
    assert result.alpha.values.tolist() == [0.1, 0.3, 0.2]
    assert result.seed.values.tolist() == [0, 1, 2, 3]
    assert result.rms_error.sel(lam=0.9, alpha=0.3).shape == (4, 5)
    assert result.attrs["target"] == "v_π"
    assert result.attrs["engine"] in ("fused", "xla")


def test_settings_share_a_walk_and_seeds_do_not(result):
    lengths = result.episode_length.values.reshape(6, 4, 5)
    assert (lengths == lengths[0]).all()
    assert len(np.unique(lengths[0], axis=0)) == 4


def test_the_same_call_gives_the_same_bits(result):
    xr.testing.assert_identical(sweep(), result)


def test_a_run_is_the_same_alone_and_under_another_default_generator(result):
    with jax.default_prng_impl("rbg"):
        alone = sweep({"lam": [0.9], "alpha": [0.3]}, seeds=[2])
    xr.testing.assert_allclose(alone, result.sel(lam=[0.9], alpha=[0.3], seed=[2]))


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 2, 3)])
def test_the_size_of_a_block_changes_nothing(result, shape, monkeypatch):
    monkeypatch.setattr(plan, "even_shape", lambda *args, **options: shape)
    xr.testing.assert_allclose(sweep(), result)


def test_progress_rises_to_the_total(monkeypatch):
    monkeypatch.setattr(plan, "even_shape", lambda *args, **options: (2, 2, 3))
    reports = []
    sweep(progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[-1] == (24, 24)


def test_numbers_and_short_blocks_share_one_compilation(compilations, monkeypatch):
    monkeypatch.setattr(plan, "even_shape", lambda *args, **options: (2, 2, 2))
    agent = tdl.TrueOnlineTD()
    sweep({"lam": [0.1, 0.2], "alpha": [0.1, 0.2]}, agent, seeds=2, engine="xla")
    assert len(compilations) == len(set(compilations)) > 0
    compilations.clear()
    sweep({"lam": [0, 1], "alpha": np.float32([0.5, 0.6, 0.7])}, agent, seeds=5, engine="xla")
    assert not compilations


def test_a_users_own_agent(result):
    xr.testing.assert_allclose(sweep(agent=MyTD()), result)


def test_steps_with_a_short_last_interval():
    horizon = {"steps": 25, "every": 10}
    found = tdl.sweep(tdl.MonteCarlo(), WALK, {"alpha": [0.1, 0.2]}, seeds=[7, 3], **horizon)
    assert found.step.values.tolist() == [10, 20, 25]
    assert set(found) == {"reward", "episodes", "episode_return", "rms_error", "diverged"}
    assert (found.episode_return.isnull() == (found.episodes == 0)).all()
    assert_equals_runs(found, lambda alpha: (tdl.MonteCarlo(alpha=alpha), WALK), **horizon)


def test_n_across_size_buckets_and_out_of_order():
    found = sweep({"n": [9, 1, 16, 8]}, tdl.NStepTD(), seeds=2)
    assert_equals_runs(found, lambda n: (tdl.NStepTD(n=n), WALK), episodes=5)


def test_a_static_axis_lands_in_the_same_dataset(result):
    found = sweep({"trace": ["replacing", "accumulating"], "alpha": [0.1, 0.3]}, seeds=2)
    assert_equals_runs(found, lambda kind, a: (tdl.TDLambda(trace=kind, alpha=a), WALK), episodes=5)
    assert found.rms_error.sel(trace="replacing").shape == (2, 2, 5)


def test_axes_of_objects_and_of_nested_sizes():
    values = [tdl.Linear(tdl.features.Aggregate(groups=groups)) for groups in (2, 5)]
    objects = sweep({"value": values}, seeds=2)
    assert_equals_runs(objects, lambda value: (tdl.TDLambda(value=value), WALK), episodes=5)
    sizes = sweep({"value.features.groups": [2, 5]}, tdl.TDLambda(value=values[0]), seeds=2)
    np.testing.assert_array_equal(sizes.rms_error, objects.rms_error)


def test_each_gamma_is_scored_against_its_own_truth():
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.ones(4), (4, 2)).astype(np.float32)
    env = FiniteMDP(transitions=p, rewards=rng.normal(size=(4, 2)), start=p[0, 0], gamma=0.5)
    agent, axes = tdl.TDLambda(), {"env.gamma": [0, 0.5, 0.9], "alpha": [0, 0.1]}
    found = tdl.sweep(agent, env, axes, seeds=2, steps=20, every=10)
    assert_equals_runs(
        found, lambda g, a: (agent.replace(alpha=a), env.replace(gamma=g)), steps=20, every=10
    )
    truths = [tdl.exact.v_pi(env.replace(gamma=gamma)) for gamma in axes["env.gamma"]]
    untrained = found.rms_error.sel(alpha=0, seed=0, step=20)
    np.testing.assert_allclose(untrained, np.sqrt(np.mean(np.square(truths), 1)), rtol=1e-5)


@pytest.mark.parametrize(
    "agent",
    [
        tdl.TDLambda(),
        tdl.TrueOnlineTD(),
        tdl.NStepTD(),
        tdl.MonteCarlo(),
        tdl.OfflineLambdaReturn(),
        tdl.OnlineLambdaReturn(),
        MyTD(),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_a_diverged_run_is_flagged_and_worst_and_harms_no_other(agent):
    wild, tame = (sweep({"alpha": [0.1, alpha, 0.3]}, agent) for alpha in (1e20, 0.2))
    xr.testing.assert_identical(wild.sel(alpha=[0.1, 0.3]), tame.sel(alpha=[0.1, 0.3]))
    assert not tame.diverged.any()
    assert not wild.to_dataarray().isnull().any()
    lost = wild.sel(alpha=1e20)
    assert lost.diverged.all()
    worst = lost.rms_error == np.inf
    assert worst.isel(episode=-1).all()
    assert (worst.astype(int).diff("episode") >= 0).all()
    assert ((lost.episode_return == -np.inf) == worst).all()


class Primed(MyTD):
    """Starts from a value that is worked out from `p`, plus `v0`."""

    p: tdl.Scalar = 0.0
    v0: tdl.Scalar = 0.0
    count: int = 0
    hump: tdl.Scalar = tdl.field(default=0.0, init=False)

    def __post_init__(self):
        object.__setattr__(self, "hump", 8 * self.p * (1 - self.p))

    def init(self, key, spec):
        return State(jnp.full(spec.states, self.v0) + self.hump, jnp.zeros(spec.states))


def primed(axes, **settings):
    return tdl.sweep(Primed(**settings), WALK, axes, seeds=1, episodes=2).rms_error


def test_a_derived_field_follows_every_value_of_an_axis():
    swept = primed({"p": [0, 1, 0.5]})
    np.testing.assert_allclose(swept.sel(p=0.5), primed({}, p=0.5), rtol=1e-5)
    assert (swept.sel(p=0.5) > 2 * swept.sel(p=0)).all()


def test_a_whole_number_on_a_float_field_is_a_float():
    assert type(assign(Setup(Primed(), WALK), {"v0": 1}).agent.v0) is float


@pytest.mark.parametrize("counts", [[3 * 10**9], [0, 3 * 10**9]])
def test_an_integer_that_would_wrap_is_refused(counts):
    with pytest.raises(ValueError, match="count holds 3000000000"):
        primed({"count": counts})
