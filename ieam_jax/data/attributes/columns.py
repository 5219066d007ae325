"""Infers the type of a column, and encodes it as attributes."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from jaxtyping import Float

from ieam_jax.data.attributes.cells import (
    BLANKS,
    BOOLEANS,
    MISSING_VALUES,
    is_missing,
    is_text,
    parse_number,
)
from ieam_jax.data.names import normalize_name
from ieam_jax.errors import UserError, format_truncated_list

Kind = Literal["numeric", "percentage", "boolean", "categorical", "empty"]

_IDENTIFIER_HEADER = re.compile(r"(.*[ .-])?(id|uuid|identifier)|(serial|row)[ .]?(no\.?|number)?")
# These headers can also name an attribute, so the values must be distinct integers.
_COUNTER_HEADER = re.compile(r"|#|index|idx|no\.?|nr\.?|number|code|unnamed: 0")
_FREE_TEXT_HEADER = re.compile(r"(note|comment|remark|description)s?|url")
_MIN_FREE_TEXT_ROWS = 10
# A malformed number, a unit, a range, a date or a formula error must not become a category.
_INVALID_CATEGORY = re.compile(r"\W*\d|#\w|=|[-+]?inf(inity)?$", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of a table, other than the class column.

    Attributes:
        numbers: NaN where a cell is missing or text.
        categories: the normalized cells of a categorical or boolean column, None where missing.
        is_identifier: whether the column only names or describes its rows.
    """

    name: str
    kind: Kind
    numbers: Float[np.ndarray, " classes"]
    categories: Sequence[str | None] = ()
    is_identifier: bool = False

    @functools.cached_property
    def distinct_categories(self) -> list[str]:
        return sorted({category for category in self.categories if category is not None})

    @property
    def attribute_names(self) -> list[str]:
        if self.is_identifier or self.kind == "empty":
            return []
        if self.kind == "categorical":
            return [f"{self.name}={category}" for category in self.distinct_categories]
        return [self.name]

    @functools.cached_property
    def missing_mask(self) -> np.ndarray:
        if self.categories:
            return np.array([category is None for category in self.categories])
        return np.isnan(self.numbers)

    def encode_category(self, category: str) -> Float[np.ndarray, " classes"]:
        """One column of the one-hot encoding, with NaN where the cell is missing."""
        if not self.categories:
            return self.numbers
        return np.where(self.missing_mask, np.nan, [x == category for x in self.categories])

    def encode(self) -> list[Float[np.ndarray, " classes"]]:
        """The values of each of `attribute_names`, with NaN where the cell is missing."""
        if not self.attribute_names:
            return []
        if self.kind == "categorical":
            return [self.encode_category(category) for category in self.distinct_categories]
        return [self.numbers]


def create_numeric_column(name: str, numbers: np.ndarray) -> Column:
    return Column(name, "empty" if np.isnan(numbers).all() else "numeric", numbers)


def is_identifier_column(name: str, cells: Sequence[str]) -> bool:
    header = normalize_name(re.sub(r"(?<=[a-z])(I[Dd])$", r" \1", name))
    if _IDENTIFIER_HEADER.fullmatch(header):
        return True
    if _FREE_TEXT_HEADER.fullmatch(header):
        return any(map(is_text, cells))
    present = [cell for cell in cells if not is_missing(cell)]
    is_distinct = len(set(present)) == len(present)
    if _COUNTER_HEADER.fullmatch(header) and present and all(map(str.isdecimal, present)):
        return is_distinct
    min_count = 1 if header.split()[-1:] == ["name"] else _MIN_FREE_TEXT_ROWS
    return is_distinct and len(present) >= min_count and all(map(is_text, present))


def parse_column(
    name: str, cells: Sequence[str], is_identifier: bool, locate_cell: Callable[[int], str]
) -> Column:
    """`locate_cell` gives an error message's prefix for the cell at an index."""

    def reject_cells(is_invalid: Callable[[str], object], advice: str) -> None:
        index = next((n for n, cell in enumerate(cells) if is_invalid(cell)), None)
        if index is not None and not is_identifier:
            content = f"'{cells[index]}'" if cells[index] else "empty"
            raise UserError(f"{locate_cell(index)} is {content}. {advice}")

    numbers = np.array([parse_number(cell) for cell in cells], float)
    spellings = set(map(str.lower, cells))
    present = spellings - MISSING_VALUES
    text = {cells[n].lower() for n in np.flatnonzero(np.isnan(numbers)).tolist()} & present
    if len(present) == 1 and spellings & BLANKS:  # A column of check marks.
        reject_cells(
            BLANKS.__contains__,
            f"The column's only value is '{min(present)}', so this could mean no or a missing "
            "value. Write yes and no, or NA for a missing value.",
        )
    kind: Kind = "numeric"
    if not present:
        kind = "empty"
    elif text:
        kind = "categorical"
        # A lone Y or N is a category, as in N, S, E and W.
        if present - text not in (set(), {"y"}, {"n"}):
            reject_cells(
                is_text,
                "Other cells of the column are numbers, yes or no, such as "
                f"'{min(present - text)}'. Write a number, yes, no or NA, or only categories.",
            )
        reject_cells(
            _INVALID_CATEGORY.match,
            "Write a number without a unit or thousands separator, a category that starts with a "
            "letter, or NA.",
        )
    elif present <= BOOLEANS.keys():
        kind = "boolean"
    elif any(cell.endswith("%") for cell in present):
        kind = "percentage"
        reject_cells(
            lambda cell: parse_number(cell) and not cell.endswith("%"),
            "Other cells of the column are percentages. Write % in all of them or in none.",
        )
    categories = []
    if kind in ("categorical", "boolean"):
        normalize = functools.cache(
            lambda x: None if is_missing(x) else normalize_name(x).rstrip(".")
        )
        categories = list(map(normalize, cells))
    return Column(name, kind, numbers, categories, is_identifier)


def describe_columns(columns: Sequence[Column]) -> list[str]:
    """A line per group of columns that were read in the same way."""
    groups = collections.defaultdict(list)
    for column in columns:
        groups[_describe_type(column)].append(column)
    lines = []
    for description, group in groups.items():
        line = f"{format_truncated_list([column.name for column in group])}: {description}"
        missing_count = sum(int(x.missing_mask.sum()) for x in group if x.attribute_names)
        lines.append(line + (f"; {missing_count:,} missing value(s)" if missing_count else ""))
    return lines


def _describe_type(column: Column) -> str:
    if column.kind == "empty":
        return "no values, not an attribute"
    if column.is_identifier:
        return "identifier or free text, not an attribute"
    return {
        "numeric": "numeric",
        "boolean": "yes or no, as 1 or 0",
        "percentage": "percentages, as fractions",
        "categorical": f"one-hot categories ({format_truncated_list(column.distinct_categories)})",
    }[column.kind]
