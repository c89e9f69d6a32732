"""Time PPO through `tdl.jit` beside RLtools' C++ on one core, and print a Markdown table.

    python -m benchmarks.peers.ppo

The peer is no dependency of tdl. It needs g++, OpenBLAS, and the headers from

    pip install --no-deps rltools==2.2.1

`CXXFLAGS` can say where OpenBLAS is. Check that it has chosen its kernels for this CPU, with
`OPENBLAS_VERBOSE=2`, and otherwise set `OPENBLAS_CORETYPE`.
"""

import importlib.metadata
import os
import shlex
import subprocess
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import tdl
from benchmarks.minibatch import ppo

SEEDS = 16
FLAGS = "-std=c++17 -O3 -march=native -ffast-math -DRL_TOOLS_BACKEND_ENABLE_OPENBLAS"


def build(program, package):
    headers = package.locate_file("rltools/external/rl_tools/include")
    flags = shlex.split(f"{FLAGS} {os.environ.get('CXXFLAGS', '')}")
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["g++", *flags, "-I", headers, source, "-o", program, "-lopenblas"], check=True)


def by_peer(program, seed):
    alone = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output([program, str(seed)], env=alone, text=True)
    return [float(x) for x in output.split()[-2:]]


def by_tdl(train, seed):
    began = time.process_time()
    reward = float(train(seed, 0.9, 1e-3))
    return time.process_time() - began, reward


def main():
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    package, train = importlib.metadata.distribution("rltools"), tdl.jit(ppo, engine="fused")
    by_tdl(train, 0)
    with tempfile.TemporaryDirectory() as folder:
        build(program := Path(folder, "ppo"), package)
        # They take turns, so that both meet the same changes in the machine's speed.
        runs = np.array([(by_tdl(train, s), by_peer(program, s)) for s in range(SEEDS)])
    (ours, theirs), (mine, other) = runs[..., 0].min(0), np.median(runs[..., 1], 0)
    print(f"jax {jax.__version__}, rltools {package.version}, one core\n")
    print("| tdl, s | C++, s | Ratio | Median of the seeds' mean rewards |\n|--:|--:|--:|--:|")
    print(f"| {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f}× | {mine:.2f} / {other:.2f} |")


if __name__ == "__main__":
    main()
