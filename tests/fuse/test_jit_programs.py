"""Training functions as researchers write them, with flax and optax, through `vmap(tdl.jit(f))`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tdl
from benchmarks import usual

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="kernels run on a CPU")


class Head(nn.Module):
    size: int

    @nn.compact
    def __call__(self, position):
        return nn.Dense(self.size)(nn.tanh(nn.Dense(8)(position[..., None])))


def corridor(position, action):
    """Left or right, towards 0.5, where an episode ends."""
    position += 0.25 * (2 * action - 1)
    done = jnp.abs(position) >= 0.5
    return jnp.where(done, 0, position), position, done


def clipped_policy_gradient(key, alpha):
    network, optimizer = Head(3), optax.chain(optax.clip_by_global_norm(1), optax.adam(alpha))

    def policy(weights, x, action):
        out = network.apply(weights, x)
        return -optax.softmax_cross_entropy_with_integer_labels(out[..., :2], action), out[..., 2]

    def iteration(learner, key):
        def act(x, key):
            action = jax.random.categorical(key, network.apply(learner[0], x)[:, :2])
            after, reward, done = corridor(x, action)
            return after, (x, action, reward, done)

        def loss(weights, rows):
            new, value = policy(weights, x[rows], action[rows])
            ratio, error = jnp.exp(new - old[rows]), returns[rows] - baseline[rows]
            surrogate = jnp.minimum(ratio * error, ratio.clip(0.8, 1.2) * error)
            return (optax.l2_loss(value, returns[rows]) - surrogate).mean()

        def fit(learner, rows):
            update, state = optimizer.update(jax.grad(loss)(learner[0], rows), learner[1])
            return (optax.apply_updates(learner[0], update), state), None

        def discounted(later, step):
            return (step[0] + 0.9 * ~step[1] * later,) * 2

        order, *keys = jax.random.split(key, 9)
        x, action, reward, done = lax.scan(act, jnp.zeros(3), jnp.stack(keys))[1]
        old, baseline = policy(learner[0], x, action)
        returns = lax.scan(discounted, jnp.zeros(3), (reward, done), reverse=True)[1]
        learner, _ = lax.scan(fit, learner, jax.random.permutation(order, 8).reshape(2, 4))
        return learner, baseline.mean()

    weights = network.init(key, jnp.zeros(()))
    return lax.scan(iteration, (weights, optimizer.init(weights)), jax.random.split(key, 4))[1]


def replayed_q_learning(key, alpha):
    network, optimizer = Head(2), optax.rmsprop(alpha)

    def loss(weights, target, rows):
        x, action, reward, done, after = rows.T
        goal = reward + 0.9 * (1 - done) * network.apply(target, after).max(-1)
        q = network.apply(weights, x)[jnp.arange(4), action.astype(int)]
        return optax.huber_loss(q, goal).mean()

    def step(carry, t):
        weights, target, state, memory, x = carry
        noise, batch = jax.random.split(jax.random.fold_in(key, t))
        action = (network.apply(weights, x) + jax.random.gumbel(noise, (2,))).argmax()
        after, reward, done = corridor(x, action)
        memory = memory.at[t % 16].set(jnp.array([x, action, reward, done, after]))
        rows = memory[jax.random.randint(batch, (4,), 0, jnp.minimum(t + 1, 16))]
        error, gradient = jax.value_and_grad(loss)(weights, target, rows)
        update, state = optimizer.update(gradient, state)
        weights = optax.apply_updates(weights, update)
        target = lax.cond(t % 5 == 0, lambda: weights, lambda: target)
        return (weights, target, state, memory, after), error

    weights = network.init(key, jnp.zeros(()))
    first = weights, weights, optimizer.init(weights), jnp.zeros((16, 5)), jnp.zeros(())
    return lax.scan(step, first, jnp.arange(24))[1]


@pytest.mark.parametrize(
    "train", [pytest.param(clipped_policy_gradient, marks=pytest.mark.slow), replayed_q_learning]
)
def test_deep_rl_is_fused_and_agrees_with_jax(train):
    keys, alphas = jax.random.split(jax.random.key(0), 3), np.array([1e-3, 3e-3, 1e-2])
    got = jax.vmap(tdl.jit(train, engine="fused"))(keys, alphas)
    want = list(map(jax.jit(train), keys, alphas))
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("run", [usual.walk, usual.dyna, usual.car, usual.net])
def test_the_baselines_are_fused_as_they_are(run):
    grid = np.arange(2, dtype=np.uint32), np.array([0.1, 0.5]), np.array([0.05, 0.1])
    assert [x.engine for x in tdl.explain(usual.sweep(tdl.jit(run)), *grid)] == ["fused"]
