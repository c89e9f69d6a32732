"""What newcomers get wrong. Each mistake gets one line that names the cause and the fix."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tdl

KEY, WALK = jax.random.key(0), tdl.envs.RandomWalk(states=5)
TD = tdl.TDLambda()
STEP = tdl.Transition(obs=0, action=0, reward=1.0, discount=1.0, next_obs=1, last=False)
STEPS = STEP.replace(obs=[0, 1], next_obs=[1, 2])


class State(NamedTuple):
    w: jax.Array


class Mine(tdl.Agent):
    alpha: tdl.Scalar = 0.1
    size: int = 5

    def init(self, key, spec):
        return State(jnp.zeros(spec.states))

    def predict(self, state, obs):
        return state.w[obs]

    def update(self, state, step, key):
        return state, {}


class Line(tdl.Env):
    size: int = 3
    spec = tdl.Spec(states=3, time_limit=5)

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, state, action, key):
        return state + 1, tdl.Outcome(state + 1, 1.0, state == 2)


class Plain:
    w = 0


def agent(**members):
    return type("Mine", (Mine,), members)()


def env(**members):
    return type("Line", (Line,), members)()


def run(agent=TD, env=WALK, key=KEY):
    return tdl.run(agent, env, key, episodes=2)


def updating(rule):
    return run(agent(update=lambda self, state, step, key: rule(self, state, step)))


def stepping(rule):
    return run(env=env(step=lambda self, state, action, key: rule(state)))


def fresh(agent=TD):
    return agent.init(KEY, WALK.spec)


def first_error(agent):
    return tdl.run(agent, WALK, KEY, steps=2)[1].rms_error[0]


def replayed(agent):
    return tdl.replay(agent, fresh(agent), STEPS)[0].weights.w.sum()


def planning(**members):
    sound = {
        "blank": lambda *_: ((), ()),
        "learn": lambda *_: ((), (), {}),
        "draw": lambda self, state, obs, action, key: tdl.Outcome(obs, 0.0),
    }
    return run(tdl.planning.DynaQ(model=type("Model", (tdl.planning.Model,), sound | members)()))


def unannotated():
    return agent(rate=0.1)


def with_text_field():
    class Kinds(Mine):
        kind: str = "replacing"

    return Kinds()


def in_place(self, state, step):
    state.w[step.obs] += 1


def on_self(self, state, step):
    self.w = state.w


def noisy(self, state, step, key):
    return State(state.w + jax.random.normal(key)), {}


def with_init():
    class Classic(Mine):
        def __init__(self, alpha):
            self.alpha = alpha

    return Classic(0.1)


MISTAKES = {
    # Building an agent
    "a class for an agent": (lambda: run(tdl.TDLambda), r"add brackets, as in TDLambda\(\)"),
    "a class for a part": (lambda: tdl.QLambda(policy=tdl.Softmax), r"add brackets"),
    "a finished optimiser": (lambda: tdl.QLambda(optimizer=optax.adam(0.1)), r"Optax\(optax.adam"),
    "a finished one in Optax": (lambda: tdl.optimizers.Optax(optax.adam(0.1)), "not a finished"),
    "a bare flax module": (lambda: tdl.QLambda(value=nn.Dense(2)), r"tdl.Network\(module\)"),
    "bare features": (lambda: tdl.QLambda(value=tdl.features.Tiles()), r"tdl.Linear\(features\)"),
    "positional settings": (lambda: tdl.TDLambda(0.1, 0.9), r"by name.*alpha="),
    "lambda_": (lambda: tdl.TDLambda(lambda_=0.9), "did you mean 'lam'"),
    "gamma on the agent": (lambda: tdl.TDLambda(gamma=0.9), "gamma= to the environment"),
    "epsilon on the agent": (lambda: tdl.QLambda(epsilon=0.1), r"policy=EpsilonGreedy\(epsilon="),
    "learning_rate": (lambda: tdl.QLambda(learning_rate=0.1), "the step size is alpha"),
    "a wrong name in replace": (lambda: TD.replace(lamda=0.5), "did you mean 'lam'"),
    "assigning a setting": (lambda: setattr(TD, "alpha", 0.5), r"replace\(alpha="),
    "a list for a setting": (lambda: run(tdl.TDLambda(alpha=[0.1, 0.2])), "one number.*sweep"),
    "a table on a box": (lambda: run(env=tdl.envs.MountainCar()), "needs discrete observations"),
    # Running it
    "a bare gymnax task": (lambda: run(env=gymnax.make("CartPole-v1")[0]), r"tdl.envs.Gymnax\("),
    "gymnax's pair": (lambda: run(env=gymnax.make("CartPole-v1")), r"tdl.envs.Gymnax\("),
    "a task's name": (lambda: run(env="CartPole-v1"), r"tdl.envs.Gymnax\("),
    "a Gymnasium task": (lambda: run(env=gymnasium.make("CartPole-v1")), "loop of your own"),
    "swapped arguments": (lambda: run(WALK, TD), "the agent comes first"),
    "a seed for a key": (lambda: run(key=0), r"jax.random.key\(0\)"),
    "no key": (lambda: run(key=None), r"jax.random.key\(0\)"),
    "many keys": (lambda: run(key=jax.random.split(KEY, 3)), "one key.*jax.vmap"),
    "traced episodes": (
        lambda: jax.jit(lambda n: tdl.run(TD, WALK, KEY, episodes=n))(3),
        "must be static",
    ),
    "jax.grad through episodes": (
        lambda: jax.grad(lambda a: run(TD.replace(alpha=a))[1].rms_error[-1])(0.1),
        "cannot pass through episodes.*jax.jacfwd",
    ),
    "jax.grad through planning": (
        lambda: jax.grad(lambda a: first_error(tdl.planning.DynaQ(alpha=a)))(0.1),
        "planning.*jax.jacfwd",
    ),
    "jax.grad through a forward view": (
        lambda: jax.grad(lambda a: replayed(tdl.NStepTD(alpha=a)))(0.1),
        "episode's end.*jax.jacfwd",
    ),
    "jax.grad through a sweep": (
        lambda: jax.grad(lambda a: tdl.sweep(TD.replace(alpha=a), WALK, seeds=1, episodes=1))(0.1),
        "use tdl.run",
    ),
    "None for last": (lambda: tdl.returns.lambda_returns([1], 1, 0, 1, None), "last must be"),
    "a number in quotes": (lambda: tdl.stream_q("2024"), r"did you mean 2024\?"),
    "a λ above 1 in some state": (
        lambda: run(tdl.TDLambda(lam=lambda obs: obs / 2)),
        "lam must be between 0 and 1, not 1.5 as in state 3",
    ),
    # A loop of one's own
    "a task for a spec": (lambda: TD.init(KEY, WALK), r"env.spec"),
    "swapped key and spec": (lambda: TD.init(WALK.spec, KEY), r"init\(key, spec\)"),
    "a list of transitions": (lambda: tdl.replay(TD, fresh(), [STEP, STEP]), "jnp.stack"),
    "a state with its info": (
        lambda: tdl.replay(TD, (fresh(), {"td_error": 0}), STEPS),
        "state, info =",
    ),
    "an update not unpacked": (
        lambda: TD.update((fresh(), {"td_error": 0}), STEP, KEY),
        "state, info =",
    ),
    "acting with no key": (lambda: TD.act(fresh(), 0, None), r"jax.random.key\(0\)"),
    "a step out of range for n-step TD": (
        lambda: tdl.NStepTD().update(fresh(tdl.NStepTD()), STEP.replace(obs=5), KEY),
        "from 0 to 4",
    ),
    "a tuple for a step": (lambda: TD.update(fresh(), (0, 1.0, 1), KEY), r"tdl.Transition\("),
    "done for last": (
        lambda: tdl.Transition(obs=0, reward=0, discount=1, next_obs=0, done=True),
        "no setting 'done': last= marks",
    ),
    "a list of states": (lambda: TD.predict(fresh(), [0, 1, 2]), "one observation.*jax.vmap"),
    "a float for a state": (lambda: TD.predict(fresh(), 1.0), "integer"),
    "a state out of range": (lambda: TD.predict(fresh(), 5), "from 0 to 4"),
    "a next state out of range": (
        lambda: TD.update(fresh(), STEP.replace(next_obs=5), KEY),
        "next_obs must be from 0 to 4",
    ),
    "no next action": (
        lambda: tdl.replay(tdl.SarsaLambda(), fresh(tdl.SarsaLambda()), STEPS),
        r"needs Transition\(next_action=",
    ),
    "replay with no key": (
        lambda: tdl.replay(agent(update=noisy), fresh(Mine()), STEPS),
        "needs a key: pass key=",
    ),
    # An agent of one's own
    "no info": (lambda: updating(lambda a, s, t: s), "return the new state and a dict"),
    "no key in update": (
        lambda: run(agent(update=lambda self, state, step: (state, {}))),
        r"define it as update\(self, state, step, key\)",
    ),
    "a table of no states": (lambda: run(Mine(), tdl.envs.MountainCar()), "use spec.obs_shape"),
    "a number for info": (lambda: updating(lambda a, s, t: (s, t.reward)), "and a dict"),
    "a new dtype": (
        lambda: run(
            agent(
                init=lambda *_: State(jnp.zeros(5, int)),
                update=lambda a, s, t, k: (State(s.w + t.reward), {}),
            )
        ),
        r"changed state.w from int32\[5\] to float32\[5\]",
    ),
    "a new shape": (lambda: updating(lambda a, s, t: (State(s.w[0]), {})), "keep its shape"),
    "a new structure": (lambda: updating(lambda a, s, t: ((s.w,), {})), "changed the structure"),
    "a plain object for a state": (lambda: run(agent(init=lambda *_: Plain())), "NamedTuple"),
    "if on a step": (
        lambda: updating(lambda a, s, t: (s if t.last else State(-s.w), {})),
        "Mine.update branches in Python.*jnp.where",
    ),
    "if on a field": (lambda: updating(lambda a, s, t: (a.alpha > 0 and s, {})), "static=True"),
    "if in predict": (lambda: run(agent(predict=lambda a, s, obs: obs or 0)), "Mine.predict"),
    "NumPy in a rule": (lambda: updating(lambda a, s, t: np.exp(t.reward)), "use jax.numpy"),
    "float in a rule": (lambda: updating(lambda a, s, t: float(t.reward)), "keep it an array"),
    "assigning an entry": (lambda: updating(in_place), r"x.at\[i\].set"),
    "learning on self": (lambda: updating(on_self), "belongs in the state"),
    "a traced size": (lambda: run(agent(init=lambda a, *_: State(jnp.zeros(a.size)))), "static="),
    "a field with no type": (lambda: type(unannotated())(rate=0.2), "rate: tdl.Scalar = 0.1"),
    "a default with no type": (lambda: agent(alpha=0.5), "alpha: tdl.Scalar = 0.5"),
    "a text field": (with_text_field, "static=True"),
    "an __init__": (with_init, "no __init__"),
    "a float for an action": (lambda: run(agent(act=lambda *_: jnp.zeros(()))), "one integer"),
    # A model of one's own
    "one array from blank": (lambda: planning(blank=lambda *_: jnp.zeros(5)), "dynamics, reward`"),
    "no info from learn": (lambda: planning(learn=lambda *_: (0, 0)), "dynamics, reward, info`"),
    "a tuple from draw": (lambda: planning(draw=lambda m, s, obs, *_: (obs, 0)), "tdl.Outcome"),
    "if in draw": (lambda: planning(draw=lambda m, s, obs, *_: obs or 0), "Model.draw.*jnp.where"),
    # An environment of one's own
    "spec as a method": (lambda: run(env=env(spec=lambda self: Line.spec)), "@property"),
    "a traced field in the spec": (
        lambda: run(env=env(spec=property(lambda e: tdl.Spec(states=e.size, time_limit=5)))),
        "static=True",
    ),
    "reset with no state": (lambda: run(env=env(reset=lambda e, key: 0)), "return state, obs"),
    "gymnax's order": (
        lambda: run(env=env(step=lambda self, key, state, action: (state, tdl.Outcome(state, 0)))),
        r"define it as step\(self, state, action, key\)",
    ),
    "Gymnasium's five": (lambda: stepping(lambda s: (s, 1.0, False, False, {})), "tdl.Outcome"),
    "a float observation": (lambda: stepping(lambda s: (s, tdl.Outcome(s / 2, 0))), "one integer"),
    "a list observation": (lambda: stepping(lambda s: (s, tdl.Outcome([s], 0))), "one array"),
    "an observation out of range": (
        lambda: stepping(lambda s: (s + 1, tdl.Outcome(s + 1, 0))),
        "observation 5, but its spec has states=3",
    ),
    "a reward with an axis": (
        lambda: stepping(lambda s: (s, tdl.Outcome(s, jnp.ones(1)))),
        r"reward of shape \(1,\)",
    ),
    "a NumPy table": (lambda: stepping(lambda s: np.arange(3)[s]), r"jnp.asarray\(table\)"),
}


@pytest.mark.parametrize(("mistake", "message"), MISTAKES.values(), ids=MISTAKES)
def test_the_error_names_the_cause_and_the_fix(mistake, message):
    with pytest.raises((TypeError, ValueError, dataclasses.FrozenInstanceError)) as error:
        mistake()
    assert error.match(message)
    notes = [note for note in getattr(error.value, "__notes__", ()) if note.startswith("tdl: ")]
    (ours,) = notes or [str(error.value)]
    assert "\n" not in ours
    assert len(ours) < 300


def test_the_agent_and_task_behind_the_mistakes_are_sound(compilations):
    """Also under jit, where the trial walk is made all the same, and only once."""
    task = env()
    assert jax.jit(lambda key: run(Mine(), task, key))(KEY)[1].episode_length.tolist() == [3, 3]
    assert compilations.count("jit(walk)") == 1
    jax.eval_shape(lambda: run(Mine(), task.replace(gamma=0.5)))
    assert compilations.count("jit(walk)") == 1


@pytest.mark.parametrize("engine", ["xla", "fused"])
def test_sweeps_explain_too_and_before_any_agent_runs(engine):
    broken = agent(update=lambda a, s, t, k: (s if t.last else State(-s.w), {}))
    options = {"seeds": 2, "episodes": 2, "progress": lambda *_: pytest.fail("it has begun")}
    with pytest.raises(TypeError, match="branches in Python"):
        tdl.sweep([TD, broken], WALK, {"alpha": [0.1, 0.2]}, engine=engine, **options)
