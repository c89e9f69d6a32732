"""What each release stored still opens, and still grows.

Each folder of `released` was written by that release, with the calls below on the first seeds.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr

import tdl
from tests.sweep_tools import count_jobs

AGENTS = {"td": tdl.TDLambda(), "n-step": tdl.NStepTD()}
WALK, AXES = tdl.envs.RandomWalk(states=5), {"alpha": [0.1, 0.3]}
CALLS = {
    "fused": (AGENTS, 2, {"episodes": 3, "keep_state": True}),
    "xla": (AGENTS["td"], 4, {"steps": 20, "every": 10, "engine": "xla", "reduce": "seed"}),
}


@pytest.fixture(params=sorted(Path(__file__).with_name("released").iterdir()), ids=lambda p: p.name)
def release(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("name", CALLS)
def test_a_stored_sweep_loads_and_grows(release, name, monkeypatch):
    agent, seeds, options = CALLS[name]
    written = xr.load_dataset(release / name / "result.nc")
    xr.testing.assert_equal(tdl.load(release / name), written)

    computed = count_jobs(monkeypatch)
    grown = tdl.sweep(agent, WALK, AXES, seeds=seeds + 1, out=release / name, **options)
    assert sum(computed) == written.diverged.size // written.sizes.get("seed", 1)
    anew = tdl.sweep(agent, WALK, AXES, seeds=seeds + 1, **options)
    np.testing.assert_allclose(grown.rms_error, anew.rms_error, rtol=1e-5)


def test_kept_and_saved_states_come_back(release):
    cell = tdl.load(release / "fused").sel(agent="td", alpha=0.3, seed=1)
    agent, _, kept = tdl.trained(AGENTS, WALK, cell)
    saved = tdl.restore(release / "state", agent.init(jax.random.key(0), WALK.spec))
    again, _ = tdl.run(agent, WALK, jax.random.key(1), episodes=3)
    for state in (kept, saved):
        jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), state, again)
