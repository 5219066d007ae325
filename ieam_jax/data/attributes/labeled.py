"""Tables with a header and a class column."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from ieam_jax.data.attributes import layout, summaries
from ieam_jax.data.attributes.blank import unescape_csv_formula
from ieam_jax.data.attributes.cells import BLANKS
from ieam_jax.data.attributes.columns import is_identifier_column, parse_column
from ieam_jax.data.attributes.table import AttributeTable
from ieam_jax.data.spreadsheets import Row
from ieam_jax.errors import UserError

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")


def parse_labeled_table(
    path: Path,
    rows: list[Row],
    delimiter: str | None,
    known_classes: Sequence[str],
    reader_version: int,
) -> tuple[AttributeTable, str]:
    """The table, and a description of the source of its class names."""
    if delimiter == " ":
        rows = layout.align_space_separated(path, rows)
    (header_number, header), body = layout.split_header(path, rows)
    if reader_version == 1:
        class_index, body = 0, summaries.remove_final_total(body)
    else:
        class_index = layout.find_class_column(path, header, body, known_classes)
        layout.check_header(path, (header_number, header), body, class_index, known_classes)
        body = summaries.remove_summary_rows(path, body, class_index, known_classes)
    class_source = f"column '{header[class_index]}'" if header[class_index] else "the first column"
    class_names = [unescape_csv_formula(cells[class_index]) for _, cells in body]
    if "" in class_names:
        number, _ = body[class_names.index("")]
        raise UserError(f"Row {number} of {path} has no class name in {class_source}.")

    def locate_cell(name: str, index: int) -> str:
        return f"In {path}, row {body[index][0]}: '{name}' of {class_names[index]}"

    for number, cells in body:
        if all(cell in BLANKS for n, cell in enumerate(cells) if n != class_index):
            raise UserError(
                f"Row {number} of {path} is empty after '{cells[class_index]}'. Fill in its "
                "attributes, or delete the row if it is not a class."
            )
    columns, attribute_indices = [], []
    for index, name in enumerate(header):
        if index == class_index:
            continue
        cells = [row[index] for _, row in body]
        # An unnamed column before the class names is the row index that pandas and R write.
        if not name and index > class_index:
            raise UserError(f"Column {index + 1} has no name in row {header_number} of {path}.")
        is_identifier = not name or (reader_version > 1 and is_identifier_column(name, cells))
        locate_fn = functools.partial(locate_cell, name)
        columns.append(parse_column(name or f"column {index + 1}", cells, is_identifier, locate_fn))
        if not is_identifier and columns[-1].kind != "categorical":
            attribute_indices.append(index)
    check_thousands(path, body, attribute_indices, delimiter)
    return AttributeTable(path, class_names, columns), class_source


def check_thousands(
    path: Path, rows: list[Row], indices: Sequence[int], delimiter: str | None
) -> None:
    """Rejects a table in which every comma, or every point, could separate thousands."""
    # Where commas mark decimals, as they do beside semicolons, points may group thousands.
    for mark in ",.":
        marked = ((number, x[n]) for number, x in rows for n in indices if mark in x[n])
        first = next(marked, None)
        if first is None:
            if delimiter != ";":
                return
        elif _THOUSANDS.fullmatch(first[1]) and all(_THOUSANDS.fullmatch(x) for _, x in marked):
            raise UserError(
                f"'{first[1]}' in row {first[0]} of {path} could be a fraction or thousands. Write "
                "a fraction with a fourth decimal, and thousands without a separator."
            )
