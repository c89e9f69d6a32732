"""The manual's tables of timings. The page of full tables is also where they are kept."""

import re
import statistics
from pathlib import Path

from benchmarks.cases import CASES, MAIN

DOCS = Path(__file__).parents[1] / "docs"
INTRODUCTION = """# Benchmark tables

`python -m benchmarks.run --write` makes this page. [Performance](performance.md#method) explains
its columns and its cases. Each pair of figures is tdl's, and then the baseline's.
"""
HEAD = """| Case | Runs | Against | Warm, s | Ratio | Cold, s | Ratio | Peak MB | Results |
|---|--:|---|--:|--:|--:|--:|--:|---|"""
SECTIONS = {
    "The main workloads": "main",
    "Your own code": "jit|function|batch|rule",
    "Other sizes": "size",
    "Other agents": "family",
    "The XLA engine": "xla",
    "Single runs and other interfaces": "one|replay|returns|command",
}
HEADLINES = {
    "`tdl.sweep`, smaller": "main/{}/small",
    "`tdl.sweep`, larger": "main/{}/large",
    "`tdl.sweep_function`, smaller": "function/{}/small",
    "`tdl.sweep_function`, larger": "function/{}/large",
    "`vmap` of `tdl.jit`, smaller": "jit/{}",
    "One `tdl.run`": "one/{}/run",
    "One `tdl.run` under your `jit`": "one/{}/jitted run",
    "PPO on mini-batches, `vmap` of `tdl.jit`": "batch/PPO",
    "DQN on mini-batches, `vmap` of `tdl.jit`": "batch/DQN",
}


def line(cells):
    return f"| {' | '.join(cells)} |"


def read(page):
    """For each setup that the page has a heading for, its rows' cells by the name of the case."""
    _, *parts = re.split(r"^## (.*)$", page, flags=re.M)
    rows = ([x[2:-2].split(" | ") for x in text.splitlines()] for text in parts[1::2])
    return {
        setup: {cells[0]: cells for cells in table if cells[0] in CASES}
        for setup, table in zip(parts[::2], rows, strict=True)
    }


def tables(setups):
    parts = [INTRODUCTION]
    for setup, rows in setups.items():
        parts.append(f"## {setup}\n")
        for title, kinds in SECTIONS.items():
            names = [x for kind in kinds.split("|") for x in CASES if x.startswith(f"{kind}/")]
            if lines := [line(rows[name]) for name in names if name in rows]:
                parts.append("\n".join([f"### {title}\n", HEAD, *lines, ""]))
    return "\n".join(parts)


def headline(setups):
    """Geometric means of the warm ratios, wherever all four workloads have been timed."""

    def mean(rows, pattern):
        names = {pattern.format(workload) for workload in MAIN}
        if not names <= rows.keys():
            return ""
        times = (map(float, rows[name][3].split(" / ")) for name in names)
        return f"{statistics.geometric_mean(theirs / ours for ours, theirs in times):.1f}×"

    lines = [line(["Interface", *(x.partition(",")[0] for x in setups)])]
    lines.append("|---|" + "--:|" * len(setups))
    for title, pattern in HEADLINES.items():
        lines.append(line([title, *(mean(rows, pattern) for rows in setups.values())]))
    return "\n".join(lines)


def write(setup, cells, docs=DOCS):
    """Put one row among those of its setup, and bring the headline table up to date."""
    full, short = docs / "benchmarks.md", docs / "performance.md"
    setups = read(full.read_text(encoding="utf-8"))
    setups.setdefault(setup, {})[cells[0]] = cells
    full.write_text(tables(setups), encoding="utf-8")
    page = short.read_text(encoding="utf-8")
    page = re.sub(
        r"\| Interface \|.*?(?=\n\n)", lambda _: headline(setups), page, count=1, flags=re.S
    )
    short.write_text(page, encoding="utf-8")
