"""A save that fails or is killed leaves one whole state."""

import contextlib
import os
import resource
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest

import tdl

OLD, NEW, NEXT = ({"w": np.random.default_rng(seed).random(20_000)} for seed in range(3))


def holds(path, *states):
    w = tdl.restore(path, OLD)["w"]
    return any(np.array_equal(w, state["w"]) for state in states)


@contextlib.contextmanager
def full_disk():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_keeps_the_old_state_and_blocks_no_retry(tmp_path):
    path = tmp_path / "state"
    with pytest.raises((OSError, ValueError), match="too large"), full_disk():
        tdl.save(path, OLD)
    assert not os.listdir(tmp_path)
    tdl.save(path, OLD)
    with pytest.raises((OSError, ValueError), match="too large"), full_disk():
        tdl.save(path, NEW, overwrite=True)
    assert holds(path, OLD)
    assert os.listdir(tmp_path) == ["state"]


def test_a_kill_at_any_rename_leaves_a_state_that_restores_and_can_be_replaced(tmp_path):
    """A copy of the folder is what a kill at that moment would have left."""
    live, copies, rename = tmp_path / "live", [], os.rename

    def copy():
        copies.append(shutil.copytree(live, tmp_path / str(len(copies))))

    def watched(*paths, **options):
        copy()
        rename(*paths, **options)
        copy()

    tdl.save(live / "state", OLD)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "rename", watched)
        tdl.save(live / "state", NEW, overwrite=True)
    assert holds(live / "state", NEW)
    assert os.listdir(live) == ["state"]
    assert not all((folder / "state").exists() for folder in copies)
    for folder in copies:
        assert holds(folder / "state", OLD, NEW)
        with pytest.raises(FileExistsError):
            tdl.save(folder / "state", NEXT)
        tdl.save(folder / "state", NEXT, overwrite=True)
        assert holds(folder / "state", NEXT)


def test_a_rename_that_fails_puts_the_old_state_back(tmp_path, monkeypatch):
    path, rename = tmp_path / "state", os.rename

    def failing(source, target, **options):
        if os.path.basename(source) == "new":
            raise OSError("no space")
        rename(source, target, **options)

    tdl.save(path, OLD)
    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(OSError, match="no space"):
        tdl.save(path, NEW, overwrite=True)
    assert holds(path, OLD)
    assert os.listdir(tmp_path) == ["state"]


JOB = """
import sys, jax, numpy as np, tdl
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
for number in range(2):
    tdl.save(sys.argv[3], {"w": np.full(3, number)}, overwrite=True)
    assert (tdl.restore(sys.argv[3], {"w": np.zeros(3, int)})["w"] == number).all()
"""


@pytest.mark.slow
def test_the_processes_of_a_job_save_one_state_together(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    commands = [[sys.executable, "-c", JOB, address, rank, tmp_path / "state"] for rank in "01"]
    processes = list(map(subprocess.Popen, commands))
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    assert os.listdir(tmp_path) == ["state"]
