"""Several tasks, agents with axes of their own, named objects and ties."""

import json

import jax
import numpy as np
import pytest
import xarray as xr

import tdl
from tdl.sweeps.grid.comparisons import compare
from tdl.sweeps.grid.variants import variants
from tdl.sweeps.programs.jitted import Jitted
from tests.sweep_tools import count_jobs, own_agent, snapshot

TD, N_STEP = tdl.TDLambda(), tdl.NStepTD(capacity=4)
WALK = tdl.envs.RandomWalk(states=5)
TASKS = {"plain": WALK, "discounted": WALK.replace(gamma=0.8)}
TD_AXES, N_AXES = {"lam": [0, 0.9], "alpha": [0.1, 0.3]}, {"n": [1, 2], "alpha": [0.2, 0.4]}
AGENTS = {"td": (TD, TD_AXES), "n-step": (N_STEP, N_AXES)}
VALUES = {"table": tdl.Tabular(), "groups": tdl.Linear(tdl.features.Aggregate(groups=2))}


def sweep(agent=AGENTS, env=WALK, axes=None, **options):
    return tdl.sweep(agent, env, axes, **{"seeds": 2, "episodes": 4} | options)


def assert_is_run(cell, agent, env=WALK):
    """The reference is `tdl.run`, which knows nothing of axes."""
    _, expected = tdl.run(agent, env, jax.random.key(cell.seed.item()), episodes=4)
    np.testing.assert_allclose(cell.rms_error, expected.rms_error, rtol=1e-5)


def assert_same(loaded, live):
    """Numbers, coordinates and the coordinates' attributes."""
    xr.testing.assert_identical(loaded.drop_attrs(deep=False), live.drop_attrs(deep=False))


def examples(agent, env, axes):
    return [variant.example for variant in variants(compare(agent, env, axes))]


def test_each_agent_has_its_own_rows_on_each_task():
    result = sweep(env=TASKS)
    assert dict(result.sizes) == {"setting": 8, "env": 2, "seed": 2, "episode": 4}
    assert result.setting.values[[1, 4]].tolist() == [
        "td: alpha=0.3, lam=0",
        "n-step: alpha=0.2, n=1",
    ]
    assert np.isnan(result.sel(agent="td").n).all()
    assert result.sel(agent="n-step").n.values.tolist() == [1, 1, 2, 2]
    for i in range(8):
        for name, env in TASKS.items():
            cell = result.isel(setting=i).sel(env=name, seed=1)
            agent, axes = AGENTS[cell.agent.item()]
            assert_is_run(cell, agent.replace(**{p: cell[p].item() for p in axes}), env)


def test_an_agents_numbers_share_one_program():
    agents = {"td": (TD, tdl.random_search({"lam": tdl.Uniform(0, 1)}, 50)), "n": (N_STEP, N_AXES)}
    assert len(examples(agents, WALK, {"env.gamma": [0.9, 1]})) == 2


def test_an_agents_rows_on_one_task_share_its_problems():
    agents = {"td": (TD, TD_AXES | {"env.gamma": [0.5, 0.9]})}
    found = list(variants(compare(agents, tdl.envs.RandomMDP(), None)))
    assert [v.rows[0].tolist() for v in found] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert [v.setups.env.gamma.ravel().tolist() for v in found] == [[0.5], [0.9]]


def test_shared_axes_join_the_rows_only_of_agents_that_have_them():
    agents = {"td": (TD, {"alpha": [0.5]}), "n-step": N_STEP, "mine": (own_agent(), {})}
    axes = {"alpha": [0.1, 0.2], "trace": ["replacing", "accumulating"], "env.gamma": [0.9, 1]}
    flat, tasks = compare(agents, WALK, axes).dims
    assert tasks.name == "env.gamma"
    assert flat.coordinates.tolist() == [
        *("td: alpha=0.5, trace=replacing", "td: alpha=0.5, trace=accumulating"),
        *("n-step: alpha=0.1", "n-step: alpha=0.2", "mine: alpha=0.1", "mine: alpha=0.2"),
    ]


def test_a_row_has_no_axis_of_a_part_that_it_lacks(tmp_path):
    agents = {"td": (TD, {"value": VALUES, "value.features.groups": [2, 5]}), "bare": N_STEP}
    result = sweep(agents, out=tmp_path)
    assert result.value.values.tolist() == ["table", "groups", "groups", ""]
    np.testing.assert_equal(result["value.features.groups"].values, [np.nan, 2, 5, np.nan])
    assert_same(loaded := tdl.load(tmp_path), result)
    cell = loaded.isel(setting=1, seed=0)
    assert_is_run(cell, TD.replace(value=VALUES["groups"]))
    assert tdl.trained(agents, WALK, cell).agent == TD.replace(value=VALUES["groups"])


