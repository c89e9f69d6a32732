"""Tables hold what was put in them."""

import csv

import numpy as np
import pytest

from tdl import analysis
from tests.synthetic import sweep_result


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))


@pytest.mark.parametrize(
    "label", ["007", "1e5", 'λ, "a"\nb', "=1+1", "-a", "+a", "@a", " =1", "\ta"]
)
def test_labels_stay_text(tmp_path, label):
    analysis.write_csv([{label: label, "x": np.float32(-0.1)}, {"y": np.inf}], tmp_path / "a.csv")
    text = label if label[0] in "01λ" else f"'{label}"
    assert read_csv(tmp_path / "a.csv") == [[text, "x", "y"], [text, -0.1, ""], ["", "", np.inf]]


def test_a_summary_has_a_row_for_each_setting(tmp_path):
    summary = analysis.summarize(sweep_result(), "rms_error")
    analysis.write_csv(summary, tmp_path / "a.csv")
    header, *rows = read_csv(tmp_path / "a.csv")
    assert header == ["lam", "alpha", "estimate", "low", "high", "runs", "diverged"]
    assert len(rows) == 15
    for lam, alpha, estimate, *_ in rows:
        assert summary.estimate.sel(lam=lam, alpha=alpha) == estimate
