"""Statistics over tasks, against the definitions of Agarwal et al. (2021)."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from tdl import analysis
from tests.synthetic import ERROR, RETURN, comparison, on_tasks, runs

INF, NAN = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("error")
REFERENCES = {  # Of scores [..., tasks, seeds].
    "mean": lambda x: x.mean(-1).mean(-1),
    "median": lambda x: np.median(x.mean(-1), -1),
    "iqm": lambda x: stats.trim_mean(x.reshape(*x.shape[:-2], -1), 0.25, -1),
}
every_statistic = pytest.mark.parametrize("statistic", REFERENCES)


def scores(agents=3, tasks=5, seeds=7):
    rng = np.random.default_rng(0)
    return rng.gamma(3, size=(agents, tasks, seeds)) * rng.uniform(1, 100, (tasks, 1))


@every_statistic
def test_estimates_follow_their_definitions_on_every_scale(statistic):
    x = scores()
    low, high = x.min((0, 2), keepdims=True), x.max((0, 2), keepdims=True)
    pooled = stats.rankdata(x.swapaxes(0, 1).reshape(5, -1), axis=1).reshape(5, 3, 7).swapaxes(0, 1)
    bounds = {f"t{i}": (-i, 10) for i in range(5)}
    shift = np.arange(5)[:, None]
    for scale, normalized in [
        (None, x),
        ("range", (x - low) / (high - low)),
        ("rank", (pooled - 0.5) / 21),
        (bounds, (x + shift) / (10 + shift)),
    ]:
        summary = analysis.aggregate(on_tasks(x), statistic=statistic, normalize=scale)
        np.testing.assert_allclose(summary.estimate, REFERENCES[statistic](normalized))
        assert ((summary.low < summary.estimate) & (summary.estimate < summary.high)).all()


@pytest.mark.parametrize("scale", ["rank", "range"])
def test_a_tasks_units_and_the_measures_direction_do_not_matter(scale):
    x = scores()
    errors = on_tasks(3 - x * np.array([1, 1e6, 1e-3, 2, 5])[:, None], ERROR)
    a, b = (analysis.aggregate(y, normalize=scale) for y in (on_tasks(x), errors))
    xr.testing.assert_allclose(a, b)


@every_statistic
def test_with_many_seeds_the_interval_is_the_stratified_bootstraps(statistic):
    (x,) = scores(1, 5, 200)
    ours = analysis.aggregate(on_tasks([x]), statistic=statistic, normalize=None).squeeze()

    def of(*tasks, axis):
        return REFERENCES[statistic](np.stack(tasks, -2))

    low, high = stats.bootstrap(
        x, of, method="percentile", n_resamples=2000, rng=0
    ).confidence_interval
    np.testing.assert_allclose([ours.low, ours.high], [low, high], atol=0.15 * (high - low))


@every_statistic
@pytest.mark.parametrize(("seeds", "shared"), [(2, 0), (3, 0), (10, 0), (3, 2), (10, 2)])
def test_intervals_cover_the_truth_even_where_tasks_share_their_luck(statistic, seeds, shared):
    rng = np.random.default_rng(seeds)
    x = rng.normal(size=(3000, 3, seeds)) + shared * rng.normal(size=(3000, 1, seeds))
    trials = runs(x + np.array([[-1], [0], [1]]), agent=np.arange(3000), env=list("abc"))
    summary = analysis.aggregate(trials, statistic=statistic, normalize=None, resamples=100)
    assert 0.935 < ((summary.low < 0) & (summary.high > 0)).mean() < 0.99


def test_the_probability_of_improvement_is_mann_and_whitneys():
    x = scores().round(-2)
    x[0, 0, :2] = x[1, 0, 0] = -INF
    chances = analysis.probability_of_improvement(on_tasks(x))
    for a, b in [(0, 1), (2, 0), (1, 2)]:
        u = stats.mannwhitneyu(x[a], x[b], axis=1).statistic
        assert chances.estimate[a, b] == pytest.approx(u.mean() / 49)
        assert chances.low[a, b] < chances.estimate[a, b] < chances.high[a, b]
    xr.testing.assert_allclose(analysis.probability_of_improvement(on_tasks(-x, ERROR)), chances)


def test_a_few_wins_are_no_certainty():
    chances = analysis.probability_of_improvement(on_tasks([[[4, 5, 6]], [[1, 2, 3]]]))
    exact = stats.binomtest(3, 3).proportion_ci()
    assert (chances.low[0, 1], chances.high[0, 1]) == pytest.approx(tuple(exact))


def test_a_profile_is_the_share_of_runs_above_each_threshold():
    x, taus = scores().round(-2), np.array([200, 0, 100, 1e9])
    x[0, 0, 0] = -INF
    expected = (x[..., None] > taus).mean((1, 2))
    profile = analysis.performance_profile(on_tasks(x), thresholds=taus, normalize=None)
    np.testing.assert_allclose(profile.estimate, expected)
    assert ((profile.low <= expected + 1e-12) & (expected <= profile.high + 1e-12)).all()
    errors = analysis.performance_profile(on_tasks(-x, ERROR), thresholds=-taus, normalize=None)
    np.testing.assert_allclose(errors.estimate, expected)


@pytest.mark.parametrize("seeds", [2, 5])
def test_a_profiles_band_covers_the_truth(seeds):
    centres, taus = np.array([[0], [0], [1]]), np.array([-1, 0, 1, 2])
    x = centres + np.random.default_rng(0).normal(size=(1000, 3, seeds))
    trials = runs(x, agent=np.arange(1000), env=list("abc"))
    band = analysis.performance_profile(trials, thresholds=taus, normalize=None, resamples=50)
    truth = stats.norm.cdf(taus - centres).mean(0)
    assert ((band.low <= truth) & (truth <= band.high)).mean("agent").min() > 0.95


@pytest.mark.parametrize("flat", [False, True])
def test_an_untuned_comparison_is_tuned_first(flat):
    summary = analysis.aggregate(comparison(flat), "rms_error")
    assert summary.estimate.to_series().to_dict() == pytest.approx({"td": 0.75, "n-step": 0.25})
    assert summary.runs.values.tolist() == [2 * 3] * 2


def test_a_larger_grid_gives_an_agent_no_advantage():
    """Both agents are pure noise, but one has thirty tries on each of 300 tasks."""
    x = np.random.default_rng(0).normal(size=(2, 300, 30, 4))
    x[1, :, 1:] = NAN
    noise = runs(x, agent=["many", "one"], env=np.arange(300), kind=list(map(str, range(30))))
    honest, flattered = (analysis.aggregate(noise, held_out=h, resamples=100) for h in (0.5, 0))
    assert honest.estimate[0] == pytest.approx(0.5, abs=0.03)
    assert flattered.estimate[0] > 0.6


def test_an_agent_whose_every_setting_diverged_comes_last():
    result = comparison(False)
    result.rms_error[0, 1] = INF
    with pytest.warns(analysis.SelectionWarning, match="no setting has a finite score"):
        summary = analysis.aggregate(result, "rms_error")
    assert summary.estimate.values == pytest.approx([0.75 / 2, 0.5])
    assert summary.diverged.values.tolist() == [3, 0]


def test_a_missing_run_takes_its_seed_from_every_agent():
    x = scores()
    x[0, 1, 2] = NAN
    with pytest.warns(UserWarning, match="14 runs are left out"):
        summary = analysis.aggregate(on_tasks(x))
    xr.testing.assert_equal(summary, analysis.aggregate(on_tasks(np.delete(x, 2, -1))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: analysis.aggregate(x, normalize="ranks"), "did you mean 'rank'"),
        (lambda x: analysis.aggregate(x, normalize={"t0": (0, 1)}), "on the task 't1'"),
        (lambda x: analysis.aggregate(x[:, :1], normalize={"t0": (1, 0)}), "then a better one"),
        (lambda x: analysis.aggregate(x.where(x.seed > 0, -INF), normalize="range"), "no range"),
        (lambda x: analysis.aggregate(x.sel(agent="a")), "ranks need two agents"),
        (lambda x: analysis.aggregate(x.drop_attrs()), "maximize="),
        (lambda x: analysis.aggregate(x.where((x.agent > "a") | (x.env > "t0"))), "no seed has"),
        (lambda x: analysis.probability_of_improvement(x[:1]), "needs two agents"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(on_tasks(scores()))


def test_a_task_counts_once_along_an_axis_that_it_lacks():
    x = scores(2, 3)
    grid = runs(
        x[:, [[0, 0], [1, 2]]], RETURN, agent=["a", "b"], env=["p", "q"], **{"env.size": [1, 2]}
    )
    grid["env.size"].attrs = {"lacked_by_envs": '["p"]'}
    xr.testing.assert_equal(analysis.aggregate(grid), analysis.aggregate(on_tasks(x)))
