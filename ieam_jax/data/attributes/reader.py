"""Reads an attribute table in any supported format."""

import re
from collections.abc import Sequence
from pathlib import Path

from ieam_jax.data import image_formats, spreadsheets
from ieam_jax.data.attributes import arrays, labeled, layout, limits, matrices
from ieam_jax.data.attributes.columns import describe_columns
from ieam_jax.data.attributes.table import AttributeTable, check_distinct_rows
from ieam_jax.data.names import check_unique_names
from ieam_jax.errors import UserError
from ieam_jax.utils import files
from ieam_jax.utils.console import logger

_UNSUPPORTED_EXTENSIONS = (
    *(".pt", ".pth", ".pkl", ".pickle", ".safetensors", ".h5", ".hdf5"),
    *(".parquet", ".json", ".numbers", ".pdf", ".docx", ".gz"),
)


def read_table(
    path: Path,
    *,
    known_classes: Sequence[str] = (),
    in_label_order: bool = False,
    reader_version: int = 2,
    logs_columns: bool = True,
) -> AttributeTable:
    """Reads the table, and logs how each column was read.

    Args:
        known_classes: the classes of the images or of the model. They identify the class column.
        in_label_order: whether a matrix without class names is in the order of `known_classes`.
        reader_version: 1 reproduces the tables of runs that release 0.1 stored: it keeps identifier
            columns and most summary rows, and reads hidden sheets.
    """
    table, class_source = _parse_table(path, known_classes, in_label_order, reader_version)
    if logs_columns:  # First, since it can explain a validation error.
        _log_columns(table, class_source)
    _validate_table(table)
    return table


def is_table(path: Path) -> bool:
    """Whether the file describes several named classes, and not images, by several attributes."""
    try:
        table, _ = _parse_table(path, (), False, 2)
    except UserError:
        return False
    cells = re.split(r'[",;\s]', files.read_prefix(path, 4096).decode(errors="replace"))
    lists_images = any(map(image_formats.has_image_extension, cells))
    return min(len(table.class_names), len(table.columns)) > 1 and not lists_images


def _parse_table(
    path: Path, known_classes: Sequence[str], in_label_order: bool, reader_version: int
) -> tuple[AttributeTable, str]:
    if not path.is_file():
        raise UserError(f"The attribute table {path} is not a file.")
    limits.check_byte_count(path, path.stat().st_size)
    extension = path.suffix.lower()
    if extension in _UNSUPPORTED_EXTENSIONS:
        raise UserError(
            f"{path} has the unsupported format {extension}. Save it as CSV, xlsx, xls, ods, .npy, "
            ".npz or .mat."
        )
    label_order = known_classes if in_label_order else ()
    if extension in arrays.ARRAY_EXTENSIONS:
        table, class_source = matrices.label_matrix(path, arrays.load_matrix(path), label_order)
    else:
        delimiter = spreadsheets.detect_delimiter(path)
        rows = layout.collect_rows(
            path,
            spreadsheets.iterate_rows(path, delimiter, include_hidden_sheets=reader_version == 1),
        )
        if layout.is_bare_matrix(rows):
            matrix = matrices.parse_matrix(path, rows)
            labeled.check_thousands(path, rows, range(matrix.values.shape[1]), delimiter)
            table, class_source = matrices.label_matrix(path, matrix, label_order)
        else:
            table, class_source = labeled.parse_labeled_table(
                path, rows, delimiter, known_classes, reader_version
            )
    limits.check_shape(path, len(table.class_names), len(table.attribute_names))
    return table, class_source


def _validate_table(table: AttributeTable) -> None:
    path = table.path
    check_unique_names(f"{path} has more than one row for", table.class_names)
    for names in ([column.name for column in table.columns], table.attribute_names):
        check_unique_names(f"{path} has more than one column for", names)
    if not table.attribute_names:
        raise UserError(f"{path} has no attributes: each column is empty or an identifier.")
    check_distinct_rows(table.class_names, table.values)


def _log_columns(table: AttributeTable, class_source: str) -> None:
    lines = describe_columns(table.columns)
    heading = (
        f"{table.path}: {len(table.class_names):,} classes from {class_source}, and "
        f"{len(table.attribute_names):,} attributes."
    )
    logger.info("\n  ".join([heading, *lines]))
