"""Estimates and intervals, on data whose truth is known."""

import tracemalloc

import numpy as np
import pytest
import xarray as xr
from scipy import stats

from tdl import analysis
from tdl.analysis import bootstrap
from tests.synthetic import RETURN, interval_result, runs, sweep_result

INF = np.inf
pytestmark = pytest.mark.filterwarnings("error")


def iqm(x, axis=-1):
    """As rliable defines it."""
    return stats.trim_mean(x, 0.25, axis)


REFERENCES = {"mean": np.mean, "median": np.median, "iqm": iqm}
every_statistic = pytest.mark.parametrize("statistic", REFERENCES)


def many(values):
    return runs(values, setting=np.arange(len(values)))


@every_statistic
@pytest.mark.parametrize("seeds", [1, 2, 3, 4, 7, 10])
def test_estimates_follow_their_definitions(statistic, seeds):
    x = np.random.default_rng(seeds).exponential(size=(5, seeds))
    summary = analysis.summarize(many(x), statistic=statistic)
    np.testing.assert_allclose(summary.estimate, REFERENCES[statistic](x, axis=1))
    assert (summary.low <= summary.estimate).all()
    assert (summary.estimate <= summary.high).all()


@every_statistic
def test_intervals_agree_with_scipy(statistic):
    x = np.random.default_rng(0).exponential(size=300)
    ours = analysis.summarize(runs(x), statistic=statistic, resamples=10_000)
    low, high = stats.bootstrap(
        (x,), REFERENCES[statistic], method="percentile", rng=0
    ).confidence_interval
    np.testing.assert_allclose([ours.low, ours.high], [low, high], atol=0.04 * (high - low))


@every_statistic
@pytest.mark.parametrize(
    ("law", "seeds", "confidence"),
    [(stats.norm(), 10, 0.95), (stats.norm(), 50, 0.8), (stats.gamma(3), 100, 0.95)],
)
def test_intervals_cover_the_truth_as_often_as_they_say(statistic, law, seeds, confidence):
    lower, median, upper = law.ppf([0.25, 0.5, 0.75])
    middle = law.expect(lb=lower, ub=upper, conditional=True)
    truth = {"mean": law.mean(), "median": median, "iqm": middle}[statistic]
    x = law.rvs((3000, seeds), random_state=0)
    summary = analysis.summarize(many(x), statistic=statistic, confidence=confidence)
    coverage = float(((summary.low <= truth) & (truth <= summary.high)).mean())
    # The count's standard error is at most 0.007. A median's interval moves in whole ranks.
    assert coverage == pytest.approx(confidence, abs=0.035 if statistic == "median" else 0.02)


@every_statistic
@pytest.mark.parametrize("seeds", range(2, 13))
def test_few_seeds_reach_the_stated_coverage(statistic, seeds):
    x = np.random.default_rng(seeds).normal(size=(5000, seeds))
    summary = analysis.summarize(many(x), statistic=statistic, resamples=200)
    # The count's standard error is 0.003.
    assert 0.94 < ((summary.low < 0) & (summary.high > 0)).mean() < 0.98


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_with_few_seeds_a_difference_has_students_interval(seeds):
    a, b = np.random.default_rng(0).normal(size=(2, seeds))
    gap = analysis.difference(runs(a), runs(b))
    assert (gap.low, gap.high) == pytest.approx(tuple(stats.ttest_rel(a, b).confidence_interval()))


@every_statistic
def test_a_setting_has_the_same_interval_alone_and_in_a_grid(statistic, monkeypatch):
    monkeypatch.setattr(bootstrap, "BLOCK", 1000)
    x = np.random.default_rng(0).normal(size=(9, 12))
    x[4, 0], x[5, 3] = np.nan, INF
    options = {"statistic": statistic, "resamples": 300}
    together = analysis.summarize(many(x), **options)
    for i in range(9):
        alone = analysis.summarize(runs(x[i]), **options)
        xr.testing.assert_allclose(alone, together.isel(setting=i, drop=True))
    assert together.runs[4] == 11
    assert together.estimate[4] == pytest.approx(REFERENCES[statistic](x[4, 1:]))


