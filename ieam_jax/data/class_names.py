"""Classes in words: a name per line, or a table of names and descriptions."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ieam_jax.data import attributes, spreadsheets
from ieam_jax.data.names import check_unique_names, normalize_name
from ieam_jax.errors import UserError

_TABLE_EXTENSIONS = (".csv", ".tsv", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_NAME_TITLES = ("class name", "name", "class", "label", "category", "species")
_DESCRIPTION_TITLES = ("description", "descriptions", "text", "definition")
_MAX_BYTES = 2**26

ClassNames = str | Path | Iterable[str] | Mapping[str, str]


def read_class_names(given: ClassNames, min_count: int = 2) -> dict[str, str]:
    """Each class's description, which may be empty. A string is a path."""
    source = "class_names"
    if isinstance(given, str | Path):
        source, pairs = str(given), _read_file(Path(given).expanduser())
    else:
        pairs = list(given.items()) if isinstance(given, Mapping) else [(x, "") for x in given]
    if not min_count <= len(pairs) <= attributes.MAX_CLASSES:
        raise UserError(
            f"{source} has {len(pairs):,} class(es), and needs {min_count} to "
            f"{attributes.MAX_CLASSES:,}. Give one per line."
        )
    check_unique_names(f"{source} has more than one entry for", (name for name, _ in pairs))
    return dict(pairs)


def _read_file(path: Path) -> list[tuple[str, str]]:
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        raise UserError(f"The class names {path} must be a file of at most 64 MiB.")
    rows = _read_rows(path)
    start, name_column, description_column = _find_columns(path, [cells for _, cells in rows])
    pairs = []
    for number, cells in rows[start:]:
        name, description = (
            dict(enumerate(cells)).get(x, "") for x in (name_column, description_column)
        )
        if not name:
            raise UserError(f"Row {number} of {path} has no class name.")
        pairs.append((name, description))
    return pairs


def _read_rows(path: Path) -> list[spreadsheets.Row]:
    if path.suffix.lower() in _TABLE_EXTENSIONS:
        delimiter = spreadsheets.detect_delimiter(path)
        return list(spreadsheets.iterate_rows(path, "," if delimiter == " " else delimiter))
    try:  # In a plain list, commas, spaces and quotes belong to the names.
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{path} is not text in UTF-8. Save it in that encoding.") from None
    return list(spreadsheets.number_rows(line.split("\t") for line in lines))


def _find_columns(path: Path, rows: list[list[str]]) -> tuple[int, int, int]:
    """The first row of classes, and the columns of names and descriptions. -1 is no column."""
    used = sorted({index for cells in rows for index, cell in enumerate(cells) if cell})
    for index, cells in enumerate(rows[: 5 if len(used) > 1 else 1]):
        titles = list(map(normalize_name, cells))
        if names := [titles.index(x) for x in _NAME_TITLES if x in titles]:
            descriptions = [titles.index(x) for x in _DESCRIPTION_TITLES if x in titles]
            others = [x for x in used if x > names[0]] if len(used) == 2 else []
            return index + 1, names[0], [*descriptions, *others, -1][0]
    if len(used) > 1 and all(re.fullmatch(r"\d+", cells[used[0]]) for cells in rows):
        used = used[1:]  # Row numbers.
    if len(used) > 2:
        raise UserError(f"{path} has {len(used)} columns. Title one `name` and one `description`.")
    name_column, description_column, *_ = *used, -1, -1
    return 0, name_column, description_column
