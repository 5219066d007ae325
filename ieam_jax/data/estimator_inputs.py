"""What scikit-learn's users pass as X, and as a table of attributes."""

import csv
import dataclasses
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ieam_jax.data import attributes, image_formats, inputs
from ieam_jax.data.image_sources import ImageList
from ieam_jax.errors import UserError, format_truncated_list


def read_samples(given: Any) -> ImageList | np.ndarray:
    """One image for each entry along the first axis, or for a 2-D matrix of numbers, features."""
    if isinstance(given, str | os.PathLike | Image.Image):
        raise UserError("X must be a sequence with one entry per image. Put a lone one in a list.")
    if hasattr(given, "columns"):
        given = _select_image_column(given)
    elif hasattr(given, "toarray"):
        raise UserError("X is a sparse matrix. Give a dense one.")
    entries = np.asarray(given) if hasattr(given, "__array__") else list(given)
    if not len(entries):
        raise UserError("X has no samples.")
    if isinstance(entries[0], list | tuple | np.ndarray) and np.ndim(entries[0]) == 1:
        matrix = np.asarray(entries)
        if matrix.shape[1] > 1 or matrix.dtype.kind not in "OU":
            return _convert_features(matrix)
        entries = matrix[:, 0]
    return ImageList([_convert_image(index, entry) for index, entry in enumerate(entries)])


def read_attributes(given: Any, known_classes: Sequence[str]) -> attributes.AttributeTable:
    """A data frame or a mapping is read by the rules for a file, so it takes the same cells."""
    if isinstance(given, str | os.PathLike):
        return attributes.read_table(Path(given).expanduser(), known_classes=known_classes)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "attributes.tsv")
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t").writerows(_list_rows(given, known_classes))
        try:
            table = attributes.read_table(path, known_classes=known_classes, logs_columns=False)
        except UserError as error:
            raise UserError(str(error).replace(str(path), "attributes")) from None
    return dataclasses.replace(table, path=Path("attributes"))


def _list_rows(given: Any, known_classes: Sequence[str]) -> list[list[object]]:
    if hasattr(given, "columns"):
        header, rows = [*given.columns], given.to_numpy(dtype=object).tolist()
        if any(set(known_classes) <= set(map(str, column)) for column in zip(*rows, strict=True)):
            return [header, *rows]
        given = {
            x: dict(zip(header, y, strict=True)) for x, y in zip(given.index, rows, strict=True)
        }
    if not (isinstance(given, Mapping) and given):
        raise UserError("attributes must be a table's path, a data frame, or a mapping by class.")
    named = {
        name: x if isinstance(x, Mapping) else {f"attribute_{n + 1}": y for n, y in enumerate(x)}
        for name, x in given.items()
    }
    header = list(dict.fromkeys(column for row in named.values() for column in row))
    return [["class", *header], *([x, *map(row.get, header)] for x, row in named.items())]


def _select_image_column(frame: Any) -> Any:
    """The data frame itself if it holds only numbers."""
    first_row = dict(zip(frame.columns, np.asarray(frame[:1], object).ravel(), strict=False))
    if all(isinstance(cell, int | float | np.number) for cell in first_row.values()):
        return frame
    columns = [name for name, cell in first_row.items() if _is_image(cell)]
    if len(columns) != 1 and len(first_row) > 1:
        names = format_truncated_list(list(map(str, columns or first_row)))
        raise UserError(f"X must have exactly one column of images. Select it among {names}.")
    return frame[(columns or list(first_row))[0]]


def _is_image(cell: object) -> bool:
    if isinstance(cell, str | os.PathLike):
        return image_formats.has_image_extension(os.fspath(cell))
    return isinstance(cell, Image.Image | np.ndarray)


def _convert_features(matrix: np.ndarray) -> np.ndarray:
    if matrix.dtype.kind not in "biuf":
        raise UserError(f"X has {matrix.shape[1]} columns of {matrix.dtype}. Give one of images.")
    if not np.isfinite(matrix).all():
        raise UserError("X has features that are NaN or infinite.")
    return matrix.astype(np.float32, copy=False)


def _convert_image(index: int, entry: object) -> inputs.ImageInput:
    if isinstance(entry, str | os.PathLike) and Path(entry).expanduser().is_dir():
        raise UserError(f"X[{index}] is the directory {entry}. Give one file per sample.")
    images = list(inputs.iterate_images(entry))
    if len(images) != 1:
        raise UserError(f"X[{index}] holds {len(images)} images. Give one per sample.")
    return images[0]
