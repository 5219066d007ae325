"""Errors that the user, not the program, has to fix."""

import difflib
from collections.abc import Iterable, Sequence

DIVERGENCE_ADVICE = (
    "Lower optimizer.backbone.rate and the heads' learning rates, or set train.precision=fp32."
)


class UserError(Exception):
    """A mistake in the input. The message names the cause and the fix."""


def suggest_name(name: str, known: Iterable[str]) -> str:
    """A sentence with a leading space that offers a similar known name, or "" if there is none."""
    matches = difflib.get_close_matches(name, sorted(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def get_first_line(error: BaseException) -> str:
    """What a library's error says, without the detail that some add below."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(":")


def format_truncated_list(names: Sequence[str], max_count: int = 8) -> str:
    """The first few names, and how many others there are."""
    others = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + others
