"""`tdl report`."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import tdl
from tdl import analysis
from tdl.cli import app
from tests.synthetic import comparison, sweep_result

WALK = tdl.envs.RandomWalk(states=5)
AXES = {"lam": [0, 0.9], "alpha": [0.1, 0.2, 0.3]}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `tdl` in an empty directory."""
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(app, line.split())


@pytest.fixture
def drawn(monkeypatch):
    """By file and by panel's title, the curves of each figure that is saved, by name."""
    seen = {}

    def save(figure, path, **options):
        panels = {ax.get_title(): ax.get_legend_handles_labels() for ax in figure.axes}
        seen[path.name] = {t: dict(zip(*x[::-1], strict=True)) for t, x in panels.items()}

    monkeypatch.setattr(Figure, "savefig", save)
    return seen


def verdicts(done):
    assert done.exit_code == 0, done.stderr
    return re.findall(r"^Best: (.*), with (\w+)", done.stdout, re.M)


def reported(command, monkeypatch, result, options=""):
    monkeypatch.setattr(tdl.sweeps, "load", lambda directory: result)
    return command(f"report a {options}")


def table(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_finished_sweep_is_reported(command):
    result = tdl.sweep(tdl.TDLambda(), WALK, AXES, seeds=8, episodes=5, out="a")
    assert "held-out seeds" in command("report a").stdout
    plots = {"learning_curves.png", "sensitivity.png", "heat_map.png"}
    assert {file.name for file in Path("a").glob("*.png")} == plots
    errors = [float(r["estimate"]) for r in table("a/summary.csv") if r["measure"] == "rms_error"]
    np.testing.assert_allclose(
        errors, result.rms_error.mean(["seed", "episode"]).values.ravel(), 1e-5
    )


@pytest.mark.filterwarnings("default")
def test_an_unfinished_sweep_is_reported_with_labels_that_stay_text(command):
    tdl.sweep({"=1+1": tdl.TDLambda()}, WALK, [AXES], seeds=8, episodes=5, out="a", shard="0/2")
    assert "24 of 48 runs are missing" in command("report a").stderr
    assert {(r["agent"], r["runs"]) for r in table("a/summary.csv")} == {("'=1+1", "4")}
    assert Path("a/settings.png").exists()


def test_means_over_seeds_are_reported(command):
    axes = {"alpha": AXES["alpha"]}
    means = tdl.sweep(tdl.TDLambda(), WALK, axes, seeds=8, episodes=5, out="a", reduce="seed")
    assert command("report a --out plots").exit_code == 0
    rows = [r for r in table("plots/summary.csv") if r["measure"] == "rms_error"]
    assert [float(r["stderr"]) for r in rows] == means.rms_error_stderr.values.ravel().tolist()
    assert "has no iqm" in command("report a --statistic iqm").stderr


def test_an_empty_directory_is_refused(command):
    assert "holds no sweep" in command("report .").stderr


@pytest.mark.parametrize("flat", [False, True], ids=["grid", "list"])
def test_each_agent_is_judged_and_drawn_on_each_task(command, monkeypatch, drawn, flat):
    result = comparison(flat)
    done = reported(
        command, monkeypatch, result.assign(diverged=np.isinf(result.rms_error).any("episode"))
    )
    assert [setting for setting, _ in verdicts(done)] == [
        "td, easy, alpha = 0.2, lam = 0.5",
        "td, hard, alpha = 0.4, lam = 0.5",
        "n-step, easy, alpha = 0.2, n = 2",
        "n-step, hard, alpha = 0.4, n = 2",
    ]
    assert "Over 2 tasks: td, with mean rank by rms_error 0.75" in done.stdout
    assert {task: list(curves) for task, curves in drawn["learning_curves.png"].items()} == {
        "easy": ["td, α = 0.2, λ = 0.5", "n-step, α = 0.2, n = 2"],
        "hard": ["td, α = 0.4, λ = 0.5", "n-step, α = 0.4, n = 2"],
    }
    assert list(drawn["heat_map.png"]) == ["easy, td", "easy, n-step", "hard, td", "hard, n-step"]
    assert "| agent | easy | hard |" in Path("a/results.md").read_text("utf-8")


def test_the_setting_that_is_printed_is_the_one_that_is_drawn(command, monkeypatch, drawn):
    result = sweep_result()
    result.rms_error[1, 1, 4:] = -9  # The best mean of all, but not on the seeds that choose.
    assert verdicts(reported(command, monkeypatch, result))[0][0] == "lam = 0.5, alpha = 0.25"
    curve = drawn["learning_curves.png"][""]["λ = 0.5, α = 0.25"]
    np.testing.assert_allclose(curve.get_ydata(), result.rms_error[1, 2].mean("seed"), 1e-6)


def test_no_direction_is_assumed(command, monkeypatch, drawn):
    result = sweep_result().rename(rms_error="episode_length")
    result.episode_length.attrs = {"measure": "episode_length", "worst": np.inf}
    done = reported(command, monkeypatch, result)
    assert not verdicts(done)
    assert "pass --maximize or --minimize" in done.stderr
    assert len(drawn["learning_curves.png"][""]) == 3
    ((setting, _),) = verdicts(reported(command, monkeypatch, result, "--minimize"))
    assert setting == "lam = 0.5, alpha = 0.25"


def test_a_refined_grid_keeps_its_verdict(command, drawn):
    for axes in ({"lam": [0, 0.9], "alpha": [0.001, 0.01]}, {"lam": [0.5], "alpha": [0.2]}):
        tdl.sweep(tdl.TDLambda(), WALK, axes, seeds=8, episodes=5, out="a")
    done = command("report a")
    assert verdicts(done) == [("lam = 0.5, alpha = 0.2", "rms_error")]
    assert "missing" not in done.stderr


def test_an_agent_that_acts_is_ranked_by_its_return(command, drawn):
    maze, axes = tdl.envs.CliffWalking(time_limit=100), {"policy.epsilon": [0.1, 1.0]}
    assert "rms_error" in tdl.sweep(
        tdl.QLambda(alpha=0.5), maze, axes, seeds=4, episodes=20, out="a"
    )
    assert verdicts(command("report a")) == [("policy.epsilon = 0.1", "episode_return")]


@pytest.mark.filterwarnings("ignore::tdl.analysis.SelectionWarning")
def test_tuned_winners_are_reported_with_their_settings(command, drawn):
    agents = {"td": (tdl.TDLambda(), {"lam": [0, 0.8]}), "still": tdl.TDLambda(lam=0.0)}
    tasks = {"plain": WALK, "discounted": WALK.replace(gamma=0.9)}
    _, final = tdl.tune(agents, tasks, {"alpha": [0.001, 0.1]}, seeds=4, episodes=5, out="a")
    done = command("report a")
    assert verdicts(done)[0] == ("td, plain, alpha = 0.1, lam = 0.8", "rms_error")
    assert f"{analysis.aggregate(final, 'rms_error').estimate[0].item():.4g} (" in done.stdout
    assert list(drawn["learning_curves.png"]["plain"]) == ["td, α = 0.1, λ = 0.8", "still, α = 0.1"]