def test_an_axis_says_which_agents_and_tasks_lack_it(tmp_path):
    tasks = {"walk": WALK, "chain": tdl.envs.BoyanChain(states=5)}
    axes = {"lam": [0, 0.9], "alpha": [0.1], "env.jump": [1]}
    result = sweep({"td": TD, "n-step": N_STEP}, tasks, axes, out=tmp_path)
    assert result.rms_error.dims[:2] == ("agent", "env")
    for each in (result, tdl.load(tmp_path), xr.load_dataset(tmp_path / "result.nc")):
        assert json.loads(each.lam.attrs["lacked_by"]) == ["n-step"]
        assert json.loads(each["env.jump"].attrs["lacked_by_envs"]) == ["chain"]
        assert not each.alpha.attrs
    assert_is_run(
        result.sel(agent="td", env="chain", lam=0.9, seed=1).squeeze(),
        *(TD.replace(lam=0.9, alpha=0.1), tasks["chain"]),
    )


def test_names_are_the_coordinates_and_what_is_stored(tmp_path):
    result = sweep(TD, axes={"value": VALUES}, out=tmp_path)
    assert result.value.values.tolist() == ["table", "groups"]
    assert_same(tdl.load(tmp_path), result)
    cell = result.sel(value="groups", seed=0)
    assert tdl.trained(TD, WALK, cell, {"value": VALUES}).agent.value == VALUES["groups"]
    with pytest.raises(ValueError, match="only a name or label for value, give objects="):
        tdl.trained(TD, WALK, cell)
    with pytest.raises(ValueError, match="another experiment"):
        sweep(TD, axes={"value": VALUES | {"groups": tdl.Tabular()}}, out=tmp_path)
    listed = [{"value": [tdl.Named(*x) for x in VALUES.items()], "lam": 0.5}]
    assert compare(TD, WALK, listed).dims[0].coordinates[0] == "value=table, lam=0.5"


def test_objects_with_one_label_resume(tmp_path):
    lams = [lambda s: 0.1 * s, lambda s: 0.5]
    for name, call in enumerate([(TD, WALK, {"lam": lams}), ({"td": (TD, {"lam": lams})}, WALK)]):
        first = sweep(*call, out=tmp_path / str(name))
        np.testing.assert_equal(
            sweep(*call, out=tmp_path / str(name)).rms_error.values, first.rms_error.values
        )
        assert tdl.load(tmp_path / str(name)).missing_runs == 0


def test_a_comparison_grows_by_values_agents_tasks_and_seeds(tmp_path, monkeypatch):
    counts = count_jobs(monkeypatch)
    sweep({"td": (TD, TD_AXES | {"lam": [0.9]})}, {"plain": WALK}, out=tmp_path, seeds=1)
    grown = sweep(env=TASKS, out=tmp_path)
    assert sum(counts) == 8 * 2 * 2
    xr.testing.assert_allclose(grown, sweep(env=TASKS))
    assert_same(loaded := tdl.load(tmp_path), grown)
    assert loaded.sel(agent="td").sizes["setting"] == 4
    part = sweep({"n-step": AGENTS["n-step"]}, {"plain": WALK}, out=tmp_path)
    assert sum(counts) == 8 * 2 * 2
    np.testing.assert_equal(part.rms_error.values, grown.rms_error.values[4:, :1])
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match=r"another experiment: env\.gamma"):
        sweep(env=TASKS | {"plain": WALK.replace(gamma=0.5)}, out=tmp_path)
    assert snapshot(tmp_path) == before


def test_shards_reductions_and_kept_states(tmp_path):
    whole = sweep(env=TASKS, keep_state=True)
    assert sweep(env=TASKS, reduce="seed", out=tmp_path, shard="0/2").missing_runs
    means = sweep(env=TASKS, reduce="seed", out=tmp_path, shard="1/2")
    xr.testing.assert_allclose(means.rms_error, whole.rms_error.mean("seed").astype(float))
    cell = whole.sel(setting="n-step: alpha=0.4, n=2", env="discounted", seed=1)
    agent, env, state = tdl.trained(AGENTS, TASKS, cell)
    assert (agent, env) == (N_STEP.replace(n=2, alpha=0.4), TASKS["discounted"])
    errors = jax.vmap(lambda s: agent.predict(state, s))(np.arange(5)) - tdl.exact.v_pi(env)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(cell.rms_error[-1].item(), 1e-5)


TIED = {"c": [0.1, 0.3], "lam": [0, 0.9], "alpha": lambda c, lam: c * (1 - lam / 2)}


def test_a_tie_of_numbers_is_one_program_and_a_coordinate(tmp_path):
    assert len(examples(TD, WALK, TIED)) == 1
    result = sweep(TD, axes=TIED, out=tmp_path)
    assert result.rms_error.dims[:2] == result.alpha.dims == ("c", "lam")
    np.testing.assert_allclose(result.alpha, [[0.1, 0.055], [0.3, 0.165]])
    cell = tdl.load(tmp_path).sel(c=0.3, lam=0.9, seed=1)
    assert_is_run(cell, TD.replace(alpha=0.165, lam=0.9))
    assert tdl.trained(TD, WALK, cell).agent.alpha == pytest.approx(0.165)

    sweep(TD, axes=TIED | {"c": [0.2], "lam": [0.5]}, out=tmp_path)
    alphas = tdl.load(tmp_path).alpha
    assert alphas.sel(c=0.2, lam=0.5) == pytest.approx(0.15)
    assert alphas.sel(c=0.1, lam=0.9) == pytest.approx(0.055)
    with pytest.raises(ValueError, match=r"the tied alpha is 0\.055\d* there, and 0\.1 here"):
        sweep(TD, axes=TIED | {"alpha": lambda c, lam: c}, out=tmp_path)


