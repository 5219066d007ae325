"""The meaning of a single cell."""

import math

BOOLEANS = dict.fromkeys(["yes", "y", "true"], 1.0) | dict.fromkeys(["no", "n", "false"], 0.0)
BLANKS = frozenset(["", "-", "--", "\N{EN DASH}", "\N{EM DASH}"])
MISSING_VALUES = BLANKS | {"na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "?", "unknown"}


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING_VALUES


def parse_number(cell: str) -> float | None:
    """A finite number with a decimal point or comma, a percentage as a fraction, or a boolean."""
    text = cell.lower().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if text in BOOLEANS:
        return BOOLEANS[text]
    try:
        # The exponent gives exactly the float of the fraction, which dividing by 100 would not.
        value = float(f"{text[:-1].rstrip()}e-2" if text.endswith("%") else text)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_text(cell: str) -> bool:
    return parse_number(cell) is None and not is_missing(cell)
