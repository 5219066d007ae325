"""The blank attribute table that users fill in."""

import csv
from collections.abc import Sequence
from pathlib import Path

from ieam_jax.errors import UserError
from ieam_jax.utils.files import escape_csv_formula

_HEADER = ["class", *(f"attribute {number}" for number in range(1, 11))]


def write_blank_table(class_names: Sequence[str], path: Path) -> None:
    """Writes a row per class, under placeholder attributes."""
    if path.exists():
        raise UserError(f"{path} exists. Give another --output.")
    extension = path.suffix.lower()
    if extension in (".xls", ".ods", ".npy", ".npz", ".mat"):
        raise UserError(f"Cannot write {extension}. Give a .csv, .tsv or .xlsx file as --output.")
    if extension == ".xlsx":
        _write_workbook(class_names, path)
        return
    # The byte order mark tells Excel that the encoding is UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, "excel-tab" if extension == ".tsv" else "excel")
        writer.writerow(_HEADER)
        empty_cells = [""] * (len(_HEADER) - 1)
        writer.writerows([escape_csv_formula(name), *empty_cells] for name in class_names)


def unescape_csv_formula(name: str) -> str:
    """Removes the apostrophe that `write_blank_table` puts before a formula-like name."""
    return name[1:] if escape_csv_formula(name[1:]) == name else name


def _write_workbook(class_names: Sequence[str], path: Path) -> None:
    import openpyxl

    workbook = openpyxl.Workbook()
    for row in [_HEADER, *([name] for name in class_names)]:
        workbook.active.append(row)
    for cell in workbook.active["A"]:
        cell.data_type = "s"  # Never a formula.
    workbook.save(path)