@pytest.mark.parametrize("shape", [(1700, 1000), (2, 15_000)])
def test_the_bootstrap_works_in_bounded_memory(shape):
    x = many(np.random.default_rng(0).normal(size=shape))
    tracemalloc.start()
    analysis.summarize(x, statistic="iqm")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6


def test_one_seed_gives_no_interval():
    summary = analysis.summarize(runs([3.0]))
    assert (summary.estimate, summary.low, summary.high) == (3, -INF, INF)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("diverged", "expected"),
    [
        (1, (INF, 4.5, 4.5)),
        (2, (INF, 4.5, 4.5)),
        (3, (INF, 4.5, INF)),
        (4, (INF,) * 3),
        (8, (INF,) * 3),
    ],
)
def test_quantiles_rank_diverged_runs_last(diverged, expected, sign):
    x = np.r_[1 : 9 - diverged, [INF] * diverged]
    for statistic, value in zip(REFERENCES, expected, strict=True):
        summary = analysis.summarize(runs(sign * x, {}), statistic=statistic)
        assert (summary.estimate, summary.diverged) == (sign * value, diverged)
        assert summary.low <= summary.estimate <= summary.high


def test_huge_float32_values_do_not_overflow():
    values = xr.DataArray(np.full((3, 4), 3e38, np.float32), dims=("seed", "episode"))
    assert analysis.summarize(values).estimate == pytest.approx(3e38)


def test_a_run_scores_worst_from_where_it_diverged():
    errors = sweep_result().rms_error
    assert np.argwhere(analysis.score(errors).values == INF).tolist() == [[2, 4, 1]]
    assert np.isfinite(analysis.score(errors.sel(episode=[1, 2]))).all()


def test_a_declared_worst_stands_for_a_whole_diverged_run():
    attrs = RETURN | {"worst": -200.0}
    x = xr.DataArray([[-10, -INF], [-30, -50]], dims=("seed", "episode"), attrs=attrs)
    summary, curve = analysis.summarize(x), analysis.summarize(x, keep_time=True)
    assert (summary.estimate, summary.diverged) == (-120, 1)
    assert (curve.estimate.values.tolist(), curve.diverged.values.tolist()) == ([-20, -125], [0, 1])
    with pytest.warns(UserWarning, match="flatters the diverged runs"):
        analysis.score(10 * x.assign_attrs(attrs))


@pytest.mark.parametrize(("maximize", "worst"), [(True, -INF), (False, INF)])
def test_given_a_direction_any_infinity_is_the_worst(maximize, worst):
    x = runs([1, INF, -INF], {"worst": INF})
    assert analysis.score(x, maximize=maximize).values.tolist() == [1, worst, worst]
    assert analysis.difference(x, runs([0, 0, 0]), maximize=maximize).estimate == worst


def test_runs_that_never_ran_are_neither_healthy_nor_diverged():
    result = sweep_result()
    holes = xr.concat([result, result.isel(lam=[2], seed=[0, 1])], "agent", join="outer")
    summary, rate = analysis.summarize(holes, "rms_error"), analysis.divergence_rate(holes)
    for counted in (summary.isel(agent=1, alpha=-1), rate.isel(agent=1, alpha=-1)):
        assert counted.runs.values.tolist() == [0, 0, 2]
        assert counted.diverged.values.tolist() == [0, 0, 1]
        assert counted.estimate.isnull().values.tolist() == [True, True, False]
    unfinished = result.assign(finished=result.seed < 4)
    assert analysis.divergence_rate(unfinished).estimate[-1, -1] == 1 / 4


def test_a_run_is_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="1 runs have no score"):
        analysis.score(xr.DataArray([[1, np.nan], [1, 2]], dims=("seed", "step")))


@every_statistic
def test_a_failing_run_with_many_episodes_counts_once(statistic):
    result = interval_result([[500], [490], [9]], [[2], [2], [110]])
    curve = analysis.summarize(result, "finished_return", statistic=statistic, keep_time=True)
    assert curve.estimate == REFERENCES[statistic]([500, 490, 9])


