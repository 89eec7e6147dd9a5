"""Lays the rows of a comparison out as tables, and writes them as CSV or LaTeX."""

import csv
import re
from collections.abc import Iterator, Sequence
from io import StringIO
from pathlib import Path
from typing import Any

from rl_dlm.errors import UserError, one_line
from rl_dlm.evaluation.intervals import describe

Rows = Sequence[dict[str, Any]]
CAPTION = "Means [95% intervals] over seeds. Differences are paired by seed."
COLUMNS = ["metric", "arm", "baseline", "seeds", "step", "first", "last", "last_low", "last_high"]
COLUMNS += ["pairs", "difference", "difference_low", "difference_high"]
_IN_LATEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}"},
    **{"'": r"\textquotesingle{}", "`": r"\textasciigrave{}"},
    # Two hyphens would join to a dash, and the end of the row before would take a bracket or a star as its argument.
    **{"-": "-{}", "[": "{[}", "*": "{*}"},
}


def _cells(row: dict[str, Any]) -> list[str]:
    fewer = f" ({row['pairs']} paired)" if row.get("pairs", row["seeds"]) != row["seeds"] else ""
    difference = "baseline" if row["baseline"] else describe(row, "difference", "+.4g") + fewer
    figures = [describe(row, "step", "g"), describe(row, "first", ".4g"), describe(row, "last", ".4g")]
    return [one_line(row["arm"]), str(row["seeds"]), *figures, difference]


def tables(rows: Rows) -> Iterator[list[list[str]]]:
    """Yields a table for each metric: a header, and a line for each arm."""
    for metric in dict.fromkeys(row["metric"] for row in rows):
        header = [one_line(metric), "seeds", "step", "first", "last", "difference"]
        yield [header, *(_cells(row) for row in rows if row["metric"] == metric)]


def _as_csv(rows: Rows) -> bytes:
    """Writes full figures, and each seed's last value. A text that a spreadsheet would run gets an apostrophe."""
    seeds = sorted({seed for row in rows for seed in row.get("by_seed", ())}, key=lambda seed: seed or 0)
    writer = csv.writer(file := StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*COLUMNS, *(f"seed_{seed}" for seed in seeds)])
    for row in rows:
        row = row | {key: re.sub(r"^(?=\s*[=+\-@])", "'", one_line(row[key])) for key in ("metric", "arm")}
        writer.writerow([*map(row.get, COLUMNS), *map(row.get("by_seed", {}).get, seeds)])
    return file.getvalue().encode("utf-8-sig")  # without the mark, Excel reads another encoding


def _latex_row(cells: Sequence[str]) -> str:
    label, *figures = cells
    figures = [re.sub(r"(?<![\de])-(?=\d)", "$-$", figure) for figure in figures]
    return " & ".join([label.translate(str.maketrans(_IN_LATEX)), *figures]) + r" \\"


def _as_latex(rows: Rows) -> bytes:
    """Writes one `tabular` that needs no package."""
    lines = [f"% {CAPTION}", r"\begin{tabular}{lrrrll}"]
    for header, *cells in tables(rows):
        lines += [r"\hline", _latex_row(header), r"\hline", *map(_latex_row, cells)]
    return "\n".join([*lines, r"\hline", r"\end{tabular}", ""]).encode()


FORMATS = {".csv": _as_csv, ".tex": _as_latex}


def write_table(rows: Rows, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(FORMATS[path.suffix.lower()](rows))
    except OSError as error:
        raise UserError(f"Cannot write the table {path}: {error.strerror}. Choose another file.") from None
