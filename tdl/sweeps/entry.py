"""Many runs, as one labelled dataset."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from tdl._jax import memo
from tdl.core import checks
from tdl.loop import Horizon
from tdl.loop.measures import Wanted as WantedMeasures
from tdl.sweeps import engines, plan
from tdl.sweeps.axes import Axes
from tdl.sweeps.design import Agents, Design, Envs
from tdl.sweeps.frame import Frame
from tdl.sweeps.progress import Wanted
from tdl.sweeps.reduce import Reduction
from tdl.sweeps.request import Means, Request, check_devices, check_seeds, check_shard
from tdl.sweeps.results import Results
from tdl.sweeps.runner import Runner

if TYPE_CHECKING:
    import xarray as xr


@memo.one_call()
def sweep(
    agent: Agents,
    env: Envs,
    axes: Axes | Design | None = None,
    *,
    seeds: int | Sequence[int],
    episodes: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    measures: WantedMeasures = None,
    reduce: str | Sequence[str] | None = None,
    keep_state: bool = False,
    engine: str = "auto",
    progress: Wanted = None,
    out: str | os.PathLike | None = None,
    same_code: bool = False,
    shard: str | tuple[int, int] | None = None,
    checkpoint_seconds: float = 60,
    devices: Sequence[Any] | None = None,
    block_runs: int | None = None,
) -> "xr.Dataset":
    """Run every combination of settings on every seed.

    Args:
        agent: One agent, or several by name, which adds the dimension `agent`. If any comes
            as a pair (agent, axes), there is instead one dimension `setting` for them all.
        env: One task, or several by name, which adds the dimension `env`.
        axes: Values by the path of a setting, such as "lam", "policy.epsilon" or "env.gamma".
            A list of settings or a `random_search` is one dimension, alone or under a name.
            A dict names its values, and a function computes a setting from others: see `Tied`.
        seeds: How many seeds, from 0, or the seeds themselves.
        episodes, steps, every, measures: As for `tdl.run`.
        reduce: "seed", "time" or both: keep only the means over these.
        keep_state: Keep each run's final state, for `tdl.trained`.
        engine: "fused", "xla", or "auto" for the fused engine wherever it suits.
        progress: By default it shows after two seconds. True shows it at once and False never.
            A function is called with the runs done so far and their total.
        out: A directory that keeps what is finished. The same call resumes from it.
        same_code: Vouch that an edit changes none of the results in `out`. A sample of them is
            checked, and the result records it.
        shard: "I/N" or (I, N): compute only this share of the chunks in `out`.
        checkpoint_seconds: How often long runs are saved to `out`.
        devices: The local devices to use. By default it is every device of every host.
        block_runs: The most runs in a block, which is the unit that is computed and stored.

    Returns:
        A dataset over the axes, `seed`, and `episode` or `step`.
    """
    design = Design.of(agent, env, axes)
    if shard is not None and out is None:
        raise ValueError("shard= needs out=, the directory that the shards share")
    if not callable(progress):
        checks.one_of(None, True, False)("progress", progress)
    frame = Frame(
        design.dims, check_seeds(seeds), Horizon.of(episodes, steps, every), Reduction.of(reduce)
    )
    keep_state = bool(checks.flag("keep_state", keep_state))
    same_code = bool(checks.flag("same_code", same_code))
    request = Request(design, frame, measures, keep_state)
    means = Means(
        engine=checks.one_of(*engines.ENGINES)("engine", engine),
        devices=check_devices(devices),
        hosts=jax.process_count() if devices is None else 1,
        shard=(0, 1) if shard is None else check_shard(shard),
        block_runs=checks.optional(checks.count)("block_runs", block_runs),
        checkpoint_seconds=checks.non_negative("checkpoint_seconds", checkpoint_seconds),
    )
    works = request.checked_works(stored=out is not None)
    request = request.with_findings(works)
    if out is not None:
        from tdl.sweeps.stored import Stored

        return Stored(out, request, means, same_code=same_code).run(works, progress)
    parts = [
        plan.Part(
            work,
            plan.make(work, means, stored=False),
            (*work.variant.rows, range(len(frame.seeds))),
        )
        for work in works
    ]
    results = Results(request.frame)
    Runner(request, means, None).run(parts, results, progress)
    return results.dataset()
