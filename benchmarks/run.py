"""Time tdl beside its baselines, and print a Markdown table.

    python -m benchmarks.run [--write] [PATTERN]

runs the cases whose names match the regular expression, and with `--write` puts their rows in the
manual. Each contender has a new process and an empty kernel cache. Cold is its first call, with all
imports but JAX's. Warm is its best later one. A baseline and all that are compared with it take
turns at those calls, so that they meet the same changes in the machine's speed.
"""

import argparse
import collections
import compileall
import contextlib
import math
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
from multiprocessing.managers import BaseManager
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Parent and child share a GPU.

import jax
import numpy as np

import tdl
from benchmarks import pages
from benchmarks.agreement import agreement
from benchmarks.cases import CASES, SHARED

WARM_SECONDS, TURNS, MOST_REPEATS = 0.8, 4, 250
QUICK_SECONDS = 6
LEAST_SEEDS = 16
"""For a comparison in distribution, if the case itself is quick enough to repeat."""


class Timer:
    """One contender. It is made in a process of its own, which it keeps between its turns."""

    def __init__(self, name, contender, cache):
        os.environ["TDL_CACHE_DIR"] = cache
        jax.block_until_ready(jax.device_put(0))  # Start the backend, which both need.
        self.case = CASES[name]
        self.warm, self.spent = [math.inf] * self.case.calls, 0
        began = time.perf_counter()
        self.go = getattr(self.case, contender)()
        self.call(0)
        self.cold = time.perf_counter() - began

    def call(self, first):
        return self.go(list(range(first, first + self.case.seeds)))

    def take_turn(self):
        if self.spent > 2 * WARM_SECONDS:
            return
        for call in range(self.case.calls):
            times = []
            while sum(times) < WARM_SECONDS / TURNS / self.case.calls and len(times) < MOST_REPEATS:
                self.finish, began = None, time.perf_counter()  # Free the last result first.
                self.finish = self.call(call)
                times.append(time.perf_counter() - began)
            self.warm[call], self.spent = min(self.warm[call], *times), self.spent + sum(times)

    def figures(self):
        usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        peak, engine = max(x.ru_maxrss for x in usage), getattr(self.go, "engine", "")
        return {"cold": self.cold, "warm": np.mean(self.warm), "MB": peak / 1024, "engine": engine}

    def scores(self):
        case, rows = self.case, [self.finish()]
        if max(self.warm) < QUICK_SECONDS and (case.seeds > 1 or not case.same_numbers):
            firsts = range(case.calls * case.seeds, LEAST_SEEDS + case.calls - 1, case.seeds)
            rows += [self.call(first)() for first in firsts]
        return np.concatenate(rows)


class Child(BaseManager):
    pass


Child.register("Timer", Timer)


def side_by_side(contenders, scored):
    """For each pair of a case's name and its side, the figures from a new process."""
    with contextlib.ExitStack() as stack:
        timers = {}
        for contender in contenders:
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            child = stack.enter_context(Child(ctx=multiprocessing.get_context("spawn")))
            timers[contender] = child.Timer(*contender, cache)
        for timer in TURNS * list(timers.values()):
            timer.take_turn()
        return {x: t.figures() | {"scores": scored and t.scores()} for x, t in timers.items()}


def best(baseline, names):
    """XLA's speed can differ threefold between processes, so quick cases get three or five."""
    contenders = [(baseline, "baseline"), *((name, "ours") for name in names)]
    tries = [first := side_by_side(contenders, scored=True)]
    if baseline.startswith("main") or max(x["cold"] for x in first.values()) < QUICK_SECONDS:
        tries += [side_by_side(contenders, scored=False) for _ in range(2)]
    if re.fullmatch("main/.*/small", baseline):
        tries += [side_by_side(contenders[:1], scored=False) for _ in range(2)]
    for contender, figures in first.items():
        for kind in ("warm", "cold"):
            figures[kind] = min(x[contender][kind] for x in tries if contender in x)
    return first.values()


def row(name, ours, theirs):
    case = CASES[name]
    cells = [name, f"{case.seeds * case.settings:,}", case.against]
    for kind in ("warm", "cold"):
        cells += [f"{ours[kind]:.3g} / {theirs[kind]:.3g}", f"{theirs[kind] / ours[kind]:.1f}×"]
    note = " (on XLA)" if ours["engine"] == "xla" and "xla/" not in name else ""
    verdict = agreement(ours["scores"], theirs["scores"], case.same_numbers) + note
    return [*cells, f"{ours['MB']:.0f} / {theirs['MB']:.0f}", verdict]


def main(pattern, write):
    compileall.compile_dir(Path(tdl.__file__).parent, quiet=1)  # As pip does on installing it.
    setup = f"jax {jax.__version__}, {jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    print(setup, pages.HEAD, sep="\n\n")
    by_baseline, differ = collections.defaultdict(list), False
    for name in filter(re.compile(pattern).search, CASES):
        by_baseline[SHARED.get(name, name)].append(name)
    for baseline, names in by_baseline.items():
        theirs, *others = best(baseline, names)
        for name, ours in zip(names, others, strict=True):
            print(pages.line(cells := row(name, ours, theirs)), flush=True)
            differ |= "DIFFERENT" in cells[-1]
            if write:
                pages.write(setup, cells)
    return differ


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--write", action="store_true")
    sys.exit(main(**vars(parser.parse_args())))
