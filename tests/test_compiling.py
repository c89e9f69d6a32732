import re

import jax
import jax.numpy as jnp
import pytest

import tdl
from tdl.core import compiling

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="concerns XLA on a CPU")


def test_a_step_on_a_large_table_copies_none_of_it():
    def copies(options):
        agent, env = tdl.TDLambda(), tdl.envs.RandomWalk(states=12_345)
        learn = jax.jit(
            lambda key: tdl.run(agent, env, key, steps=9, every=9, measures="reward")[0],
            compiler_options=options,
        )
        loops = learn.lower(jax.random.key(0)).compile().as_text().partition("ENTRY")[0]
        return len(re.findall(r"\[12345\]\S* copy\(", loops))

    assert copies(compiling.IN_PLACE) == copies(compiling.ONE_RUN) == 0 < copies({})


def test_only_the_outermost_call_gets_the_options():
    double = compiling.jit_loop(lambda x: 2 * x, dict.fromkeys(compiling.IN_PLACE, "neither"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="neither"):
        double(1)
    assert jax.jit(lambda: double(1))() == jax.vmap(double)(jnp.ones(1)) == 2


def test_an_xla_without_an_option_still_runs():
    assert compiling.jit_loop(lambda x: 2 * x, {"xla_cpu_withdrawn": True})(1) == 2
