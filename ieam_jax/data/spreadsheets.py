"""The rows of delimited text files and of workbooks, as text."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import python_calamine as calamine

from ieam_jax.errors import UserError, get_first_line
from ieam_jax.utils.console import logger

Row = tuple[int, list[str]]  # The 1-based row number, and the stripped cells.

_WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # xlsx and ods, then xls.
_WORKBOOK_EXTENSIONS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_NON_DECIMAL_COMMA = re.compile(r"(?<!\d),|,(?!\d)")


def read_rows(path: Path) -> list[Row]:
    """The non-empty rows of a text file, or of a workbook's first visible sheet with content."""
    return list(iterate_rows(path, detect_delimiter(path)))


def detect_delimiter(path: Path) -> str | None:
    """The delimiter of a text file, or None for a workbook."""
    try:
        with path.open("rb") as file:
            if file.read(4) in _WORKBOOK_SIGNATURES:
                return None
        # Decoding errors are reported when the rows are read.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = [x[:1000] for x in file.read(2**22).splitlines() if x.strip()][:100]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    # Commas and spaces come last, since they also occur in names and numbers.
    for delimiter in "\t;|":
        if _get_median_width(lines, delimiter) > 1:
            return delimiter
    has_commas = _get_median_width(lines, ",") > 1
    if path.suffix.lower() in _WORKBOOK_EXTENSIONS:  # Some programs export text under these.
        return "," if has_commas else None
    if has_commas and any(map(_NON_DECIMAL_COMMA.search, lines)):
        return ","
    return " " if _get_median_width([x.replace(", ", ",") for x in lines], " ") > 1 else ","


def iterate_rows(
    path: Path, delimiter: str | None, *, include_hidden_sheets: bool = False
) -> Iterator[Row]:
    """`read_rows` one row at a time, so that the caller can stop at a size limit."""
    if delimiter is None:
        return _iterate_workbook(path, include_hidden_sheets)
    return _iterate_text(path, delimiter)


def _parse_lines(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = (" ".join(line.split()) for line in lines)
    return number_rows(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))


def _get_median_width(lines: list[str], delimiter: str) -> int:
    return statistics.median_high([len(row) for _, row in _parse_lines(lines, delimiter)] or [0])


def number_rows(rows: Iterable[Iterable[str]]) -> Iterator[Row]:
    for number, row in enumerate(rows, start=1):
        if any(cells := list(map(str.strip, row))):
            yield number, cells


def _iterate_text(path: Path, delimiter: str) -> Iterator[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from _parse_lines(file, delimiter)
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(
            f"{path} is neither a workbook nor delimited text in UTF-8 ({get_first_line(error)}). "
            'Save it as "CSV UTF-8" or xlsx.'
        ) from None


def _iterate_workbook(path: Path, include_hidden_sheets: bool) -> Iterator[Row]:
    try:
        with path.open("rb") as file:  # Given a path, calamine would trust its extension.
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        for metadata in workbook.sheets_metadata:
            is_visible = metadata.visible == calamine.SheetVisibleEnum.Visible
            if metadata.typ != calamine.SheetTypeEnum.WorkSheet:
                continue
            if not is_visible and not include_hidden_sheets:
                continue
            rows = number_rows(_iterate_sheet(workbook, metadata.name))
            if first_row := next(rows, None):
                if len(workbook.sheet_names) > 1:
                    logger.info(f"Reading the sheet '{metadata.name}' of {path}.")
                yield from itertools.chain([first_row], rows)
                return
    except (KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except BaseException as error:  # A panic in calamine is not an Exception.
        raise UserError(
            f"{path} is damaged, encrypted, or not an xlsx, xls or ods workbook "
            f"({get_first_line(error)}). Save it again as xlsx or CSV."
        ) from None


def _iterate_sheet(workbook: calamine.CalamineWorkbook, name: str) -> Iterator[Iterable[str]]:
    try:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except calamine.MergedCellsNotSupported:
        sheet, merged_ranges = workbook.get_sheet_by_name(name, load_merged_cells=False), []
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A vertically merged cell applies to each of its rows, but is stored only in the first.
    for (top, left), (bottom, right) in merged_ranges:
        for row in rows[top + 1 : bottom + 1]:
            if left == right < len(row):
                row[left] = rows[top][left]
    return (map(_format_cell, row) for row in rows)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, calamine.CellError):
        return cell.value
    # Workbooks store integers as floats, and the class 7 must not become "7.0".
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)
