"""Rows as Markdown, CSV or LaTeX. In each, the users' own text stays text."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ieam_jax.utils import files

Rows = Sequence[Mapping[str, Any]]

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
} | {character: f"\\{character}" for character in "#$%&_{}"}


def format_markdown(rows: Rows) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word starts no emphasis.
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, *body = _format_cells(rows, escape)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))


def format_latex(rows: Rows) -> str:
    """A tabular for the booktabs package."""
    cells = _format_cells(rows, lambda text: text.translate(str.maketrans(_LATEX)))
    header, *body = (" & ".join(line) + r" \\" for line in cells)
    lines = rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}", r"\toprule", header, r"\midrule", *body
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def format_csv(rows: Rows) -> str:
    """Means and deviations get a column each, and keep more digits."""

    def flatten_row(row: Mapping[str, Any]) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for name, value in row.items():
            if isinstance(value, tuple):
                cells[name], cells[f"{name} deviation"] = (x and round(x, 4) for x in value)
            else:
                cells[name] = files.escape_csv_formula(str(value))
        return cells

    flat, text = [flatten_row(row) for row in rows], io.StringIO()
    writer = csv.DictWriter(text, _list_columns(flat), lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


BY_NAME = {"markdown": format_markdown, "csv": format_csv, "latex": format_latex}
BY_EXTENSION = {".md": "markdown", ".csv": "csv", ".tex": "latex"}


def is_table_of(path: Path, first_columns: Sequence[str]) -> bool:
    """Whether the file holds nothing but a table from this module, with these first columns."""
    text = files.read_prefix(path, 2**24).decode(errors="replace")
    patterns = (
        r"\| " + r" \| ".join(first_columns) + r" \|.*\n(\|.*\|\n)+",
        ",".join(first_columns) + r",(?s:.*)",
        r"\\begin\{tabular\}\{l+\}\n\\toprule\n" + " & ".join(first_columns) + r" .*\n\\midrule\n"
        r"(.* \\\\\n)+\\bottomrule\n\\end\{tabular\}\n",
    )
    return any(re.fullmatch(pattern, text) for pattern in patterns)


def _list_columns(rows: Rows) -> list[str]:
    """Every row's columns, each inserted after the one that it follows in its row."""
    columns: list[str] = []
    for row in rows:
        index = 0
        for name in row:
            if name not in columns:
                columns.insert(index, name)
            index = columns.index(name) + 1
    return columns


def _format_cells(rows: Rows, escape: Callable[[str], str]) -> list[list[str]]:
    def format_value(value: Any) -> str:
        if isinstance(value, tuple):
            return " ± ".join(f"{number:.1f}" for number in value if number is not None)
        return " ".join(str(value).split())

    columns = [name for name in _list_columns(rows) if any(row.get(name) for row in rows)]
    lines = columns, *([format_value(row.get(name, "")) for name in columns] for row in rows)
    return [[escape(cell) for cell in line] for line in lines]
