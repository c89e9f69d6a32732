"""The plots draw the numbers that they are given."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.figure import Figure

from tdl import analysis
from tests.synthetic import comparison, interval_result, on_tasks, runs, sweep_result

pytestmark = pytest.mark.filterwarnings("error")
both_layouts = pytest.mark.parametrize("flat", [False, True], ids=["grid", "list"])
WALLS = np.array([[False, True, False], [False, False, False]])


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def curves(ax):
    return dict(zip(*ax.get_legend_handles_labels()[::-1], strict=True))


def test_learning_curves_stop_at_a_cross_where_a_run_diverges(ax):
    result = sweep_result().sel(alpha=1)
    assert analysis.learning_curves(result, "rms_error", ax=ax) is ax
    assert list(curves(ax)) == ["λ = 0", "λ = 0.5", "λ = 1"]
    means = result.rms_error.mean("seed")
    for curve, mean in zip(curves(ax).values(), means.where(np.isfinite(means)), strict=True):
        np.testing.assert_allclose(curve.get_ydata(), mean, rtol=1e-6)
    assert [line.get_xdata().tolist() for line in ax.lines if line.get_marker() == "x"] == [[2]]
    band = ax.collections[0].get_paths()[0].vertices
    summary = analysis.summarize(result.sel(lam=0), "rms_error", keep_time=True)
    assert set(band[:, 1]) == {*summary.low.values, *summary.high.values}


def test_learning_curves_count_seeds_once_and_pass_over_empty_intervals(ax):
    result = interval_result([[10, np.nan, 1], [20, np.nan, 3]], [[3, 0, 1], [1, 0, 1]])
    analysis.learning_curves(result, "finished_return", ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[100, 15], [300, 2]]


def test_sensitivity_curves_sort_and_scale_their_axis(ax):
    result = sweep_result()
    analysis.sensitivity_curves(result.isel(alpha=[3, 0, 4, 1, 2]), "rms_error", ax=ax)
    x, y = curves(ax)["λ = 0"].get_data()
    np.testing.assert_array_equal(x, result.alpha)
    np.testing.assert_allclose(y, result.rms_error[0].mean(["seed", "episode"]), rtol=1e-6)
    assert (ax.get_xscale(), ax.get_xlabel(), ax.get_ylabel()) == ("log", "α", "RMS error")


@both_layouts
def test_each_agent_has_a_curve_for_each_of_its_own_settings(ax, flat):
    analysis.sensitivity_curves(comparison(flat).sel(env="easy"), "rms_error", ax=ax)
    drawn = list(curves(ax).items())
    assert len(drawn) == len(ax.lines) == 6
    assert all("n =" not in name and "n=" not in name for name, _ in drawn[:3])
    truth = comparison(False).rms_error.sel(agent="n-step", env="easy", lam=0, n=4)
    np.testing.assert_allclose(drawn[-1][1].get_ydata(), truth.mean(["seed", "episode"]))


@both_layouts
def test_a_curve_is_drawn_at_the_best_value_of_an_axis(ax, flat):
    result = comparison(flat).sel(env="hard")
    analysis.sensitivity_curves(result, "rms_error", x="lam", tune=["alpha", "n"], ax=ax)
    truth = comparison(False).rms_error.sel(env="hard", alpha=0.4, n=2, seed=[3, 4, 5])
    assert list(curves(ax)) == ["td", "n-step"]
    for curve, means in zip(ax.lines, truth.mean(["seed", "episode"]), strict=True):
        np.testing.assert_allclose(curve.get_xydata(), np.c_[means.lam, means])


@both_layouts
def test_facets_have_a_panel_for_each_task_and_agent(flat):
    result, figure = comparison(flat), Figure(layout="constrained")
    analysis.facets(
        analysis.sensitivity_curves, result, "rms_error", by=["env", "agent"], figure=figure
    )
    titles = ["easy, td", "easy, n-step", "hard, td", "hard, n-step"]
    assert [ax.get_title() for ax in figure.axes] == titles
    assert [len(ax.lines) for ax in figure.axes] == [3] * 4
    assert [ax.lines[0].get_ydata().argmin() for ax in figure.axes] == [1, 1, 2, 2]
    maps = analysis.facets(
        analysis.heat_map,
        result.sel(agent="td"),
        "rms_error",
        figure=Figure(),
    )
    assert [ax.images[0].get_array().argmin() for ax in maps.axes] == [4 + 1, 4 + 2]


@both_layouts
def test_a_panel_can_show_an_agent_that_lacks_the_axis(flat):
    result, options = comparison(flat).sel(env="easy"), {"x": "lam", "tune": ["alpha", "n"]}
    figure = analysis.facets(
        analysis.sensitivity_curves, result, "rms_error", by="agent", figure=Figure(), **options
    )
    best = analysis.best(result, "rms_error").estimate.sel(agent="n-step").item()
    np.testing.assert_allclose(figure.axes[1].lines[0].get_ydata(), best)


def test_panels_share_one_legend():
    winners = analysis.tuned(comparison(True), "rms_error")
    figure = analysis.facets(analysis.learning_curves, winners, figure=Figure())
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["td", "n-step"]
    assert not any(ax.get_legend() for ax in figure.axes)


def test_facets_stay_within_a_subfigure():
    figure = Figure((12, 3), layout="constrained")
    left, right = figure.subfigures(1, 2)
    winners = analysis.tuned(comparison(True), "rms_error")
    assert analysis.facets(analysis.learning_curves, winners, figure=left) is figure
    figure.draw_without_rendering()
    assert figure.get_size_inches().tolist() == [12, 3]
    assert (len(left.axes), len(right.axes), len(figure.legends)) == (2, 0, 0)
    legend = left.legends[0].get_window_extent()
    assert left.axes[-1].bbox.x1 <= legend.x0 < legend.x1 <= right.bbox.x0


def test_intervals_and_profiles_are_drawn(ax):
    x = on_tasks(np.random.default_rng(0).normal(size=(3, 2, 8)))
    chances = analysis.probability_of_improvement(x)
    analysis.interval_plot(chances, ax=ax)
    assert [t.get_text() for t in ax.get_yticklabels()] == ["a over b", "a over c", "b over c"]
    assert list(ax.lines[2].get_xdata()) == [chances.low[0, 2], chances.high[0, 2]]
    ax.clear()
    analysis.profile_curves(x, ax=ax, normalize="range")
    profile = analysis.performance_profile(x, normalize="range")
    np.testing.assert_array_equal(curves(ax)["c"].get_ydata(), profile.estimate[2])


def test_an_exploding_setting_does_not_flatten_the_rest(ax):
    x = runs([[3, 3], [1, 1], [2, 2], [1e30, 1e30]], alpha=[0.1, 0.2, 0.3, 0.4])
    analysis.sensitivity_curves(x, ax=ax)
    assert ax.get_ylim() == pytest.approx((0.9, 3.1))
    assert ax.get_xscale() == "linear"


@pytest.mark.parametrize("seeds", [3, 30])
def test_an_exploding_runs_band_does_not_cover_the_rest(ax, seeds):
    x = 1 + np.random.default_rng(0).random((4, seeds)) / 10
    x[-1, 0] = 1e30
    analysis.sensitivity_curves(runs(x, alpha=[0.1, 0.2, 0.3, 0.4]), ax=ax)
    assert min(path.vertices[:, 1].min() for path in ax.collections[0].get_paths()) > 0.5


@pytest.mark.parametrize("other", [[], [[1, 1e10, 1e20, 1e30, np.inf]]])
def test_a_falling_error_stays_in_view(ax, other):
    errors = np.array([[1, 1e-5, 1e-6, 1e-7, 1e-8], *other])
    analysis.learning_curves(xr.DataArray([errors], dims=("seed", "n", "episode")), ax=ax)
    assert ax.get_ylim() == pytest.approx((0, 1), abs=0.1)


def test_labels_are_drawn_as_text(ax):
    x = runs(np.ones((2, 2, 3)), agent=[r"$\oops$", "_b"], trace=["a", "b"])
    analysis.sensitivity_curves(x, x="trace", ax=ax)
    assert len(ax.get_legend().get_texts()) == 2


def test_curves_are_labelled_where_they_leave(ax):
    ax.plot([0, 1], [0, 2], label="steep")
    ax.plot([0, 1], [0, 0.30], label="low")
    ax.plot([0, 1], [0, 0.31], label="close")
    ax.set(xlim=(0, 1), ylim=(0, 1))
    places = {text.get_text(): text.xy for text in analysis.label_curves(ax).texts}
    assert places["steep"] == pytest.approx((0.5, 1), abs=0.03)
    assert places["low"] == pytest.approx((1, 0.3), abs=0.03)
    assert places["close"][1] - places["low"][1] > 0.04


@pytest.mark.parametrize(("statistic", "blank"), [("mean", 1), ("median", 0)])
def test_heat_maps_mark_divergence(ax, statistic, blank):
    result = sweep_result()
    assert analysis.heat_map(result, "rms_error", ax=ax, statistic=statistic) is ax
    cells = ax.images[0].get_array()
    assert np.unravel_index(cells.argmin(), cells.shape) == (1, 2)
    assert np.ma.count_masked(cells) == blank
    assert curves(ax)["diverged"].get_xydata().tolist() == [[4, 2]]


def test_plots_survive_when_every_run_diverged(ax):
    x = runs(np.full((2, 2, 3), np.inf), lam=[0, 1], alpha=[1, 2])
    analysis.sensitivity_curves(x, ax=ax)
    assert list(curves(ax)) == ["λ = 0 (diverged)", "λ = 1 (diverged)"]
    assert len(analysis.heat_map(x, ax=ax).lines[-1].get_xdata()) == 4


@pytest.mark.parametrize("values", [[[0, 9, 1], [2, 3, 4]], [0, 9, 1, 2, 3, 4], [0, 1, 2, 3, 4]])
def test_value_maps_take_any_layout(ax, values):
    assert analysis.value_map(values, WALLS, ax=ax) is ax
    assert ax.images[0].get_array().tolist() == [[0, None, 1], [2, 3, 4]]
    assert ax.yaxis_inverted()


def test_policy_maps_point_along_each_greedy_action(ax):
    q = np.zeros((2, 3, 4))
    q[0, 1, 0] = q[1, 0, 0] = q[1, 2, 1] = q[1, 2, 2] = 1
    analysis.policy_map(q, WALLS, ax=ax)
    arrows = ax.collections[0]
    drawn = np.c_[arrows.Y, arrows.X, np.sign(arrows.V), np.sign(arrows.U)]
    assert drawn.tolist() == [[1, 0, -1, 0], [1, 2, 0, 1], [1, 2, 1, 0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: analysis.sensitivity_curves(r, x="alfa"), "did you mean 'alpha'"),
        (lambda r: analysis.learning_curves(r.mean("episode")), "needs episodes or steps"),
        (lambda r: analysis.learning_curves(r.expand_dims(n=3)), "45 curves are too many"),
        (lambda r: analysis.heat_map(r.expand_dims(n=2)), "pick one n"),
        (lambda r: analysis.value_map(np.zeros(4), WALLS), "fits no grid"),
        (lambda r: analysis.policy_map(np.zeros((6, 3)), WALLS), "3 actions"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(sweep_result().rms_error)