def test_ties_reach_sizes_objects_fields_and_other_ties():
    def tiled(tilings):
        return tdl.Linear(tdl.features.Tiles(tilings=tilings, tiles=4))

    car, sarsa = tdl.envs.MountainCar(), tdl.SarsaLambda(value=tiled(2))
    by_size = {"c": [0.5, 1], "value.features.tilings": [4, 8]}
    by_name = {"c": [0.5, 1], "value": {"four": tiled(4), "eight": tiled(8)}}
    for axes in (
        by_size | {"alpha": lambda c, tilings: c / tilings},
        by_name | {"alpha": tdl.Tied(lambda c, n: c / n, "c", "value.features.tilings")},
        {"alpha": lambda c, n: c / n, "value": lambda n: tiled(n), "n": lambda k: 2**k}
        | {"c": [0.5, 1], "k": [2, 3]},
    ):
        found = list(variants(compare(sarsa, car, axes)))
        assert [v.example.agent.value.features.tilings for v in found] == [4, 8]
        assert [v.setups.agent.alpha.ravel().tolist() for v in found] == [
            [0.125, 0.25],
            [0.0625, 0.125],
        ]
    tasks = {"a": WALK, "b": WALK.replace(states=10)}
    found = examples(TD, tasks, {"alpha": tdl.Tied(lambda n: 1 / n, "env.states")})
    assert [setup.agent.alpha for setup in found] == [0.2, 0.1]


def test_one_agent_ties_what_another_lists(tmp_path):
    agents = AGENTS | {"td": (TD, TIED)}
    axes = {"k": [0, 1], "env.gamma": lambda k: 1 - k / 5}
    result = sweep(agents, axes=axes, out=tmp_path)
    assert (result.alpha.dims, result["env.gamma"].dims) == (("setting",), ("k",))
    np.testing.assert_allclose(result.alpha, [0.1, 0.055, 0.3, 0.165, 0.2, 0.4, 0.2, 0.4])
    assert_same(tdl.load(tmp_path), result)
    cell = result.isel(setting=3, k=1, seed=0)
    assert_is_run(cell, TD.replace(alpha=0.165, lam=0.9), TASKS["discounted"])
    assert tdl.trained(agents, WALK, cell).env == TASKS["discounted"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": {"td": (TD, {"n": [1]})}}, "'td' has no setting 'n'"),
        ({"agent": {"td": (TD, {"lam": [2]})}}, "lam must be between"),
        ({"agent": {"td": (TD, TD_AXES, 1)}}, r"a pair \(agent, axes\)"),
        ({"agent": {"td": (TD, [0.1])}}, "axes must be a dict"),
        ({"agent": {"td": (TD, {"env.nope": [1]})}}, "no task has a setting 'env.nope'"),
        ({"axes": {"lamb": [0]}}, "no agent has a setting 'lamb'; did you mean 'lam'"),
        ({"measures": {"lam": "td_error"}}, "'lam' names two"),
        ({"env": {}}, "of tasks is empty"),
        ({"env": {1: WALK}}, "names of tasks must be text"),
        ({"env": {"a": WALK, "b": "RandomWalk"}}, "must be a tdl.Env"),
        ({"agent": TD, "env": TASKS, "axes": {"env.gama": [1]}}, "no task has.*'env.gamma'"),
        ({"agent": TD, "env": TASKS, "axes": {"lamb": [1]}}, "TDLambda has no setting 'lamb'"),
        ({"agent": TD, "axes": {"value": {1: tdl.Tabular()}}}, "names must be text"),
        ({"agent": TD, "axes": TIED | {"d": [1]}}, "no setting 'd'"),
        ({"agent": TD, "axes": {"alpha": lambda cc: cc}}, "'alpha' is tied to 'cc', which is no"),
        ({"agent": TD, "axes": {"c": [1], "alpha": lambda cc: cc}}, "'alpha' is tied to 'cc'"),
        ({"agent": {"td": (TD, {"c": [1], "alpha": lambda cc: cc})}}, "'c', and no tie is"),
        ({"agent": [TD], "axes": {"c": [1], "alfa": lambda c: c}}, "no agent has.*'alfa'"),
        ({"agent": TD, "axes": {"c": [1, 0], "alpha": lambda c: 1 / c}}, "fails at c=0.*Zero"),
        ({"agent": TD, "axes": {"c": [1, 3], "lam": lambda c: c / 2}}, "lam must be between"),
        ({"agent": TD, "axes": {"lam": lambda alpha: 1, "alpha": lambda lam: 1}}, "is tied to"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_input_is_explained_before_anything_runs(options, message, monkeypatch):
    monkeypatch.setattr(Jitted, "traced", None)
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(**options)
