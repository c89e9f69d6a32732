"""Logs whose rows do not chain, and logs of several environments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tdl
from tdl import planning
from tdl.core import recordings
from tdl.envs import Recorded
from tests.planning_helpers import trained
from tests.recordings import SPEC, recording

KEY, TD = jax.random.key(0), tdl.TDLambda(alpha=0.5, lam=1.0)
LINEAR = TD.replace(alpha=0.1, value=tdl.Linear(tdl.features.Identity()))
# Two streams by turns, 0 → 1 → 0 and 2 → 3 → 2. Only the second is ever rewarded.
MIXED = tdl.Transition(
    obs=np.array([0, 2, 1, 3]),
    action=0,
    reward=np.array([0.0, 0, 0, 1]),
    discount=0.9,
    next_obs=np.array([1, 3, 0, 2]),
    last=False,
)
COLUMNS = jax.tree.map(lambda x: np.broadcast_to(x, 4).reshape(2, 2), MIXED)


def replayed(steps, agent=TD, spec=SPEC, **options):
    return tdl.replay(agent, agent.init(KEY, spec), steps, **options)[0].weights.w


def played(steps, agent=TD, **options):
    env = Recorded(steps, **options)
    return tdl.run(agent, env, KEY, steps=len(env.transitions.last))[0].weights.w


def model_error(steps, **options):
    state, _ = trained(planning.LastOutcome(), SPEC, jax.tree.map(np.ravel, COLUMNS))
    return planning.prediction_error(
        planning.LastOutcome(), state, steps, KEY, horizon=3, **options
    )


def signal(obs, next_obs):
    return tdl.Transition(obs=obs, reward=1.0, discount=0.9, next_obs=next_obs, last=False)


@pytest.mark.parametrize("use", [replayed, played, model_error])
def test_the_first_break_is_named(use):
    with pytest.raises(ValueError, match=r'row 1 .* is 3 and row 2\'s obs is 1 .*breaks="cut"'):
        use(MIXED.replace(last=np.arange(4) == 0))
    with pytest.raises(ValueError, match="row 0 of environment 1 is not last"):
        use(COLUMNS.replace(next_obs=np.array([[1, 0], [0, 2]])))
    with pytest.raises(ValueError, match="breaks cannot be 'ignore'"):
        use(COLUMNS, breaks="ignore")


def test_nothing_crosses_a_cut_and_traced_steps_are_cut():
    batch = jax.tree.map(lambda x: jnp.stack([x, x]), MIXED)
    cuts = replayed(MIXED, breaks="cut"), played(MIXED, breaks="cut")
    for w in (*cuts, jax.jit(replayed)(MIXED), *jax.vmap(replayed)(batch)):
        assert_array_equal(w, [0, 0, 0, 0.5])
    for errors in (model_error(MIXED, breaks="cut"), jax.jit(model_error)(MIXED)):
        assert_array_equal(errors, [0, np.nan, np.nan])
    _, scores = tdl.run(TD, Recorded(MIXED, breaks="cut"), KEY, episodes=4)
    assert not scores.scored.any()


def test_known_steps_are_checked_inside_jit():
    with pytest.raises(ValueError, match="do not chain"):
        jax.jit(lambda reward: replayed(MIXED.replace(reward=reward)))(MIXED.reward)


@pytest.mark.parametrize("agent", [tdl.MonteCarlo(), tdl.NStepSarsa(n=3), tdl.SarsaLambda()])
def test_cuts_stand_in_for_a_missing_column_of_ends(agent):
    steps = recording(gamma=0.9)
    # Every episode starts in a state that none ends in.
    starts = np.roll(steps.last, 1)
    steps = steps.replace(obs=np.where(starts, 3, steps.obs % 3), next_obs=steps.next_obs % 3)
    unmarked = steps.replace(last=np.arange(len(starts)) == len(starts) - 1)
    assert_array_equal(replayed(unmarked, agent, breaks="cut"), replayed(steps, agent))
    assert Recorded(unmarked, breaks="cut").spec == Recorded(steps).spec


def test_a_discount_of_0_ends_an_episode_without_being_told():
    steps = MIXED.replace(discount=np.array([0, 0, 0, 0.9]))
    assert Recorded(steps).transitions.last.all()


def test_actions_must_chain_too():
    steps = signal(0, 0).replace(action=np.array([0, 1, 2]), next_action=np.array([1, 0, 0]))
    with pytest.raises(ValueError, match=r"row 1 .* next_action is 0 and row 2's action is 2"):
        Recorded(steps)
    assert Recorded(steps, breaks="cut").transitions.last.tolist() == [False, True, True]


def test_pieces_equal_the_whole_and_a_second_pass_is_a_break():
    steps, state = recording(), TD.init(KEY, SPEC)
    for piece in (slice(0, 10), slice(10, 20), slice(20, None)):
        state, _ = tdl.replay(TD, state, jax.tree.map(lambda x, i=piece: x[i], steps), breaks="cut")
    assert_array_equal(state.weights.w, replayed(steps))
    with pytest.raises(ValueError, match="row 1 is not last"):
        replayed(signal(np.tile([0, 1], 2), np.tile([1, 2], 2)))


@pytest.mark.parametrize("traced", [False, True])
def test_rounding_is_no_break_but_a_small_jump_is(traced):
    def ends(obs, next_obs):
        def cut(steps):
            return recordings.cut(recordings.stacked(steps, None)[0], "cut").last

        return np.flatnonzero((jax.jit(cut) if traced else cut)(signal(obs, next_obs))).tolist()

    angle = np.arange(30)[:, None] * np.pi / 10
    x, after = np.sin(angle) * [1e-9, 1e6], np.sin(angle + np.pi / 10) * [1e-9, 1e6]
    assert (x[1:] != after[:-1]).any()
    assert ends(x, after) == ends(x.astype(np.float32), after) == []
    assert ends(np.sin(angle).astype(np.float16), np.sin(angle + np.pi / 10)) == []
    after[3, 0] *= 1.0001
    x[7, 1] = after[6, 1] = after[12, 1] = np.nan
    x[16, 0] = after[15, 0] = x[22, 0] = np.inf
    assert ends(x, after) == [3, 12, 21]


def test_each_column_is_a_stream_that_is_cut_at_its_end():
    unmarked = COLUMNS.replace(last=False, discount=0.9)
    by_spec = replayed(unmarked), played(unmarked, like=SPEC)
    for w in (replayed(COLUMNS), jax.jit(replayed)(COLUMNS), played(COLUMNS), *by_spec):
        assert_allclose(w, [0, 0, 0.45, 0.5], rtol=1e-6)
    assert_array_equal(model_error(COLUMNS), [0, 0, np.nan])
    # The second column begins where the first stops, and is another stream all the same.
    states = np.array([[0, 2], [1, 3], [2, 0]])
    assert not replayed(COLUMNS.replace(obs=states[:-1], next_obs=states[1:]))[:2].any()


def test_environments_observations_and_predictions_of_one_size():
    rng, spec = np.random.default_rng(0), tdl.Spec(obs_shape=(3,))
    x, reward = rng.normal(size=(6, 3, 3)), rng.normal(size=(5, 3, 3))
    steps = signal(x[:-1], x[1:]).replace(reward=reward, last=np.zeros((5, 3), bool))
    together, info = tdl.replay(LINEAR, LINEAR.init(KEY, spec), steps)
    state = LINEAR.init(KEY, spec)
    for i in range(3):
        one = signal(x[:-1, i], x[1:, i]).replace(reward=reward[:, i, 2], last=np.arange(5) == 4)
        state, alone = tdl.replay(LINEAR, state, one)
        assert_allclose(info.td_error[:, i, 2], alone.td_error, atol=1e-5)
    assert_allclose(together[2].weights.w, state.weights.w, atol=1e-5)
    env = Recorded(steps)
    assert env.spec == env.replace(gamma=0.5).spec
    assert (env.spec.obs_shape, env.spec.predictions, env.spec.time_limit) == ((3,), 3, 5)
    nexting = Recorded(signal(x[:-1, 0], x[1:, 0]).replace(reward=x[1:, 0]))
    assert (nexting.spec.obs_shape, nexting.spec.predictions) == ((3,), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"last": False}, r"ambiguous: .* 2 environments, or \(2,\) for 2 predictions"),
        ({"reward": np.zeros((2, 3))}, "the shape of reward must begin like that"),
        ({"last": np.zeros((2, 2, 1))}, r"last must have shape \[time\] or"),
    ],
)
def test_unclear_shapes_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        Recorded(COLUMNS.replace(**change))
