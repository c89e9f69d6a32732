"""Tables hold what was put in them."""

import csv
import html
import re

import numpy as np
import pytest
import xarray as xr
from markdown_it import MarkdownIt

from tdl import analysis
from tests.synthetic import comparison, sweep_result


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


def summary_of(agents, ends):
    variables = zip(("estimate", "low", "high"), np.transpose(ends), strict=True)
    return xr.Dataset({name: ("agent", x) for name, x in variables}, {"agent": agents})


def rendered(markdown):
    """The HTML within each cell of each row."""
    page = MarkdownIt().enable(["table", "strikethrough"]).render(markdown)
    return [re.findall("<t[hd]>(.*)</t[hd]>", row) for row in page.split("<tr>")[1:]]


def test_tasks_go_across_and_agents_down():
    best = analysis.best(comparison(True), "rms_error")
    header, *body = rendered(analysis.to_markdown(best, digits=6))
    assert (header, [row[0] for row in body]) == (["agent", "easy", "hard"], ["td", "n-step"])
    shown = [float(x) for x in re.findall(r"[\d.]+", body[1][2])]
    cell = best.sel(agent="n-step", env="hard")
    assert shown == pytest.approx(np.array([cell.estimate, cell.low, cell.high]), 1e-5)
    header, td, _ = rendered(analysis.to_markdown(best.sel(env="hard")))
    assert dict(zip(header[:4], td, strict=False)) == {
        "agent": "td",
        "alpha": "0.4",
        "lam": "0.5",
        "n": "",
    }


@pytest.mark.parametrize(
    "label", ["a|b", "*a* _b_ a_b", "<b>x</b> &amp;", "[a](b) ![c](d)", "`a` ~~b~~ $c$", "a\\|b\\"]
)
def test_labels_stay_text_in_markdown(label):
    _, (shown, cell) = rendered(analysis.to_markdown(summary_of([label], [[1, 0.5, 1234.5]])))
    assert (shown, cell) == (html.escape(label), "1.00 (0.500, 1234)")


def test_labels_stay_text_in_latex():
    agents = ["TD(λ) & 5% a_b", "[1]\n\\x{$}", "<~^#>"]
    summary = summary_of(agents, [[-1, -np.inf, 2e-7], [np.inf] * 3, [1e9, 0, 100]])
    assert analysis.to_latex(summary.assign(diverged=("agent", [0, 2, 0]))).splitlines()[4:7] == [
        r"TD($\lambda$) \& 5\% a\_b & $-1.00$ ($-\infty$, $2.00 \times 10^{-7}$) \\",
        r"{[}1{]} \textbackslash{}x\{\$\} & $\infty$, 2 diverged \\",
        r"\textless{}\textasciitilde{}\textasciicircum{}\#\textgreater{} & "
        r"$1.00 \times 10^{9}$ ($0.00$, $100$) \\",
    ]
