"""Monte Carlo tree search at decision time, on mctx.

An edge of mctx's tree is an action and one of its sampled outcomes, so chance is averaged over and
never chosen. In shapes, N counts nodes, A actions, and K the samples of an action.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tdl._jax.indexing import put, row, take
from tdl.core import Array, Scalar, Spec, Tree, checks, field
from tdl.core.random import key_at, pick, uniform
from tdl.planning.models.base import Model
from tdl.planning.models.counts import Counts
from tdl.planning.planners.decision import DecisionState, DiscretePlanner
from tdl.planning.streams import ACT, SAMPLE, stream_of
from tdl.policies import EpsilonGreedy, Policy, greedy
from tdl.returns import scaled
from tdl.rules import policy_field

ROOT, NONE = 0, -1
"""mctx's numbers for the root, and for a node that does not exist."""


class Node(NamedTuple):
    """A state, and what the model says of each action there."""

    obs: Array
    reward: Array  # [A]: the samples' mean
    next_obs: Array  # [A, K, ...]
    discount: Array  # [A, K]
    chance: Array  # [A, K]: the share of the samples with this outcome, or 0 if it is a repeat
    leaf_value: Array  # [A, K]: the critic's v(next_obs)

    def q(self, next_value: Array) -> Array:
        """r(s, a) + Σ p(s′ | s, a) γ v(s′), of shape [A]."""
        return self.reward + scaled(self.chance * self.discount, next_value).sum(-1)


class Explored(NamedTuple):
    """What keeps a search from spending simulations where there is nothing left to find."""

    node_of: Array | None  # [states]: the node of each state or NONE, if the task is finite
    exhausted: Array  # [N]: whether all that can follow a node is in the tree


class TreeSearch(DiscretePlanner):
    """Monte Carlo tree search, for discrete actions (Sutton & Barto, 2018, section 8.11).

    A simulation descends by UCT (Kocsis & Szepesvári, 2006), on q scaled to [0, 1] at each node:

        A = argmax_a q(s, a) + c √(ln N(s) / (1 + N(s, a)))

    It adds one node, and samples each action there `particles` times for r and p. Those mean
    returns only steer the search. The agent acts on H Bellman backups over the nodes found:

        q(s, a) = r(s, a) + Σ_s′ p(s′ | s, a) γ max_a′ q(s′, a′)

    The critic values any s′ that has no node, and any action that a table has never seen. On a
    finite task, all paths to a state share its node. So a search with twice as many simulations as
    there are states finds them all, and stops. `predict` gives q, under fixed random numbers,
    and `imagined_steps` is the most that a search can take.

    Attributes:
        simulations: The most nodes that a search adds.
        exploration: c.
        policy: How the agent acts on q. The default is greedy, and so does not explore.
    """

    model: Model = field(
        default=Counts(), kw_only=False, check=checks.instance(Model, "tdl.planning.Counts()")
    )
    simulations: int = field(default=100, static=True, kw_only=False, check=checks.count)
    horizon: int | Array = field(default=100, check=checks.count)
    exploration: Scalar = field(default=1.0, check=checks.non_negative)
    policy: Policy = policy_field(EpsilonGreedy(0.0))

    def _imagined_steps(self, spec: Spec) -> Any:
        return (self._simulations(spec) + 1) * spec.actions * self._particles(spec)

    def _simulations(self, spec: Spec) -> int:
        """The most that can be of use. Each one finds a state, or exhausts a node."""
        return min(self.simulations, 2 * (spec.states or self.simulations))

    def _q(self, state: DecisionState, obs: Array, key: Array) -> Array:
        obs = jnp.asarray(obs, state.spec.blank_obs().dtype)
        return _backed_up(self._search(state, obs, stream_of(key, self)), self.horizon)

    def _search(self, state: DecisionState, obs: Array, stream: Array) -> Any:
        """The `mctx.Tree` that grows from `obs`."""
        import mctx  # Only this planner waits for it.

        def evaluated(node: Node) -> dict[str, Array]:
            no_prior = jnp.zeros(node.chance.size)
            return {"value": node.q(node.leaf_value).max(), "prior_logits": no_prior}

        def expand(_: None, key: Array, edge: Array, parent: Node) -> Any:
            parent, (action, k) = _only(parent), jnp.divmod(edge[0], parent.chance.shape[-1])
            node = self._node(state, take(parent.next_obs, (action, k)), key)
            reward, discount = take(parent.reward, action), take(parent.discount, (action, k))
            step = mctx.RecurrentFnOutput(reward=reward, discount=discount, **evaluated(node))
            return _batch_of_one((step, node))

        root, states = self._node(state, obs, key_at(stream, SAMPLE)), state.spec.states
        node_of = None if states is None else put(jnp.full(states, NONE, jnp.int32), obs, ROOT)
        simulations = self._simulations(state.spec)
        tree = mctx.search(
            None,
            key_at(stream, ACT),
            root=_batch_of_one(mctx.RootFnOutput(embedding=root, **evaluated(root))),
            recurrent_fn=expand,
            root_action_selection_fn=self._select,
            interior_action_selection_fn=self._select,
            num_simulations=simulations,
            extra_data=_batch_of_one(Explored(node_of, jnp.zeros(simulations + 1, bool))),
            loop_fn=_until_exhausted,
        )
        return _only(tree)

    def _node(self, state: DecisionState, obs: Array, key: Array) -> Node:
        """Sample every action at `obs`. All meet the same random numbers, so none wins by luck."""
        spec, sample = state.spec, jax.vmap(self.model.sample, (None, None, None, 0))
        keys = jax.random.split(key, self._particles(spec))

        def value(obs: Array) -> Array:
            return jnp.max(self.agent.predict(state.critic, obs)).astype(float)

        def outcomes(action: Array, estimate: Array) -> tuple[Array, ...]:
            then = sample(state.model, obs, action, keys)
            covered = self.model.covers(state.model, obs, action)
            reward = jnp.where(covered, then.reward.mean(), estimate)
            discount = jnp.where(covered, then.discount, 0)
            # What follows a terminal step may be anything, so it is replaced.
            after = jax.vmap(jnp.where, (0, None, 0))(
                discount == 0, obs, then.obs.astype(obs.dtype)
            )
            return reward, after, discount, _chances(after, discount), jax.vmap(value)(after)

        estimates = jnp.broadcast_to(self.agent.predict(state.critic, obs), spec.actions)
        return Node(obs, *jax.vmap(outcomes)(jnp.arange(spec.actions, dtype=jnp.int32), estimates))

    def _select(self, key: Array, tree: Any, index: Array, depth: Any = None) -> Array:
        """The edge to follow: an action by UCT, and then its outcome that is most overdue."""
        node, is_open = row(tree.embeddings, index), _open_edges(tree, index)
        visits = row(tree.children_visits, index).reshape(is_open.shape)
        means = row(tree.children_values, index).reshape(is_open.shape)
        q, tries = node.q(jnp.where(visits > 0, means, node.leaf_value)), visits.sum(1)
        q = (q - q.min()) / jnp.maximum(jnp.ptp(q), jnp.finfo(q.dtype).tiny)
        bound = q + self.exploration * jnp.sqrt(jnp.log1p(tries.sum()) / (1 + tries))
        action = pick(uniform(key), greedy(jnp.where(is_open.any(1), bound, -jnp.inf)))
        overdue = row(jnp.where(is_open, node.chance / (1 + visits), -1), action)
        return action * len(overdue) + overdue.argmax().astype(jnp.int32)


