"""Names the rows and columns of a matrix that has no header."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ieam_jax.data.attributes.arrays import Matrix
from ieam_jax.data.attributes.cells import parse_number
from ieam_jax.data.attributes.columns import create_numeric_column
from ieam_jax.data.attributes.layout import check_widths
from ieam_jax.data.attributes.limits import check_byte_count
from ieam_jax.data.attributes.table import AttributeTable
from ieam_jax.data.spreadsheets import Row
from ieam_jax.errors import UserError
from ieam_jax.utils.console import logger

_CLASS_LISTS = ("classes.txt", "class_names.txt")
_ATTRIBUTE_LISTS = ("attributes.txt", "attribute_names.txt", "predicates.txt", "traits.txt")
_NUMBERED_LINE = re.compile(r"(\d+)\s+(.+)")


def parse_matrix(path: Path, rows: list[Row]) -> Matrix:
    check_widths(path, rows, max(len(cells) for _, cells in rows))
    return Matrix(np.array([np.array(list(map(parse_number, x)), float) for _, x in rows]))


def label_matrix(
    path: Path, matrix: Matrix, label_order: Sequence[str]
) -> tuple[AttributeTable, str]:
    """The table, and a description of the source of its class names.

    `label_order` names the classes only if neither the file nor a name list does.
    """
    values = matrix.values
    if values.ndim != 2 or values.dtype.kind not in "biuf" or not values.size:
        raise UserError(
            f"{path} holds an array of shape {values.shape} and dtype {values.dtype}. Expected "
            "real numbers of shape (classes, dimensions)."
        )
    if np.isinf(values).any():
        raise UserError(f"{path} has an infinite value at {np.argwhere(np.isinf(values))[0]}.")
    class_names, source = _get_class_names(path, matrix, label_order)
    axes = [axis for axis in (0, 1) if values.shape[axis] == len(class_names)]
    if not axes:
        raise UserError(
            f"{path} has shape {values.shape}, but {source} has {len(class_names):,} classes."
        )
    class_axis = axes[-1] if matrix.is_xlsa else axes[0]
    if len(axes) == 2 and path.suffix.lower() == ".mat" and not matrix.is_xlsa:
        raise UserError(
            f"The matrix in {path} is square, so either axis could hold the classes. Save it as "
            "'att', with a column per class."
        )
    vectors = (values if class_axis else values.T).astype(float, copy=False)
    attribute_names = _get_attribute_names(path, matrix, len(vectors))
    columns = list(map(create_numeric_column, attribute_names, vectors))
    description = f"{source}, one per {'column' if class_axis else 'row'}"
    return AttributeTable(path, class_names, columns), description


def _get_class_names(
    path: Path, matrix: Matrix, label_order: Sequence[str]
) -> tuple[list[str], str]:
    if matrix.class_names is not None:
        return matrix.class_names, "the file's name list"
    label_source = f"the label order ({', '.join(label_order[:3])}, ...)"
    advice = f"List the classes in the matrix's order, one per line, in {_get_own_list(path)}."
    # CUB has two orders: that of the proposed splits' labels, and that of its class numbers.
    if list_path := _find_name_list(path, _CLASS_LISTS):
        names = _read_name_list(list_path)
        is_shared_list = list_path != _get_own_list(path)
        if label_order and matrix.is_xlsa and is_shared_list and names != list(label_order):
            raise UserError(f"{path} could follow {list_path} or {label_source}. {advice}")
        return names, str(list_path)
    if not label_order:
        raise UserError(f"{path} holds a matrix without class names. {advice}")
    numbers = [int(x[0]) for name in label_order if (x := re.match(r"\d+", name))]
    if not matrix.is_xlsa and numbers != sorted(numbers):
        raise UserError(f"{path} could follow the class numbers or {label_source}. {advice}")
    return list(label_order), label_source


def _get_own_list(path: Path, file_name: str = _CLASS_LISTS[0]) -> Path:
    """The name list that applies to no other matrix in the directory."""
    return path.with_name(f"{path.stem}_{file_name}")


def _get_attribute_names(path: Path, matrix: Matrix, count: int) -> list[str]:
    names, source = matrix.attribute_names, path
    if names is None and (list_path := _find_name_list(path, _ATTRIBUTE_LISTS)):
        names, source = _read_name_list(list_path), list_path
    if names is not None:
        if len(names) == count:
            return names
        # An embedding can lie beside the attribute names of another matrix.
        logger.info(f"Ignoring the {len(names):,} attribute names in {source}: expected {count:,}.")
    return [str(index) for index in range(count)]


def _find_name_list(path: Path, file_names: Sequence[str]) -> Path | None:
    # CUB keeps its matrix in attributes/, and the name lists one and two levels above that.
    depth = 3 if path.absolute().parent.name == "attributes" else 1
    candidates = [_get_own_list(path, file_names[0])]
    candidates += [x / name for x in path.absolute().parents[:depth] for name in file_names]
    return next((x for x in candidates if x.is_file() and not x.samefile(path)), None)


def _read_name_list(path: Path) -> list[str]:
    """A name per line, optionally after its index."""
    check_byte_count(path, path.stat().st_size)
    try:
        lines = [x.strip() for x in path.read_text("utf-8-sig").splitlines() if x.strip()]
    except UnicodeDecodeError:
        raise UserError(f"The name list {path} is not UTF-8 text. Save it as UTF-8.") from None
    numbered = sorted((int(x[1]), x[2]) for x in map(_NUMBERED_LINE.fullmatch, lines) if x)
    indices = [index for index, _ in numbered]
    is_numbered = any(indices == list(range(start, start + len(lines))) for start in (0, 1))
    return [name for _, name in numbered] if is_numbered else lines
