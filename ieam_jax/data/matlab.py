"""The MATLAB files that benchmarks come with."""

from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import scipy.io

from ieam_jax.errors import UserError, format_truncated_list


def load_variables(
    file: IO[bytes], description: str, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, Any]:
    """Loads the given variables and no others. Errors refer to the file by `description`."""
    try:
        variables = scipy.io.loadmat(file, variable_names=[*required, *optional])
    except (ValueError, OSError, scipy.io.matlab.MatReadError) as error:
        raise UserError(f"{description} is damaged ({error}). Fetch it again.") from None
    if missing := [name for name in required if name not in variables]:
        raise UserError(f"{description} lacks {format_truncated_list(missing)}. Fetch it again.")
    return variables


def to_zero_based(indices: np.ndarray) -> np.ndarray:
    return indices.ravel().astype(np.int64) - 1


def decode_strings(cells: np.ndarray) -> list[str]:
    return [str(np.asarray(cell).item()).strip() for cell in cells.ravel()]
