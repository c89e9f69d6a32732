"""Whether the code now running is the code that made a stored variant.

A variant begins with the fingerprint in its record. Another takes over only once it has given the
stored results.
"""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from tdl.sweeps.execute.blocks import Block, blocks
from tdl.sweeps.execute.plan import Plan
from tdl.sweeps.execute.runner import Runner
from tdl.sweeps.programs import states
from tdl.sweeps.programs.variables import Arrays
from tdl.sweeps.store import fingerprint
from tdl.sweeps.store.chunk_files import ChunkFiles

SAMPLE = 4
"""The chunks of each variant that are computed again, when the user vouches for the code."""


class Different(Exception):
    """Says why a stored variant is of another experiment."""


def check(
    record: Mapping[str, Any], plan: Plan, files: ChunkFiles, runner: Runner, *, same_code: bool
) -> dict[str, Any] | None:
    """Raise `Different`, or return the change of code to add to the files, if there is one."""
    last, now = [record, *files.code_changes()][-1], fingerprint.of(plan.program)
    same_program = last["program"] == now["program"]
    unchanged = same_program and fingerprint.same_inputs(last, now)
    # A class may have been renamed. If it is another class, its program tells.
    if text := fingerprint.difference(
        last["settings"], now["settings"], classes=not (unchanged or same_code)
    ):
        raise Different(text)
    if unchanged and not plan.program.jitted.identity.calls_python:
        return None
    upgrade = fingerprint.difference(last["versions"], now["versions"])
    if not (same_program or upgrade or same_code):
        what = "the agent, the environment" if plan.program.experiment.horizon else "the function"
        raise Different(
            f"the code of {what} or a measure has changed (if you know that its results have not, "
            "pass same_code=True)"
        )
    every = blocks([range(n) for n in plan.program.shape], plan.block)
    stored = [block for block in every if files.read(block)]
    # Other libraries trace the same code in other ways, and other machines round the host's work
    # otherwise. Either could hide any edit, however rare.
    cause = upgrade or "what the host computes is not as it was"
    chosen = _spread(stored) if same_code or unchanged else stored
    if len(chosen) > SAMPLE and runner.progress.wanted in (None, True):
        print(
            f"sweep: {cause}, so {_runs(chosen):,} stored runs are checked by running them "
            "again. If your code is as it was, same_code=True checks only a sample",
            file=sys.stderr,
        )
    with contextlib.closing(runner.chunks(plan._replace(files=None), iter(chosen))) as chunks:
        for block, new in chunks:
            old = files.read(block)
            if not (old and _agree(plan, old.arrays, new.arrays, 0.001 * same_code)):
                why = f"and {upgrade}" if upgrade else "so the code has changed"
                raise Different(f"a finished chunk now comes out otherwise, {why}")
    if unchanged:
        return None
    reason = "same_code=True" if same_code else "upgrade" if upgrade else "inputs"
    return now | {"check": {"reason": reason, "runs": _runs(chosen), "of": _runs(stored)}}


def _spread(stored: list[Block]) -> list[Block]:
    places = np.linspace(0, len(stored) - 1, min(SAMPLE, len(stored)))
    return [stored[round(i)] for i in places]


def _runs(chosen: list[Block]) -> int:
    return sum(block.runs for block in chosen)


def _agree(plan: Plan, old: Arrays, new: Arrays, forgiven: float) -> bool:
    """Whether two chunks agree to rounding, but for a share of their numbers.

    A run on the edge of diverging magnifies rounding, so one may differ although the code does not.
    """
    for name, y in new.items():
        if name not in old or old[name].ndim != y.ndim:
            return False
        x, rank = old[name], plan.program.rank
        if name == states.STATE:
            pairs = _differing_states(plan, x, y)
        else:
            # What result.nc holds is padded to the longest of any variant.
            x = x[(slice(None),) * rank + tuple(map(slice, y.shape[rank:]))]
            if x.shape[rank:] != y.shape[rank:]:
                return False
            pairs = [(x, y)]
        close = (np.isclose(x, y, rtol=1e-4, atol=1e-6, equal_nan=True) for x, y in pairs)
        if any((~flags).mean() > forgiven for flags in close):
            return False
    return True


def _differing_states(plan: Plan, old: np.ndarray, new: np.ndarray) -> list[tuple[Any, Any]]:
    """The numbers of each pair of kept states whose bytes differ."""
    jitted: Any = plan.program.jitted
    like, width = jitted.carry.learner, max(old.shape[-1], new.shape[-1])

    def numbers(row: np.ndarray) -> np.ndarray:
        leaves = jax.tree.leaves(states.plain(states.unpack(row, like)))
        return np.concatenate([np.ravel(x).astype(float) for x in leaves])

    padded = (np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) for x in (old, new))
    old, new = np.broadcast_arrays(*padded)
    differ = (old != new).any(-1)
    return [(numbers(x), numbers(y)) for x, y in zip(old[differ], new[differ], strict=True)]
