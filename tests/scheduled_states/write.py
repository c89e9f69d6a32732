"""Wrote the states in this folder under release 0.2.0, whose states have no residuals."""

from pathlib import Path

import numpy as np

import tdl

FOLDER = Path(__file__).parent
ALPHA = tdl.schedules.Harmonic(start=0.5, steps=10)
AGENT = tdl.ActorCritic(alpha=ALPHA, critic_alpha=ALPHA)
ENV = tdl.envs.RandomMDP(states=4)

if __name__ == "__main__":
    assert tdl.__version__ == "0.2.0"
    result = tdl.sweep(AGENT, ENV, seeds=1, steps=30, keep_state=True)
    state = tdl.trained(AGENT, ENV, result.sel(seed=0)).state
    tdl.save(FOLDER / "saved", state)
    np.savez(
        FOLDER / "kept.npz",
        row=result.final_state.values[0],
        actor=state.actor.w,
        critic=state.critic.w,
        z=state.critic.z,
    )
