"""The best setting, in every layout of settings."""

import numpy as np
import pytest
import xarray as xr

from tdl import analysis
from tests.synthetic import RETURN, comparison, runs, sweep_result

INF, NAN = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("error")
both_layouts = pytest.mark.parametrize("flat", [False, True], ids=["grid", "list"])


def test_the_held_out_score_has_no_selection_bias():
    """Forty equally good settings, whose true score is 0, in each of 2,000 experiments."""
    noise = np.random.default_rng(0).normal(size=(2000, 40, 20))
    x = runs(noise, trial=np.arange(2000), kind=[f"k{i}" for i in range(40)])
    honest, flattered = (analysis.best(x, over="kind", held_out=share) for share in (0.5, 0))
    assert abs(honest.estimate.mean()) < 3 / np.sqrt(2000 * 10)
    assert float(((honest.low < 0) & (honest.high > 0)).mean()) == pytest.approx(0.95, abs=0.02)
    assert flattered.estimate.mean() < -0.4


def test_best_finds_the_bottom_of_a_bowl():
    result = sweep_result()
    best = analysis.best(result, "rms_error")
    assert (best.lam, best.alpha, best.runs, best.rejected) == (0.5, 0.25, 4, 1)
    assert not best.on_edge
    held_out = result.rms_error.sel(lam=0.5, alpha=0.25, seed=slice(4, None))
    assert best.estimate == pytest.approx(float(held_out.mean()))
    each = analysis.best(result, "rms_error", over="alpha")
    assert each.alpha.values.tolist() == [0.25] * 3
    assert result.sel(alpha=each.alpha).sizes == {"lam": 3, "seed": 8, "episode": 4}
    rewards = analysis.best((-result.rms_error).assign_attrs(RETURN))
    assert (rewards.lam, rewards.alpha) == (0.5, 0.25)


def test_the_edge_of_the_grid_gets_a_notice_unless_nothing_lies_beyond():
    x = [[2, 2], [1, 1], [3, 3]]
    with pytest.warns(analysis.SelectionWarning, match="alpha is at the edge of the grid, at 0.4"):
        assert analysis.best(runs(x, alpha=[0.1, 0.4, 0.2])).on_edge
    assert not analysis.best(runs(x, lam=[0, 1, 0.5])).on_edge


@pytest.mark.parametrize("statistic", ["mean", "median", "iqm"])
@pytest.mark.parametrize("seed", [0, 7])
def test_a_setting_that_diverged_is_never_best(statistic, seed):
    x = np.repeat([[0.0], [1], [2]], 8, 1)
    x[0, seed] = INF
    assert analysis.best(runs(x, alpha=[1, 2, 3]), statistic=statistic).alpha == 2


def test_nothing_is_chosen_where_everything_diverged():
    x = runs([[[1, INF], [INF, 1]], [[2, 2], [1, 1]]], lam=[0, 1], trace=["a", "b"])
    with pytest.warns(analysis.SelectionWarning, match="no setting has a finite score"):
        best = analysis.best(x, over="trace")
    assert best.estimate.values.tolist() == [INF, 1]
    assert best.trace[0].isnull()
    assert best.trace[1] == "b"


@both_layouts
def test_each_agent_is_tuned_on_each_task_and_on_its_own_axes(flat):
    result = comparison(flat)
    best = analysis.best(result, "rms_error")
    assert best.estimate.dims == ("agent", "env")
    assert best.alpha.values.tolist() == [[0.2, 0.4]] * 2
    np.testing.assert_array_equal(best.lam, [[0.5, 0.5], [NAN, NAN]])
    np.testing.assert_array_equal(best.n, [[NAN, NAN], [2, 2]])
    assert not best.on_edge.any()
    truth = comparison(False).rms_error.sel(alpha=best.alpha, lam=0.5, n=2, seed=[3, 4, 5])
    np.testing.assert_allclose(best.estimate, truth.mean(["seed", "episode"]))
    winners = analysis.tuned(result, "rms_error")
    np.testing.assert_array_equal(winners, truth)
    np.testing.assert_array_equal(winners.alpha, best.alpha)
    if flat:
        np.testing.assert_array_equal(result.alpha.sel(setting=best.setting.variable), best.alpha)


