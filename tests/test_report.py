"""`tdl report`."""

import csv
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tdl
from tdl.cli import app

WALK = tdl.envs.RandomWalk(states=5)
AXES = {"lam": [0, 0.9], "alpha": [0.1, 0.2, 0.3]}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `tdl` in an empty directory."""
    monkeypatch.chdir(tmp_path)
    return lambda line: CliRunner().invoke(app, line.split())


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
