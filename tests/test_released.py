"""What each release stored still opens, and still grows.

Each folder of `released` was written by that release, with the calls below on the first seeds.
"""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import tdl
from tests.my_td import MyTD
from tests.sweep_tools import count_jobs

RELEASED = Path(__file__).with_name("released")
AGENTS = {"td": tdl.TDLambda(), "n-step": tdl.NStepTD()}
WALK, AXES = tdl.envs.RandomWalk(states=5), {"alpha": [0.1, 0.3]}
RENAMED = {"paid": "episode_return", "episodes": "episodes", "rms_error": "rms_error"}
CALLS = {
    "fused": (AGENTS, 2, {"episodes": 3, "keep_state": True}),
    "xla": (AGENTS["td"], 4, {"steps": 20, "every": 10, "engine": "xla", "reduce": "seed"}),
    "own": (MyTD(), 6, {"steps": 14, "every": 4, "keep_state": True, "measures": RENAMED}),
}


@pytest.fixture(params=sorted(RELEASED.iterdir()), ids=lambda p: p.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize(
    "stored",
    sorted(p for p in RELEASED.glob("*/*") if p.name in CALLS),
    ids=lambda p: f"{p.parent.name}-{p.name}",
)
def test_a_stored_sweep_loads_and_grows(stored, tmp_path, monkeypatch):
    (agent, seeds, options), out = CALLS[stored.name], shutil.copytree(stored, tmp_path / "out")
    written = xr.load_dataset(out / "result.nc")
    xr.testing.assert_equal(tdl.load(out), written)
    assert tdl.load(out).rms_error.better == "lower"

    computed = count_jobs(monkeypatch)
    grown = tdl.sweep(agent, WALK, AXES, seeds=seeds + 1, out=out, **options)
    assert sum(computed) == written.diverged.size // written.sizes.get("seed", 1)
    anew = tdl.sweep(agent, WALK, AXES, seeds=seeds + 1, **options)
    np.testing.assert_allclose(grown.rms_error, anew.rms_error, rtol=1e-5)
    if "seed" in written.dims:
        xr.testing.assert_equal(grown.sel(seed=written.seed), written)
    assert {change["reason"] for change in json.loads(grown.code_changes)} == {"upgrade"}
    xr.testing.assert_equal(tdl.load(out), grown)


def test_a_return_stored_with_steps_keeps_its_meaning_as_it_grows(tmp_path):
    agent, seeds, options = CALLS["own"]
    out = shutil.copytree(RELEASED / "0.2.0" / "own", tmp_path / "out")
    grown = tdl.sweep(agent, WALK, AXES, seeds=seeds + 2, out=out, **options)
    options = options | {"measures": "finished_return"}
    anew = tdl.sweep(agent, WALK, AXES, seeds=seeds + 2, **options)
    assert (grown.paid.measure, grown.paid.better) == ("finished_return", "higher")
    np.testing.assert_array_equal(grown.paid, anew.finished_return)


def test_kept_and_saved_states_come_back(release):
    cell = tdl.load(release / "fused").sel(agent="td", alpha=0.3, seed=1)
    agent, _, kept = tdl.trained(AGENTS, WALK, cell)
    repeated = tdl.trained(AGENTS, WALK, cell.drop_vars("final_state")).state
    saved = tdl.restore(release / "state", agent.init(jax.random.key(0), WALK.spec))
    again, _ = tdl.run(agent, WALK, jax.random.key(1), episodes=3)
    for state in (kept, repeated, saved):
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), state, again)
