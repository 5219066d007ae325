"""Class and attribute names, which users spell in several ways."""

import collections
import unicodedata
from collections.abc import Iterable

from ieam_jax.errors import UserError, format_truncated_list


def normalize_name(name: str) -> str:
    """What two spellings of one name share: any case, Unicode form, spaces or underscores."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return " ".join(folded.replace("_", " ").split())


def check_unique_names(message: str, names: Iterable[str]) -> None:
    groups = collections.defaultdict(list)
    for name in names:
        groups[normalize_name(name)].append(name)
    if duplicates := [" and ".join(dict.fromkeys(x)) for x in groups.values() if len(x) > 1]:
        raise UserError(f"{message} {format_truncated_list(duplicates)}. Keep one of each.")
