"""One run of a sweep, repeated to the bit.

Rounding depends on how runs lie side by side, and it can flip a greedy choice. So a result notes
how each kind of block was executed, and a run is repeated in such a block, filled with its copies.
"""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from tdl import fuse
from tdl.core import Record
from tdl.loop import Horizon
from tdl.loop.ranges import HIGHEST
from tdl.sweeps import engines, grid, states, upgrade
from tdl.sweeps.design import Design
from tdl.sweeps.jobs import Job
from tdl.sweeps.paths import Setup
from tdl.sweeps.reduce import Reduction
from tdl.sweeps.request import check_devices
from tdl.sweeps.variants import variants
from tdl.sweeps.work import Work

if TYPE_CHECKING:
    import xarray as xr


def describe(work: Work, job: Job, engine: engines.Engine, block: Sequence[int]) -> str:
    """All that a block's rounding depends on, as JSON."""
    leaves = jax.tree.leaves(job)
    varies = [[i for i, x in enumerate(leaves) if x.shape[axis] > 1] for axis in range(work.rank)]
    return json.dumps(
        {
            "kind": _kind(work),
            "measures": {name: m.source for name, m in work.measures if isinstance(m.source, str)},
            "engine": engine.name,
            "platform": engine.device.platform,
            "layout": getattr(engine, "layout", None),
            "block": list(map(int, block)),
            "varies": varies,
        }
    )


def final_state(setup: Setup, seed: int, cell: "xr.Dataset") -> np.ndarray:
    """The bytes of a run's last state. Raises unless the run gives the cell's measures again."""
    given = json.loads(cell.attrs["configuration"])
    horizon = Horizon(given["episodes"], given["steps"], given["every"])
    horizon = upgrade.in_format(horizon, upgrade.version_of(cell))
    reduction, nearest = Reduction.of(given["reduce"]), None
    (variant,) = variants(Design(setup, []))
    for how in _executions(cell):
        try:
            work = Work(variant, np.array([seed]), horizon, how["measures"], True)
        except ValueError:
            continue  # Another of the sweep's agents had these measures.
        if how.get("kind", _kind(work)) != _kind(work):
            continue
        for run in _copies(work, how):
            state = states.pack(run.pop(states.STATE), 0)
            pairs = [] if reduction.seed else list(_beside(work, run, cell, reduction))
            if all(np.array_equal(x, y, equal_nan=True) for x, y in pairs):
                return state
            if all(np.allclose(x, y, rtol=1e-4, atol=1e-6, equal_nan=True) for x, y in pairs):
                nearest = state  # Another kind of processor rounds otherwise, but took this course.
    if nearest is None:
        raise ValueError(
            "repeated, this run does not give the cell's measures: give the sweep's own agent and "
            "environment. On another kind of processor rounding can change a run, so there it "
            "takes keep_state=True"
        )
    return nearest


def _kind(work: Work) -> int:
    """A number that tells apart the variants whose inputs differ in their names or shapes."""
    loop = work.example.loop
    leaves = jax.tree.leaves_with_path((loop.agent, loop.env, loop.truth))
    return zlib.crc32(repr([(jax.tree_util.keystr(path), x.shape) for path, x in leaves]).encode())


def _executions(cell: "xr.Dataset") -> Iterator[dict[str, Any]]:
    """The ways in which the cell may have been computed. Format 1 noted only the engine."""
    yield from json.loads(cell.attrs.get("execution", "[]"))
    if upgrade.version_of(cell) == 1:
        for engine in cell.attrs["engine"].split(", "):
            yield {"measures": None, "engine": engine, "block": [1], "varies": [[]]}


def _copies(work: Work, how: dict[str, Any]) -> Iterator[Record]:
    """The results of each copy of a run, in a block like the one described."""
    device, rank = check_devices(None)[0], len(how["block"])
    kind, _ = engines.select(
        "xla" if how["engine"] == "xla" else "auto", work.program, device, by_size=False
    )
    engine, block = kind(work.program, rank, device), how["block"]
    if isinstance(engine, engines.Fused):
        block = [min(n, 2) for n in block]  # A kernel's code is the same for any larger grid.
        if how.get("layout") and how["platform"] == device.platform:
            engine.layout = fuse.Layout._make(how["layout"])
    leaves, structure = jax.tree.flatten(grid.cell(work.job((slice(1),), (1,)), (0,)))

    def widened(i: int, x: np.ndarray) -> np.ndarray:
        sizes = [n if i in varied else 1 for n, varied in zip(block, how["varies"], strict=True)]
        return np.broadcast_to(x, (*sizes, *x.shape))

    results = engine.run(
        jax.tree.unflatten(structure, map(widened, range(len(leaves)), leaves)), lambda _: None
    )
    del results[HIGHEST]
    for index in np.ndindex(grid.extent(results, rank)):
        yield grid.cell(results, index)


def _beside(
    work: Work, run: Record, cell: "xr.Dataset", reduction: Reduction
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each of a run's measures that the cell has whole, with the cell's."""
    for name, x in reduction.apply(
        grid.lift(dict(run), 1), (1,), work.variables, work.horizon
    ).items():
        if name in cell and cell[name].size == x.size:
            # Which infinity marks a divergence is the user's to declare.
            yield _unsigned_infinities(x), _unsigned_infinities(cell[name].values)


def _unsigned_infinities(x: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(x), np.inf, x).ravel()
