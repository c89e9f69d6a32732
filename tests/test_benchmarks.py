"""The benchmarks' check that both sides did the same work, and the pages that they write."""

import numpy as np

from benchmarks import pages
from benchmarks.agreement import agreement


def test_an_error_in_one_setting_of_many_is_found():
    x, y = np.random.default_rng(0).normal(size=(2, 16, 8, 32))
    x[:, 0], y[:, 0] = np.nan, np.inf
    assert agreement(x, x, True) == "equal"
    assert agreement(x, y, False) == "in distribution"
    y[:, 3, 4] += 5
    assert agreement(x, y, False).startswith("DIFFERENT in 1 settings, such as number 100")
    assert agreement(x[:4], y[:4], False) == "too few seeds"


def test_a_new_row_replaces_its_own_and_moves_the_headline(tmp_path):
    def row(name, warm):
        return [name, "1", "usual", warm, "", "1 / 1", "", "", "equal"]

    (tmp_path / "benchmarks.md").touch()
    (tmp_path / "performance.md").write_text("Before\n\n| Interface |\n|---|\n\nAfter\n")
    for name in ("walk", "dyna", "car", "net"):
        pages.write("jax 1, cpu", row(f"jit/{name}", "1 / 2"), tmp_path)
    pages.write("jax 2, cpu", row("jit/net", "1 / 7"), tmp_path)
    pages.write("jax 1, cpu", row("jit/net", "0.5 / 16"), tmp_path)
    setups = pages.read((tmp_path / "benchmarks.md").read_text(encoding="utf-8"))
    assert [rows["jit/net"][3] for rows in setups.values()] == ["0.5 / 16", "1 / 7"]
    page = (tmp_path / "performance.md").read_text(encoding="utf-8")
    assert "| `vmap` of `tdl.jit`, smaller | 4.0× |  |" in page
    assert page.startswith("Before\n\n| Interface | jax 1 | jax 2 |")
    assert page.endswith("|\n\nAfter\n")
