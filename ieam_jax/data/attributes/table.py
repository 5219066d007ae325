"""An attribute table, and its alignment with the attributes or classes of a model."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from ieam_jax.data.attributes.columns import Column
from ieam_jax.data.names import match_names, normalize_name
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils.console import logger


@dataclasses.dataclass(frozen=True)
class AttributeTable:
    path: Path
    class_names: list[str]
    columns: list[Column]

    @functools.cached_property
    def attribute_names(self) -> list[str]:
        return [name for column in self.columns for name in column.attribute_names]

    @functools.cached_property
    def values(self) -> Float[np.ndarray, "classes attributes"]:
        """A missing value is its column's mean, which leaves that mean unchanged."""
        values = np.stack([x for column in self.columns for x in column.encode()], axis=1)
        np.copyto(values, np.nanmean(values, axis=0), where=np.isnan(values))
        return values

    def get_rows(self, class_names: Sequence[str]) -> Float[np.ndarray, "classes attributes"]:
        """The rows in the order of `class_names`, whatever their number prefix or punctuation."""
        matches = match_names(class_names, self.class_names)
        pairs = list(zip(class_names, matches, strict=True))
        if missing := [name for name, indices in pairs if not indices]:
            matched = {index for indices in matches for index in indices}
            unmatched = [x for index, x in enumerate(self.class_names) if index not in matched]
            raise UserError(
                f"{self.path} has no row for the classes {format_truncated_list(missing)}. Rows "
                f"that match no class: {format_truncated_list(unmatched) or 'none'}."
            )
        counts = collections.Counter(indices[0] for indices in matches)
        if ambiguous := [name for name, x in pairs if len(x) > 1 or counts[x[0]] > 1]:
            raise UserError(
                f"The rows of {self.path} do not match these classes one to one: "
                f"{format_truncated_list(ambiguous)}. Use exactly these names."
            )
        return self.values[[indices[0] for indices in matches]]

    def get_columns(
        self, names: Sequence[str], fill_values: Float[np.ndarray, " attributes"] | None = None
    ) -> Float[np.ndarray, "classes attributes"]:
        """The table encoded as a model's attributes.

        Args:
            names: the model's attribute names. They decide each column's type, which a few rows
                cannot show.
            fill_values: a replacement per name for missing values, normally the model's column
                means. Without it, a missing value is an error.
        """
        sources = self._find_sources(names)
        values = np.stack(
            [x.numbers if value is None else x.encode_category(value) for x, value in sources],
            axis=1,
        )
        is_missing = np.isnan(values)
        if fill_values is not None:
            np.copyto(values, fill_values, where=is_missing)
        elif is_missing.any():
            row, index = np.argwhere(is_missing)[0]
            raise UserError(
                f"{self.path} has no value for '{sources[index][0].name}' of "
                f"{self.class_names[row]}."
            )
        return values

    def _find_sources(self, names: Sequence[str]) -> list[tuple[Column, str | None]]:
        """Per attribute, its column, and its category if it is part of a one-hot encoding."""
        columns = {normalize_name(column.name): column for column in self.columns}
        sources, missing = [], []
        categories: dict[str, list[str | None]] = collections.defaultdict(list)
        for name in names:
            # Both a header and a category can contain "=".
            splits = [(name[:n], name[n + 1 :]) for n, x in enumerate(name) if x == "="]
            for header, category in [(name, None), *reversed(splits)]:
                if column := columns.get(normalize_name(header)):
                    sources.append((column, category and normalize_name(category)))
                    categories[column.name].append(sources[-1][1])
                    break
            else:
                missing.append(name.partition("=")[0])
        unused = [x for x in self.columns if x.name not in categories and x.attribute_names]
        # Unused text is not an error, since in the model's table it may have been free text.
        unknown = [x.name for x in unused if missing or x.kind != "categorical"]
        mismatches = {
            "lacks the columns": [*dict.fromkeys(missing)],
            "has unknown columns": unknown,
        }
        if errors := [f"{text} {format_truncated_list(x)}" for text, x in mismatches.items() if x]:
            raise UserError(f"{self.path} {', and '.join(errors)}. Give the model's attributes.")
        if unused:
            headers = format_truncated_list([column.name for column in unused])
            logger.warning(f"Ignoring text columns that the model does not have: {headers}.")
        for header, expected in categories.items():
            self._check_type(columns[normalize_name(header)], expected)
        return sources

    def _check_type(self, column: Column, expected: list[str | None]) -> None:
        """`expected` holds the model's categories for `column`, or None if it is numeric."""
        known = [category for category in expected if category is not None]
        description = f"'{column.name}' in {self.path}"
        if not known:
            if column.kind == "categorical":
                actual = format_truncated_list(column.distinct_categories)
                raise UserError(f"The model expects numbers for {description}, not {actual}.")
        elif column.kind in ("numeric", "percentage"):
            raise UserError(
                f"The model expects categories for {description}, not numbers: "
                f"{format_truncated_list(known)}."
            )
        elif unseen := sorted(set(column.distinct_categories) - set(known)):
            logger.warning(
                f"The model has never seen {format_truncated_list(unseen)} for {description}, so "
                f"it reads that as none of its categories: {format_truncated_list(known)}."
            )


def check_distinct_rows(names: Sequence[str], values: np.ndarray) -> None:
    groups = collections.defaultdict(list)
    for name, row in zip(names, values, strict=True):
        groups[(row + 0.0).tobytes()].append(name)  # The addition turns -0 into 0.
    if duplicates := [" and ".join(group) for group in groups.values() if len(group) > 1]:
        raise UserError(
            f"These classes have the same attributes: {format_truncated_list(duplicates)}. Add an "
            "attribute that distinguishes them."
        )