def test_rows_are_weighted_and_a_run_with_none_scores_worst():
    nan = np.nan
    returns = [[10, nan, 40], [20, nan, nan], [nan] * 3, [nan] * 3, [1, -INF, -INF]]
    counts = [[3, 0, 1], [1, 0, 0], [0, 0, 0], [nan] * 3, [1, 0, 0]]
    x = interval_result(returns, counts).finished_return
    np.testing.assert_array_equal(analysis.score(x), [17.5, 20, -INF, nan, -INF])
    np.testing.assert_array_equal(analysis.score(x.isel(step=2)), [40, -INF, -INF, nan, -INF])
    summary = analysis.summarize(x)
    assert (summary.runs, summary.diverged, list(summary.coords)) == (4, 1, [])
    curve = analysis.summarize(x[:4], keep_time=True)
    np.testing.assert_array_equal(curve.estimate, [15, nan, 40])
    np.testing.assert_array_equal(curve.runs, [2, 0, 1])
    with pytest.raises(ValueError, match="weighted by the coordinate 'ended'"):
        analysis.score(x.drop_vars("ended"))


def test_pairing_cancels_the_luck_of_the_seed():
    rng = np.random.default_rng(0)
    luck = 10 * rng.normal(size=(2000, 30))
    a, b = many(luck + 0.5 + rng.normal(size=luck.shape)), many(luck)
    gap = analysis.difference(a, b.isel(seed=rng.permutation(30)))
    assert float(((gap.low <= 0.5) & (gap.high >= 0.5)).mean()) == pytest.approx(0.95, abs=0.02)
    assert (gap.high - gap.low).max() < 2


@pytest.mark.parametrize(
    ("a", "b", "mean", "median"),
    [
        ([2, 4, INF], [1, 2, 3], INF, 2),
        ([2, 4, 6], [1, 2, INF], -INF, 1),
        ([2, 4, INF], [1, 2, INF], 1, 1),
        ([4, INF, 1], [1, 1, INF], 1, 3),
        ([INF, INF, 1], [1, 1, INF], INF, INF),
        ([-INF, 4, 2], [1, 2, 1], -INF, 1),
    ],
)
def test_differences_of_diverged_runs_are_never_nan(a, b, mean, median):
    for statistic, expected in (("mean", mean), ("median", median)):
        gap = analysis.difference(runs(a), runs(b), statistic=statistic)
        assert gap.low <= gap.estimate == expected <= gap.high
        assert (gap.diverged_a, gap.diverged_b) == (np.isinf(a).sum(), np.isinf(b).sum())


def test_unpaired_seeds_are_refused():
    with pytest.raises(ValueError, match="same values of 'seed'"):
        analysis.difference(runs([1, 2, 3]), runs([1, 2]))


def test_divergence_rates_have_exact_intervals():
    flags = many(np.arange(20) < np.array([[0], [3], [20]])).astype(bool)
    rates = analysis.divergence_rate(xr.Dataset({"diverged": flags}))
    for row, k in zip(analysis.rows(rates), (0, 3, 20), strict=True):
        assert (row["estimate"], row["diverged"]) == (k / 20, k)
        exact = stats.binomtest(k, 20).proportion_ci()
        assert (row["low"], row["high"]) == pytest.approx(tuple(exact))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: analysis.summarize(r, "rms_eror"), "did you mean 'rms_error'"),
        (lambda r: analysis.summarize(r), "measure.*rms_error"),
        (lambda r: analysis.summarize(r, "rms_error", statistic="meen"), "did you mean 'mean'"),
        (lambda r: analysis.summarize(r, "rms_error", confidence=95), "confidence must be"),
        (lambda r: analysis.summarize(r.mean("seed"), "rms_error"), "seed dimension"),
        (lambda r: analysis.summarize(r.sel(episode=[]), "rms_error"), "empty"),
        (lambda r: analysis.best(r, "rms_error", over="alfa"), "did you mean 'alpha'"),
        (
            lambda r: analysis.best(r.rename(lam="env.p"), "rms_error", over="env.p"),
            "a task is not",
        ),
        (lambda r: analysis.best(r.rms_error.drop_attrs()), "maximize="),
        (lambda r: analysis.best(r.isel(seed=[0]), "rms_error"), "leaves none"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(sweep_result())
