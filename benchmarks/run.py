"""Time tdl beside its baselines, and print a Markdown table.

    python -m benchmarks.run [--write] [PATTERN]

runs the cases whose names match the regular expression, and with `--write` puts their rows in the
manual. Each contender has a new process and an empty kernel cache. Cold is its first call, with all
imports but JAX's. Warm is its best later one.
"""

import argparse
import compileall
import functools
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Parent and child share a GPU.

import jax
import numpy as np

import tdl
from benchmarks import pages
from benchmarks.agreement import agreement
from benchmarks.cases import CASES, SHARED

WARM_SECONDS, MOST_REPEATS = 1, 1000
QUICK_SECONDS = 6
LEAST_SEEDS = 16
"""For a comparison in distribution, if the case itself is quick enough to repeat."""


def measure(case, contender, scores_path):
    jax.block_until_ready(jax.device_put(0))  # Start the backend, which both need.
    clock = time.process_time if os.environ.get("CPU_TIME") else time.perf_counter
    seeds, began = list(range(case.seeds)), clock()
    go = getattr(case, contender)()
    go(seeds)
    cold, warm = clock() - began, []
    for call in range(case.calls):
        times = []
        while sum(times) < WARM_SECONDS / case.calls and len(times) < MOST_REPEATS:
            scores, began = None, clock()
            scores = go([s + call for s in seeds])
            times.append(clock() - began)
        warm.append(min(times))
    warm = np.mean(warm)
    peak = max(
        resource.getrusage(who).ru_maxrss
        for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    )
    rows = [scores()]
    if warm < QUICK_SECONDS and (case.seeds > 1 or not case.same_numbers):
        firsts = range(case.calls * case.seeds, LEAST_SEEDS + case.calls - 1, case.seeds)
        rows += [go([s + first for s in seeds])() for first in firsts]
    np.save(scores_path, np.concatenate(rows))
    return {"cold": cold, "warm": warm, "MB": peak / 1024, "engine": getattr(go, "engine", "")}


def in_new_process(name, contender):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scores.npy")
        command = [sys.executable, "-m", "benchmarks.run", name, "--child", contender, path]
        done = subprocess.run(
            command, env=os.environ | {"TDL_CACHE_DIR": folder}, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{name}, {contender}: {done.stderr}")
        return json.loads(done.stdout), np.load(path)


@functools.cache
def best(name, contender):
    """XLA's speed can differ threefold between processes, so quick cases get three or five."""
    tries = [in_new_process(name, contender)]
    if name.startswith(("main", "function")) or tries[0][0]["cold"] < QUICK_SECONDS:
        more = 4 if contender == "baseline" and re.fullmatch("main/.*/small", name) else 2
        tries += [in_new_process(name, contender) for _ in range(more)]
    figures, scores = tries[0]
    return figures | {kind: min(x[kind] for x, _ in tries) for kind in ("warm", "cold")}, scores


def row(name):
    case = CASES[name]
    (theirs, y), (ours, x) = best(SHARED.get(name, name), "baseline"), best(name, "ours")
    cells = [name, f"{case.seeds * case.settings:,}", case.against]
    for kind in ("warm", "cold"):
        cells += [f"{ours[kind]:.3g} / {theirs[kind]:.3g}", f"{theirs[kind] / ours[kind]:.1f}×"]
    note = " (on XLA)" if ours["engine"] == "xla" and "xla/" not in name else ""
    verdict = agreement(x, y, case.same_numbers) + note
    return [*cells, f"{ours['MB']:.0f} / {theirs['MB']:.0f}", verdict]


def main(pattern, write):
    compileall.compile_dir(Path(tdl.__file__).parent, quiet=1)  # As pip does on installing it.
    setup = f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(setup, pages.HEAD, sep="\n\n")
    differ = False
    for name in filter(re.compile(pattern).search, CASES):
        print(pages.line(cells := row(name)), flush=True)
        differ |= "DIFFERENT" in cells[-1]
        if write:
            pages.write(setup, cells)
    return differ


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(CASES[options.pattern], *options.child)))
    else:
        sys.exit(main(options.pattern, options.write))
