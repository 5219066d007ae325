"""Rows of totals, averages and other statistics, which are not classes."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ieam_jax.data.attributes.cells import parse_number
from ieam_jax.data.names import normalize_name
from ieam_jax.data.spreadsheets import Row
from ieam_jax.errors import UserError
from ieam_jax.utils.console import logger

_Statistic = Callable[[np.ndarray], Any]

_TOTALS = ("total", "totals", "sum", "grand total")
_DEVIATIONS: list[_Statistic] = [np.std, lambda x: np.std(x, ddof=min(len(x) - 1, 1))]
_STATISTICS: dict[str, list[_Statistic]] = {
    **{name: [np.sum] for name in _TOTALS},
    **{name: [np.mean] for name in ("average", "averages", "avg", "mean")},
    **{name: [np.min] for name in ("min", "minimum")},
    **{name: [np.max] for name in ("max", "maximum")},
    **dict.fromkeys(("std", "stdev", "std dev", "sd", "standard deviation"), _DEVIATIONS),
    "median": [np.median],
    "count": [len, np.count_nonzero],
}
_is_close = functools.partial(np.allclose, rtol=0.01)


def remove_summary_rows(
    path: Path, body: list[Row], class_index: int, known_classes: Sequence[str]
) -> list[Row]:
    """A summary has a statistic's name and its values. The name alone could be a class's."""
    known = set(map(normalize_name, known_classes))
    labels = {n: _get_label(cells[class_index] or cells[0]) for n, cells in body}
    summaries = {n: x for n, x in labels.items() if x in _STATISTICS and x not in known}
    class_rows = [row for row in body if row[0] not in summaries]
    if not summaries or not class_rows:
        return body
    values = _parse_rows(class_rows)
    removed = set()
    for number, cells in body:
        if (label := summaries.get(number)) is None:
            continue
        cells = ["" if n == class_index else cell for n, cell in enumerate(cells)]
        if any(_matches_statistic(cells, values, x) for x in _STATISTICS[label]):
            logger.info(f"Row {number} of {path} is a summary ({label}), not a class.")
            removed.add(number)
        elif label in _TOTALS or number > class_rows[-1][0]:
            raise UserError(
                f"Row {number} of {path} is named like a summary, but is not the {label} of the "
                "other rows. Delete it, or rename it if it is a class."
            )
    return [row for row in body if row[0] not in removed]


def remove_final_total(body: list[Row]) -> list[Row]:
    """The rule of reader version 1."""
    if _get_label(body[-1][1][0]) not in _TOTALS:
        return body
    values = _parse_rows(body)[:, 1:]
    return body[:-1] if _is_close(values[-1], values[:-1].sum(axis=0)) else body


def _get_label(cell: str) -> str:
    return normalize_name(cell).rstrip(":. ")


def _parse_rows(rows: list[Row]) -> np.ndarray:
    return np.array([np.array(list(map(parse_number, cells)), float) for _, cells in rows])


def _matches_statistic(cells: list[str], values: np.ndarray, statistic: _Statistic) -> bool:
    for cell, column in zip(cells, values.T, strict=True):
        actual, numbers = parse_number(cell), column[~np.isnan(column)]
        if actual is None or not len(numbers):
            continue
        # An exported cell is rounded to the decimals that it shows.
        decimals = re.search(r"[.,](\d+)", cell)
        exponent = (len(decimals[1]) if decimals else 0) + 2 * cell.endswith("%")
        tolerance = 0.51 * 10.0**-exponent if exponent else 1e-8
        if not _is_close(actual, statistic(numbers), atol=tolerance):
            return False
    return True
