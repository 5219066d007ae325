"""Loads a matrix, and any names stored with it, from .npy, .npz and .mat files."""

import dataclasses
import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ieam_jax.data.attributes.limits import check_byte_count, check_shape
from ieam_jax.errors import UserError, format_truncated_list, get_first_line

ARRAY_EXTENSIONS = (".npy", ".npz", ".mat")

_XLSA_MATRIX = "att"
_ATTRIBUTE_LIST = re.compile(r"attr|predicate|trait|column|dim|feature", re.IGNORECASE)
_CLASS_LIST = re.compile(r"(all)?_?(class(es)?|labels?)?_?(names)?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """`is_xlsa` says that it is stored as in the proposed splits: a column per label."""

    values: np.ndarray
    class_names: list[str] | None = None
    attribute_names: list[str] | None = None
    is_xlsa: bool = False


def load_matrix(path: Path) -> Matrix:
    extension = path.suffix.lower()
    try:
        with path.open("rb") as file:
            if extension == ".npy":
                return Matrix(_read_npy(path, file))
            return _load_npz(path, file) if extension == ".npz" else _load_mat(path, file)
    except UserError:
        raise
    except Exception as error:  # The parsers raise a dozen types for damaged input.
        raise UserError(
            f"{path} is damaged or not a {extension} file ({get_first_line(error)}). Save it again."
        ) from None


def _check_array_shape(path: Path, shape: Sequence[int]) -> None:
    # Either axis could hold the classes.
    longest = max(shape, default=1)
    check_shape(path, longest, math.prod(shape) // max(longest, 1))


def _read_npy(path: Path, file: IO[bytes]) -> np.ndarray:
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise UserError(
            f"{path} holds pickled Python objects, which are unsafe to load. Save numbers as a "
            "float array, and names as np.array(names, dtype=str)."
        )
    _check_array_shape(path, shape)
    check_byte_count(path, math.prod(shape) * dtype.itemsize)
    file.seek(0)
    return npy.read_array(file)


def _load_npz(path: Path, file: IO[bytes]) -> Matrix:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        check_byte_count(path, sum(member.file_size for member in archive.infolist()))
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = _read_npy(path, member)
    lists = {
        name: [(x.decode() if isinstance(x, bytes) else x).strip() for x in array.ravel().tolist()]
        for name, array in arrays.items()
        if array.dtype.kind in "SU" and array.ndim
    }
    shapes = {name: array.shape for name, array in arrays.items() if name not in lists}
    if not lists and len(set(shapes.values())) == 1 and all(len(x) == 1 for x in shapes.values()):
        return Matrix(np.stack(list(arrays.values())), list(arrays))  # A vector per class name.
    name = _select_matrix(path, shapes)
    return Matrix(arrays[name], *_select_name_lists(path, lists), name == _XLSA_MATRIX)


def _load_mat(path: Path, file: IO[bytes]) -> Matrix:
    import scipy.io

    from ieam_jax.data import matlab

    if scipy.io.matlab.matfile_version(file)[0] == 2:
        raise UserError(f"{path} is in MATLAB's format 7.3. Save it with save(..., '-v7').")
    variables = scipy.io.whosmat(file)
    list_names = [name for name, _, kind in variables if kind in ("cell", "char")]
    shapes = {name: shape for name, shape, _ in variables if name not in list_names}
    name = _select_matrix(path, shapes)
    _check_array_shape(path, shapes[name])
    arrays = scipy.io.loadmat(file, variable_names=[name, *list_names])
    values = arrays[name].toarray() if scipy.sparse.issparse(arrays[name]) else arrays[name]
    lists = {
        x: matlab.decode_strings(arrays[x])
        for x in list_names
        if all(np.size(cell) == 1 for cell in arrays[x].ravel())
    }
    return Matrix(values, *_select_name_lists(path, lists), name == _XLSA_MATRIX)


def _select_matrix(path: Path, shapes: Mapping[str, Sequence[int]]) -> str:
    if _XLSA_MATRIX in shapes:
        return _XLSA_MATRIX
    names = [name for name, shape in shapes.items() if len(shape) == 2]
    names = [name for name in names if min(shapes[name]) > 1] or names  # MATLAB's vectors are 2-D.
    if len(names) != 1:
        actual = format_truncated_list([f"{name} {shape}" for name, shape in shapes.items()])
        raise UserError(
            f"{path} must hold exactly one matrix, or one named '{_XLSA_MATRIX}'. Its numeric "
            f"arrays: {actual or 'none'}."
        )
    return names[0]


def _select_name_lists(
    path: Path, lists: dict[str, list[str]]
) -> tuple[list[str] | None, list[str] | None]:
    """The class names and the attribute names."""
    attribute_lists = [name for name in lists if _ATTRIBUTE_LIST.search(name)]
    class_lists = [name for name in lists if _CLASS_LIST.fullmatch(name)] or [
        name for name in lists if name not in attribute_lists and len(lists[name]) > 1
    ]
    if len(class_lists) > 1:
        raise UserError(
            f"Any of {format_truncated_list(class_lists)} in {path} could name the classes. Keep "
            "one, as 'class_names'."
        )
    return (
        lists[class_lists[0]] if class_lists else None,
        lists[attribute_lists[0]] if len(attribute_lists) == 1 else None,
    )