@both_layouts
def test_one_axis_is_tuned_for_each_value_of_the_rest(flat):
    result = comparison(flat)
    best = analysis.best(result.sel(agent="td", env="hard"), "rms_error", over="alpha")
    assert (best.alpha == 0.4).all()
    gaps = best.estimate - best.estimate.sel(lam=0.5)
    np.testing.assert_allclose(gaps - (best.lam - 0.5) ** 2, 0, atol=1e-12)
    both = analysis.best(result, "rms_error", over="alpha")
    assert both.estimate.size == (12 if flat else 36)
    assert (both.alpha.sel(env="easy") == 0.2).all()


def test_an_axis_that_an_agent_lacks_is_known_by_its_repeats_in_an_old_result():
    result = comparison(False)
    result.rms_error[0, :, -1] = INF
    marked = analysis.best(result, "rms_error")
    assert marked.rejected.values.tolist() == [[3, 3], [0, 0]]
    result.lam.attrs = result.n.attrs = {}
    xr.testing.assert_equal(analysis.best(result, "rms_error"), marked)
    assert analysis.best(result.sel(agent="td"), "rms_error").n.isnull().all()


def test_a_task_is_never_chosen():
    x = np.repeat([[5.0], [4], [2], [3]], 2, 1)
    paths = {"env.p": ("setting", [0.1, 0.1, 0.9, 0.9]), "trace": ("setting", list("abab"))}
    listed = runs(x, setting=list("wxyz")).assign_coords(paths)
    crossed = runs(x.reshape(2, 2, 2), **{"env.p": [0.1, 0.9], "trace": ["a", "b"]})
    for result in (listed, crossed):
        assert analysis.best(result).trace.to_series().to_dict() == {0.1: "b", 0.9: "a"}


def test_a_measures_own_dimension_is_no_setting():
    x = runs([[[1, 1], [4, 4]], [[2, 2], [3, 3]]], trace=["a", "b"], layer=[0, 1])
    assert analysis.best(x.assign_attrs(dimensions="layer")).trace.values.tolist() == ["a", "b"]


def test_an_agent_is_chosen_only_on_request():
    x = runs([[2, 2], [1, 1]], agent=["a", "b"])
    assert analysis.best(x, over="agent").agent == "b"
    with pytest.raises(ValueError, match="no axis to choose along"):
        analysis.best(x)


def test_an_edge_is_where_an_agents_own_runs_end():
    x = [[[3] * 2, [1] * 2, [2] * 2], [[3] * 2, [1] * 2, [NAN] * 2], [[NAN] * 2] * 3]
    with pytest.warns(analysis.SelectionWarning, match="edge of the grid, at 2"):
        best = analysis.best(runs(x, agent=list("abc"), alpha=[1, 2, 3]))
    assert best.on_edge.values.tolist() == [False, True, False]
    assert best.rejected.sum() == best.diverged.sum() == 0
    np.testing.assert_array_equal(best.estimate, [1, 1, NAN])


def test_a_few_lucky_runs_of_an_unfinished_setting_do_not_win():
    x = np.repeat([[0.0], [1], [2]], 8, 1)
    x[0, 2:] = x[1, :2] = NAN
    with pytest.warns(analysis.SelectionWarning, match="1 settings have too few finished runs"):
        best = analysis.best(runs(x, trace=list("abc")))
    assert (best.trace, best.runs) == ("b", 3)


def test_a_count_takes_divergence_from_the_datasets_flags():
    counts = runs([[9, 9], [5, 5]], {"measure": "episodes"}, trace=["a", "b"])
    result = counts.to_dataset().assign(diverged=(counts > 5) & (counts.seed == 1))
    assert analysis.best(result, "episodes", maximize=True).trace == "b"


def test_a_tie_follows_its_source_and_a_task_that_is_tied_is_not_tuned():
    x = runs(np.repeat([[[2.0], [1], [3]], [[9], [7], [8]]], 2, 2), k=[1, 2], c=[1, 2, 4])
    x.coords["env.size"] = "k", [10, 20], {"tied_to": '["k"]'}
    x.coords["alpha"] = ("k", "c"), x.c.values / [[10], [20]], {"tied_to": '["c", "env.size"]'}
    for over in (None, "c", "alpha"):
        best = analysis.best(x, over=over)
        assert (best.c.values.tolist(), best.alpha.values.tolist()) == ([2, 2], [0.2, 0.1])
