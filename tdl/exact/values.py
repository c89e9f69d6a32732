"""The values of policies, the optimal values, and where a policy spends its time."""

from typing import Any

import numpy as np

from tdl.exact.chains import SMALL, distances
from tdl.exact.mdp import MDP, ROUNDING, Task, need_ends


def v_pi(task: Task, policy: Any = None) -> np.ndarray:
    """v_π = r_π + γ P_π v_π, of shape [states]."""
    mdp = MDP.of(task)
    return mdp.values(*mdp.under(policy))


def q_pi(task: Task, policy: Any = None) -> np.ndarray:
    """q_π(s, a) = r(s, a) + γ Σ p(s′ | s, a) v_π(s′), of shape [states, actions]."""
    mdp = MDP.of(task)
    return mdp.look_ahead(mdp.values(*mdp.under(policy)))


def v_star(task: Task) -> np.ndarray:
    """v_*(s) = max_a q_*(s, a), of shape [states]."""
    return q_star(task).max(1)


def q_star(task: Task) -> np.ndarray:
    """The optimal action values, of shape [states, actions], by policy iteration.

    An action gives way only to one that is strictly better. So with γ = 1 a tie never turns a
    policy that ends into one that loops, and a policy that does come to loop gains without bound.
    """
    mdp = MDP.of(task)
    states, actions = np.arange(len(mdp.start)), _first_actions(mdp)
    tried = set()
    while True:
        tried.add(actions.tobytes())
        ahead = q = mdp.look_ahead(mdp.values(*mdp.taking(actions)))
        # In a large task, sweeps carry an improvement further for less than a solve each.
        for _ in range(1 + len(states) // 50):
            best = ahead.argmax(1)
            top, current = ahead[states, best], ahead[states, actions]
            better = top - current > ROUNDING * abs(top).max()
            if not better.any():
                break
            actions = np.where(better, best, actions)
            ahead = mdp.look_ahead(np.where(better, top, current))
        if actions.tobytes() in tried:
            return q


def stationary_distribution(task: Task, policy: Any = None) -> np.ndarray:
    """The long-run share of time in each state, of shape [states]. γ plays no part.

    A new episode follows each end. If a run can be caught in one of several closed sets of states,
    this is the expectation over runs from the task's start.
    """
    mdp = MDP.of(task)
    return mdp.under(policy)[0].occupancy(mdp.start)


def _first_actions(mdp: MDP) -> np.ndarray:
    """A policy that has values and heads for a goal, for policy iteration to start from.

    The uniform policy will not do: against a wind it may take longer than float64 can count.
    """
    states, actions = mdp.rewards.shape
    if actions == 1 or (mdp.gamma < 1 and states <= SMALL):
        return mdp.rewards.argmax(1)
    possible = mdp.probabilities > 0
    choices, targets = np.flatnonzero(possible) // possible.shape[-1], mdp.successors[possible]
    if mdp.gamma < 1:
        idle, final = np.zeros_like(mdp.ends, bool), mdp.rewards == mdp.rewards.max()
        final = mdp.ends > 0 if mdp.rewards.max() <= 0 and mdp.ends.any() else final
    else:
        # Idle actions avoid all reward for good. That can beat ending, but would never look better
        # than a policy that ends, so they come first.
        free, final = mdp.rewards == 0, mdp.ends > 0
        edges, count = free.ravel()[choices], free.sum(1)
        paid = np.isfinite(distances(choices[edges], targets[edges], count == 0, count, actions))
        idle = free & ~(possible & paid[mdp.successors]).any(-1)
    steps = distances(choices, targets, (idle | final).any(1), actions=actions)
    if mdp.gamma == 1:
        need_ends(np.isfinite(steps))
    steps = steps.clip(max=states)
    after = steps[mdp.successors]
    closer = final | (possible & (after < steps[:, None, None])).any(-1)
    expected = (mdp.probabilities * (1 + after)).sum(-1)
    return np.where(idle, -1, np.where(closer, expected, np.inf)).argmin(1)
