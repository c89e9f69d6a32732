"""`tdl.tune`."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import tdl
from tdl.analysis import SelectionWarning
from tdl.cli import description
from tdl.sweeps.grid.comparisons import compare
from tdl.sweeps.grid.variants import variants
from tdl.sweeps.programs.jitted import Jitted
from tests.sweep_tools import count_jobs
from tests.test_comparisons import (
    AGENTS,
    N_STEP,
    TASKS,
    TD,
    TIED,
    VALUES,
    WALK,
    assert_is_run,
    assert_same,
)

pytestmark = pytest.mark.filterwarnings("ignore:the best .* is at the edge")


def tune(agent=AGENTS, env=WALK, axes=None, **options):
    return tdl.tune(agent, env, axes, **{"seeds": 2, "episodes": 4} | options)


def lowest(errors):
    means = errors.mean([d for d in ("seed", "episode") if d in errors.dims])
    return means.isel(means.argmin(...))


def test_the_winners_run_again_on_fresh_seeds(tmp_path, monkeypatch):
    counts = count_jobs(monkeypatch)
    tuning, final = tune(env=TASKS, out=tmp_path, keep_state=True)
    assert sum(counts) == (8 + 2) * 2 * 2
    assert final.rms_error.dims == ("agent", "env", "seed", "episode")
    assert final.seed.values.tolist() == [10**6, 10**6 + 1]
    assert np.isnan(final.n.sel(agent="td")).all()
    for name, (agent, axes) in AGENTS.items():
        for task, env in TASKS.items():
            winner = lowest(tuning.rms_error.sel(agent=name, env=task))
            cell = final.sel(agent=name, env=task).isel(seed=1)
            settings = {path: winner[path].item() for path in axes}
            assert {path: cell[path].item() for path in axes} == settings
            assert_is_run(cell, agent.replace(**settings), env)
            assert tdl.trained(AGENTS, TASKS, cell).agent == agent.replace(**settings)
    assert_same(tdl.load(tmp_path), final)
    assert_same(tdl.load(tmp_path / "tuning"), tuning)
    tune(env=TASKS, out=tmp_path, keep_state=True, final_seeds=3)
    assert sum(counts) == (8 + 2) * 2 * 2 + 2 * 2


def test_each_task_has_its_own_winner_among_ties_and_names(tmp_path):
    axes = TIED | {"value": VALUES, "k": [0, 1], "env.gamma": lambda k: float(k)}
    tuning, final = tune(TD, axes=axes | {"c": [0.03, 0.1, 0.3, 0.9]}, out=tmp_path)
    assert final.rms_error.dims == ("k", "seed", "episode")
    assert final.alpha[0] != final.alpha[1]
    for k in (0, 1):
        winner, cell = lowest(tuning.rms_error.sel(k=k)), tdl.load(tmp_path).isel(k=k, seed=0)
        assert all(cell[path] == winner[path] for path in axes)
        value = VALUES[cell.value.item()]
        agent = TD.replace(alpha=cell.alpha.item(), lam=cell.lam.item(), value=value)
        assert_is_run(cell, agent, WALK.replace(gamma=k))
        assert tdl.trained(TD, WALK, cell, {"value": VALUES}).agent == agent


def test_an_axis_that_an_agent_lacks_is_not_chosen():
    axes = {"lam": [0, 0.9], "alpha": [0.1, 0.3]}
    tuning, final = tune([TD, N_STEP], axes=axes, reduce="seed", maximize=True, final_seeds=[7, 5])
    assert tuning.rms_error.dims == ("agent", "lam", "alpha", "seed")
    assert final.rms_error.dims == ("agent", "episode")
    td, n_step = (lowest(-errors) for errors in tuning.rms_error)  # The largest, as was asked.
    np.testing.assert_equal(final.lam.values, [td.lam.item(), np.nan])
    assert final.alpha.values.tolist() == [td.alpha, n_step.alpha]


def test_the_last_shard_runs_the_winners_and_new_winners_lose_nothing(tmp_path):
    def stored(alphas, **options):
        return tune(TD, axes={"alpha": alphas}, out=tmp_path, **options)

    assert stored([0.01, 0.02], shard="0/2").final is None
    with pytest.warns(tdl.sweeps.IncompleteWarning):
        assert "alpha" in tdl.load(tmp_path).dims
    first = stored([0.01, 0.02], shard="1/2").final
    assert (first.rms_error.dims, first.alpha) == (("seed", "episode"), 0.02)
    assert first.alpha.dtype == float
    (folder,) = tmp_path.glob("final-*")
    assert stored([0.01, 0.02, 0.2]).final.alpha == tdl.load(tmp_path).alpha == 0.2
    xr.testing.assert_equal(tdl.load(folder), first)
    with pytest.raises(ValueError, match="holds a sweep that was not tuned"):
        tune(out=folder)


def test_an_agent_that_always_diverges_is_still_reported():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, final = tune({"td": (TD, {"alpha": [0.1]}), "wild": (TD, {"alpha": [1e30, 1e35]})})
    assert any(w.category is SelectionWarning and "finite" in str(w.message) for w in caught)
    assert final.diverged.all("seed").values.tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": TD, "env": TASKS}, "nothing to tune"),
        ({"agent": {"td": (TD, {"env.gamma": [0.9, 1]})}}, "'env.gamma' changes the task"),
        ({"agent": TD, "axes": {"lam": [0], "env.gamma": lambda lam: lam}}, "changes the task"),
        ({"final_seeds": [1, 2]}, "1 is among seeds"),
        ({"seeds": [2**31 - 1]}, "list the final_seeds"),
        ({"measure": "rms"}, "did you mean 'rms_error'"),
        ({"measures": ["td_error"]}, "give measure= and maximize="),
        ({"measures": ["td_error"], "measure": "td_error"}, "whether a higher td_error"),
        ({"statistic": "mode"}, "statistic cannot be"),
        ({"reduce": "seed", "keep_state": True}, "cannot reduce over seeds"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_is_explained_before_the_tuning(options, message, monkeypatch):
    monkeypatch.setattr(Jitted, "traced", None)
    with pytest.raises(ValueError, match=message):
        tune(**options)


def test_the_manuals_files_describe_sweeps(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "command-line.md").read_text("utf-8")
    counts = []
    for text in re.findall(r"```toml\n(.*?)```", page, re.S):
        (tmp_path / "sweep.toml").write_text(text)
        given = description.read(tmp_path / "sweep.toml")
        counts.append(len(list(variants(compare(given["agent"], given["env"], given["axes"])))))
    assert counts == [1, (2 + 1) * 2]