def _chances(next_obs: Array, discount: Array) -> Array:
    """The share of K samples that have each one's outcome. Only the first of equals has any."""
    flat = next_obs.reshape(len(discount), -1)
    same = (flat == flat[:, None]).all(-1) & (discount == discount[:, None])
    same |= jnp.eye(len(same), dtype=bool)  # A NaN must show, and it equals nothing.
    return jnp.where(jnp.tril(same, -1).any(1), 0, same.mean(1, dtype=float))


def _successors(tree: Any, index: Array) -> Array:
    """The node that each edge of a node leads to, or NONE. [A, K]."""
    node, node_of = row(tree.embeddings, index), tree.extra_data.node_of
    if node_of is None:
        return row(tree.children_index, index).reshape(node.chance.shape)
    return take(node_of, node.next_obs)


def _open_edges(tree: Any, index: Array) -> Array:
    """Whether each edge of a node may lead to a state that has no node yet. [A, K]."""
    node = row(tree.embeddings, index)
    child = row(tree.children_index, index).reshape(node.chance.shape)
    spent = take(tree.extra_data.exhausted, jnp.maximum(child, ROOT))
    unseen = jnp.where(child == NONE, _successors(tree, index) == NONE, ~spent)
    return unseen & (node.chance * node.discount > 0)


def _until_exhausted(first: int, stop: int, simulate: Callable[..., Any], start: Any) -> Any:
    """mctx's loop over simulations, which here keeps `Explored` and stops when all is found."""

    def more(carry: Any) -> Array:
        i, (_, tree) = carry
        return (i < stop) & ~tree.extra_data.exhausted[0, ROOT]

    def advance(carry: Any) -> Any:
        i, (key, tree) = carry[0], simulate(*carry)
        explored = _explored(_only(tree), i + 1)  # Simulation i makes node i + 1.
        return i + 1, (key, tree.replace(extra_data=_batch_of_one(explored)))

    return lax.while_loop(more, advance, (jnp.int32(first), start))[1]


def _explored(tree: Any, new: Array) -> Explored:
    """`tree.extra_data`, brought up to date with a new node."""
    node_of, exhausted = tree.extra_data
    if node_of is not None:
        obs = take(tree.embeddings.obs, new)
        known = take(node_of, obs)
        node_of = put(node_of, obs, jnp.where(known == NONE, new, known))
        # Other paths can close a node's last edges. The simulation that finds so repeats a state.
        exhausted = put(exhausted, new, known != NONE)

    def climb(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, exhausted = carry
        now = tree.replace(extra_data=Explored(node_of, exhausted))
        done = take(exhausted, index) | ~_open_edges(now, index).any()
        return jnp.where(done, take(tree.parents, index), NONE), put(exhausted, index, done)

    return Explored(node_of, lax.while_loop(lambda c: c[0] != NONE, climb, (new, exhausted))[1])


def _backed_up(tree: Any, horizon: Any) -> Array:
    """q(root, ·) after `horizon` Bellman backups of every node, or fewer if nothing changes."""
    nodes = tree.embeddings
    after = jax.vmap(_successors, (None, 0))(tree, jnp.arange(len(nodes.obs), dtype=jnp.int32))

    def back_up(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        t, q, _ = carry
        inner = take(q.max(1), jnp.maximum(after, ROOT))
        new = nodes.q(jnp.where(after == NONE, nodes.leaf_value, inner))
        return t + 1, new, (new != q).any()

    first = jnp.int32(1), nodes.q(nodes.leaf_value), jnp.bool_(True)
    return lax.while_loop(lambda c: (c[0] < horizon) & c[2], back_up, first)[1][ROOT]


def _batch_of_one(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x[None], tree)


def _only(batch: Tree) -> Tree:
    return jax.tree.map(lambda x: x[0], batch)
