"""Summaries as Markdown and LaTeX tables."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from tdl.analysis.tables import check_summary, plain, rows
from tdl.core import checks

COUNTS = ("runs", "diverged", "diverged_a", "diverged_b", "rejected", "on_edge")
GREEK = {
    **{"α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "varepsilon", "η": "eta"},
    **{"θ": "theta", "κ": "kappa", "λ": "lambda", "μ": "mu", "π": "pi", "ρ": "rho"},
    **{"σ": "sigma", "τ": "tau", "φ": "phi", "ω": "omega", "ζ": "zeta", "×": "times"},
}
LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*`'"}  # After \\ they are arguments, or else ligatures.
    | {c: f"$\\{name}$" for c, name in GREEK.items()}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def to_markdown(summary: xr.Dataset, *, columns: str | None = None, digits: int = 3) -> str:
    """A summary as a table, with each estimate followed by its interval.

    Args:
        columns: The dimension to lay out across. By default `env` or `rival`, if there is one.
            With none, the settings that `best` chose get columns too.
        digits: Significant digits.
    """
    header, *body = _table(summary, columns, digits, _markdown, lambda text: text)
    lines = [header, ["---"] * len(header), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def to_latex(summary: xr.Dataset, *, columns: str | None = None, digits: int = 3) -> str:
    """The table of `to_markdown` as a `tabular`, which needs the package booktabs."""
    table = _table(summary, columns, digits, _latex, _mathematics)
    header, *body = (" & ".join(line) + r" \\" for line in table)
    start = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}"
    lines = [start, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _table(
    summary: xr.Dataset,
    columns: str | None,
    digits: int,
    escape: Callable[[str], str],
    typeset: Callable[[str], str],
) -> list[list[str]]:
    """The header and the rows. Text goes through `escape`, and numbers through `typeset`."""
    digits = checks.count("digits", digits)
    dims = [str(d) for d in check_summary(summary).estimate.dims]
    if columns is None:
        columns = next((d for d in ("env", "rival") if d in dims), None)
    else:
        checks.one_of(*dims)("columns", columns)
    names = [d for d in dims if d != columns]
    if columns is None:
        chosen = [str(n) for n in summary if n not in ("estimate", "low", "high", *COUNTS)]
        names += [n for n in chosen if n != "setting"] or chosen  # Its paths say the same.

    def label(value: Any) -> str:
        value = plain(value)
        if isinstance(value, float):
            return "" if math.isnan(value) else typeset(f"{value:.6g}")
        return escape(" ".join(str(value).split()))

    def cell(row: dict[str, Any]) -> str:
        if np.isnan(row["estimate"]):
            return ""
        estimate, low, high = (
            typeset(_number(row[n], digits)) for n in ("estimate", "low", "high")
        )
        text = f"{estimate} ({low}, {high})" if np.isfinite(row["estimate"]) else estimate
        return text + (f", {row['diverged']} diverged" if row.get("diverged") else "")

    across = summary[columns].values if columns else [summary.attrs.get("measure", "estimate")]
    table = rows(summary, [*(d for d in dims if d != columns), *([columns] if columns else [])])
    lines = [[*map(label, names), *map(label, across)]]
    for start in range(0, len(table), len(across)):
        if any(cells := [cell(row) for row in table[start : start + len(across)]]):
            lines.append([*(label(table[start][name]) for name in names), *cells])
    return lines


def _number(x: float, digits: int) -> str:
    """With its trailing zeros, and with an exponent only if it is very large or small."""
    if np.isinf(x):
        return "∞" if x > 0 else "-∞"
    text = f"{x:#.{digits}g}"
    return f"{x:.0f}" if "e+" in text and abs(x) < 1e6 else text.replace(".e", "e").rstrip(".")


def _markdown(text: str) -> str:
    # An underscore within a word is safe. Not every dialect lets a backslash escape the rest.
    text = re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub("[&<>~$]", lambda found: f"&#{ord(found[0])};", text)


def _latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(LATEX))


def _mathematics(number: str) -> str:
    number = re.sub(r"e([+-]\d+)", lambda found: rf" \times 10^{{{int(found[1])}}}", number)
    return "$" + re.sub("∞|inf", r"\\infty", number) + "$"
