"""Flax modules that are edited, or that cannot be a value function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import tdl

KEY, SPEC = jax.random.key(0), tdl.Spec(obs_shape=(2,))


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda fixed: linen.Dropout(0.5, deterministic=fixed), "draws random numbers"),
        (lambda fixed: linen.BatchNorm(use_running_average=fixed), "changes its own variables"),
    ],
)
def test_a_linen_module_in_training_mode_is_named(layer, cause):
    def init(fixed):
        module = linen.Sequential([layer(fixed), linen.Dense(1)])
        return jax.eval_shape(tdl.TDLambda(value=tdl.Network(module)).init, KEY, SPEC)

    init(True)
    with pytest.raises(ValueError, match=f"Sequential is in training mode: it {cause}"):
        init(False)


def test_an_edit_to_what_builds_an_nnx_module_is_seen():
    activation = jnp.tanh

    def make(rngs):
        return nnx.Sequential(nnx.Linear(2, 1, rngs=rngs), activation)

    agent, obs = tdl.TDLambda(value=tdl.Network(make)), jnp.array([1.0, 2.0])
    state = agent.init(KEY, SPEC)
    before = agent.predict(state, obs)
    activation = jnp.positive
    np.testing.assert_allclose(np.tanh(agent.predict(state, obs)), before, rtol=1e-6)
