"""Locates the header and the class column among the rows of a table."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from ieam_jax.data.attributes.cells import is_missing, is_text, parse_number
from ieam_jax.data.attributes.columns import is_identifier_column
from ieam_jax.data.attributes.limits import check_shape
from ieam_jax.data.names import normalize_benchmark_name, normalize_name
from ieam_jax.data.spreadsheets import Row
from ieam_jax.errors import UserError

_CLASS_HEADERS = frozenset(["class", "classes", "class name", "classname", "name", "label"])


def collect_rows(path: Path, rows: Iterable[Row]) -> list[Row]:
    """Stops early in a table that is far too large."""
    collected, width = [], 0
    for number, cells in rows:
        # A spreadsheet can export thousands of trailing empty cells.
        width = next((n for n in range(len(cells), width, -1) if cells[n - 1]), width)
        collected.append((number, cells[:width]))
        check_shape(path, len(collected), width, margin=2)
    return collected


def is_bare_matrix(rows: list[Row]) -> bool:
    """Whether the rows hold neither a header nor class names."""
    if not rows or any(is_text(cell) for _, cells in rows for cell in cells):
        return False
    header, *body = (cells for _, cells in rows)
    # Classes and attributes can both be named by numbers.
    has_header = not header[0] or _is_numbered_header(header[1:])
    return not (has_header and _has_distinct_cells([cells[0] for cells in body]))


def align_space_separated(path: Path, rows: list[Row]) -> list[Row]:
    """Spaces cannot express an empty cell, so each row must have the same number of fields."""
    width = statistics.median_high(len(cells) for _, cells in rows)
    start = next(n for n, (_, cells) in enumerate(rows) if len(cells) == width)
    values = rows[start][1][1:]
    # The rows above are titles, unless the first row of full width already describes a class.
    if start and not all(map(is_text, values)) and not _is_numbered_header(values):
        start -= 1
        number, header = rows[start]
        if len(header) == width - 1 and normalize_name(header[0]) not in _CLASS_HEADERS:
            rows[start] = number, ["", *header]  # R writes no header for its row names.
    check_widths(path, rows[start:], width, " Put names that contain spaces in double quotes.")
    return rows[start:]


def check_widths(path: Path, rows: list[Row], width: int, advice: str = "") -> None:
    for number, cells in rows:
        if len(cells) != width:
            raise UserError(
                f"Row {number} of {path} has {len(cells)} field(s), and other rows have {width}. "
                f"Write NA for a missing value.{advice}"
            )


def split_header(path: Path, rows: list[Row]) -> tuple[Row, list[Row]]:
    """The header and the rows below it, without titles and empty columns, padded to one width."""
    rows = rows[_find_header_index(rows) :]
    used = sorted({n for _, cells in rows for n, cell in enumerate(cells) if cell})
    if len(rows) < 2 or len(used) < 2:
        raise UserError(
            f"{path} needs a header that names the attributes, and below it a row per class: its "
            "name, then a value for each attribute."
        )
    # In a row with too few delimiters, any cell could be the one that is missing.
    width = max(n for n, cell in enumerate(rows[0][1]) if cell) + 1
    check_widths(path, [row for row in rows if 1 < len(row[1]) < width], width)
    header, *body = (
        (number, [cells[n] if n < len(cells) else "" for n in used]) for number, cells in rows
    )
    return header, body


def find_class_column(
    path: Path, header: Sequence[str], body: list[Row], known_classes: Sequence[str]
) -> int:
    """The index of the column that names the classes."""
    known = set(map(normalize_benchmark_name, known_classes))
    columns = list(zip(*(cells for _, cells in body), strict=True))
    # Numbers name classes only in the first column, or under a header that says so.
    labeled = [n for n, name in enumerate(header) if normalize_name(name) in _CLASS_HEADERS]
    textual = [n for n, cells in enumerate(columns) if any(map(is_text, cells[:10]))]
    match_counts = {
        n: len(known.intersection(map(normalize_benchmark_name, columns[n])))
        for n in [*labeled, 0, *textual]
    }
    best = max(match_counts, key=match_counts.__getitem__)
    # A category can equal a class name by coincidence, so one match does not overrule a header.
    if match_counts[best] > (len(known) // 2 if labeled and best not in labeled else 0):
        return best
    if len(known) > 1 and known <= set(map(normalize_benchmark_name, header)):
        raise UserError(f"{path} has a column per class. Transpose it to a row per class.")
    if 0 in labeled:
        return 0
    candidates = [n for n in textual if _has_distinct_cells(columns[n])]
    if candidates_with_label := [n for n in candidates if n in labeled]:
        return candidates_with_label[0]
    if not candidates or 0 in textual:
        return 0
    if is_identifier_column(header[0], columns[0]):
        return candidates[0]
    raise UserError(
        f"If '{header[candidates[0]]}' names the classes in {path}, make it the first column. If "
        "the first column does, name it 'class'."
    )


def check_header(
    path: Path, header: Row, body: list[Row], class_index: int, known_classes: Sequence[str]
) -> None:
    """Rejects a first row that describes a class."""
    number, cells = header
    names = {n: cell for n, cell in enumerate(cells) if n != class_index}
    has_class_header = normalize_name(cells[class_index]) in {"", *_CLASS_HEADERS}
    numeric_count = sum(parse_number(name) is not None for name in names.values())
    has_only_values = numeric_count and all(
        parse_number(name) is not None
        or (name and is_missing(name) and not has_class_header)
        or any(name == row[n] for _, row in body)
        for n, name in names.items()
    )
    rowless = set(map(normalize_name, known_classes)) - _CLASS_HEADERS
    rowless -= {normalize_name(row[class_index]) for _, row in body}
    if normalize_name(cells[class_index]) in rowless or (
        has_only_values and not _is_numbered_header([*names.values()])
    ):
        raise UserError(f"Row {number} of {path} holds values. Add a header with their names.")


def _has_distinct_cells(cells: Sequence[str]) -> bool:
    filled = list(filter(None, cells))
    return len(set(filled)) == len(filled)


def _is_numbered_header(names: Sequence[str]) -> bool:
    return any(all(x == str(n) for n, x in enumerate(names, start)) for start in (0, 1))


def _find_header_index(rows: list[Row]) -> int:
    # A title has fewer cells than the header, which may lack only the class column's name.
    counts = [sum(map(bool, cells)) for _, cells in rows]
    min_count = max(max(counts, default=0) - 1, 2)
    candidates = [n for n, count in enumerate(counts) if count >= min_count] or [0]
    start = candidates[0]
    for later in candidates[1:3]:
        # A title that contains a delimiter can have as many cells, but a row of text follows it.
        cells = rows[later][1]
        if counts[later] <= counts[start] or any(parse_number(x) is not None for x in cells):
            continue
        first = next(n for n, cell in enumerate(cells) if cell)
        lacks_class_header = not any(rows[start][1][first : first + 1])
        # Unless that row holds the categories of the first class.
        if not lacks_class_header or not any(
            is_text(cell) for _, row in rows[later + 1 :] for cell in row[first + 1 :]
        ):
            start = later
    return start
