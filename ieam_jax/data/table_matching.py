"""Matches the classes that have images to the rows of an attribute table."""

import difflib
import re
from collections.abc import Sequence

from ieam_jax.data.attributes import AttributeTable
from ieam_jax.data.names import normalize_name
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils.console import logger

_MIN_SUGGESTION_SIMILARITY = 0.7
_MIN_TYPO_SIMILARITY = 0.85
_MAX_TYPO_CHECKS = 100


def match_rows(class_names: Sequence[str], table: AttributeTable) -> list[int]:
    """The row of each class, followed by the other rows in order of name."""
    unmatched = {normalize_name(name): row for row, name in enumerate(table.class_names)}
    matched = {name: unmatched.pop(normalize_name(name), None) for name in class_names}
    if missing := [name for name, row in matched.items() if row is None]:
        for index, name in enumerate(missing[:8]):
            key = normalize_name(name)
            if similar := difflib.get_close_matches(key, unmatched, 1, _MIN_SUGGESTION_SIMILARITY):
                row_name = table.class_names[unmatched[similar[0]]]
                missing[index] += f" (is the row '{row_name}' a typo?)"
        raise UserError(
            f"{table.path} has no row for the class(es) {format_truncated_list(missing)}."
        )
    rows = [row for row in matched.values() if row is not None]
    return rows + [unmatched[name] for name in sorted(unmatched)]


def report_likely_typos(seen_names: Sequence[str], unseen_names: Sequence[str]) -> None:
    seen = {normalize_name(name): name for name in seen_names}
    for name in unseen_names[:_MAX_TYPO_CHECKS]:
        key = normalize_name(name)
        # Numbered classes are similar without being typos.
        others = [x for x in seen if re.sub(r"\d", "", x) != re.sub(r"\d", "", key)]
        if similar := difflib.get_close_matches(key, others, 1, _MIN_TYPO_SIMILARITY):
            logger.info(
                f"The row '{name}' has no images, so it is an unseen class. "
                f"If it is a typo for '{seen[similar[0]]}', which has its own row, remove it."
            )
