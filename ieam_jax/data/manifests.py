"""Tables that give each image's path, label and, optionally, split."""

import collections
import posixpath
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ieam_jax.data import image_formats, manifest_paths, sources, split_names, spreadsheets
from ieam_jax.data.inventory import Inventory, report_skipped
from ieam_jax.data.labelled_image import LabelledImage
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils.console import logger

ROBOFLOW = "_classes.csv"

_EXTENSIONS = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".xls", ".ods")
_MAX_HEADER_ROW = 20
# These match lowercase column titles without separators. An earlier pattern takes precedence.
_PATH_TITLES = (
    r"(image|img|file|photo|relative|full)*paths?",
    r"(image|img|photo|picture)(file)?(s|name|id)?|file(s|names?|id)?|fname",
    r"id(code)?|name",
)
_LABEL_TITLES = (
    r"(class|label|classlabel|target)(e?s|names?)?",
    r"category(name)?|species|breed|diagnosis|dx",
    r"(class|label|category)(id|idx|index)|y",
)
_SPLIT_TITLES = r"(data)?(split|set)|subset|partition|usage|phase"
_TRAINING_FLAG_TITLE = r"istrain(ing)?(image|img)?"
_FLAGS = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}

Columns = dict[str, list[str]]  # The cells of each column, by its title.


def has_table_extension(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS)


def is_manifest(source: Path) -> bool:
    return has_table_extension(source.name) and source.is_file()


def suggest_manifest(source: Path, field: str) -> str:
    """A sentence for an error about images whose directories give no labels."""
    tables = sorted(filter(is_manifest, source.iterdir())) if source.is_dir() else []
    tables.sort(key=lambda path: (path.suffix == ".txt", "train" not in path.name.lower()))
    example = f", such as {tables[0]}" if tables else ""
    if source.is_file():
        example = ", after unpacking the archive"
    return f" If a table has the labels, give that file as {field}{example}."


def read_manifest(path: Path) -> list[LabelledImage]:
    """The images by their paths from the manifest's directory."""
    return manifest_paths.resolve_paths(path, _parse_table(path, spreadsheets.read_rows(path)))


def read_class_tables(inventory: Inventory) -> dict[str, list[str]]:
    """Takes Roboflow's tables out of `inventory`, and returns each image's classes in them."""
    tables = [name for name in inventory.other_files if posixpath.basename(name) == ROBOFLOW]
    if not tables:
        return {}
    classes = collections.defaultdict(list)
    for name, content in sources.read_named_files(inventory.source, tables):
        inventory.other_files.remove(name)
        with tempfile.TemporaryDirectory() as directory:  # The source may be an archive.
            (copy := Path(directory, ROBOFLOW)).write_bytes(content)
            rows = spreadsheets.read_rows(copy)
        for image in _parse_table(inventory.source / name, rows):
            classes[posixpath.join(posixpath.dirname(name), image.name)].append(image.class_name)
    return classes


def _parse_table(path: Path, rows: Sequence[spreadsheets.Row]) -> list[LabelledImage]:
    """One item per label of each row, with the path as it is written."""
    numbers, columns = _split_columns(path, rows)
    names = columns.pop(_find_path_column(path, columns))
    if "" in names:
        raise UserError(f"Row {numbers[names.index('')]} of {path} has no image path.")
    splits = _pop_splits(path, numbers, columns)
    images, unlabelled = [], []
    for name, labels, split in zip(names, _get_labels(path, columns), splits, strict=True):
        if labels and split != split_names.UNLABELLED:
            images += [LabelledImage(name, label, split) for label in labels]
        else:
            unlabelled.append(name)
    report_skipped(path, "row(s) without a label", unlabelled)
    return images


def _split_columns(path: Path, rows: Sequence[spreadsheets.Row]) -> tuple[list[int], Columns]:
    """The numbers of the rows below the header, and the non-empty columns."""
    top = [cells for _, cells in rows[:_MAX_HEADER_ROW]]
    has_path = [any(map(image_formats.has_image_extension, cells)) for cells in top]
    above = top[: has_path.index(True)] if any(has_path) else top
    # The header is the widest row above the paths. A title can be as wide, but comes before it.
    candidates = [
        (sum(map(bool, cells)), index)
        for index, cells in enumerate(above)
        if any(has_path) or any(_match_titles(x, cells) for x in _PATH_TITLES)
    ]
    width, index = max(candidates, default=(0, 0))
    if width >= 2:
        header, body = top[index], rows[index + 1 :]
    elif any(has_path):
        header, body = [], rows[len(above) :]
    else:
        header, body = [], []
    if not body:
        raise UserError(
            f"{path} lists no images. A manifest has a header such as 'path,label', and a row "
            "per image. Give an attribute table as data.attributes."
        )
    columns: Columns = {}
    for index in range(max(len(cells) for _, cells in body)):
        title = "".join(header[index : index + 1]) or f"column {index + 1}"
        cells = ["".join(row[index : index + 1]) for _, row in body]
        if any(cells) and columns.setdefault(title, cells) != cells:
            raise UserError(f"{path} has two columns named '{title}'. Rename one.")
    return [number for number, _ in body], columns


def _match_titles(pattern: str, titles: Sequence[str] | Columns) -> list[str]:
    return [x for x in titles if re.fullmatch(pattern, re.sub(r"[\W_]", "", x.lower()))]


def _find_path_column(path: Path, columns: Columns) -> str:
    with_extensions = [
        title
        for title, cells in columns.items()
        if 2 * sum(map(image_formats.has_image_extension, cells)) >= len(cells)
    ]
    for pattern in _PATH_TITLES:
        if titles := _match_titles(pattern, with_extensions or columns):
            return titles[0]
    if len(with_extensions) != 1:
        raise _create_column_error(path, "path", columns)
    return with_extensions[0]


def _pop_splits(path: Path, numbers: Sequence[int], columns: Columns) -> Sequence[str | None]:
    """Removes the split column, which its values identify, and returns each row's split."""
    titled = _match_titles(_SPLIT_TITLES, columns)
    untitled = _match_titles(r"column\d+", columns) if len(columns) > 1 else []
    for title in titled + untitled:
        splits = [split_names.parse_split_name(cell) for cell in columns[title]]
        if all(splits):
            del columns[title]
            return splits
        if title in titled and (any(splits) or title.lower() == "split"):
            index = splits.index(None)
            raise UserError(
                f"'{title}' is '{columns[title][index]}' in row {numbers[index]} of {path}. "
                "Expected train, val or test."
            )
    for title in _match_titles(_TRAINING_FLAG_TITLE, columns):
        if flags := _parse_flags(columns[title]):
            del columns[title]
            return [split_names.TRAIN if flag else split_names.TEST for flag in flags]
    return [None] * len(numbers)


def _parse_flags(cells: Sequence[str]) -> list[bool] | None:
    flags = [_FLAGS[cell.lower()] for cell in cells if cell.lower() in _FLAGS]
    return flags if len(flags) == len(cells) else None


def _get_labels(path: Path, columns: Columns) -> list[list[str]]:
    """Each row's labels, from one column or from a one-hot column per class."""
    flags = {title: x for title, cells in columns.items() if (x := _parse_flags(cells))}
    has_generic_title = bool(_match_titles(_LABEL_TITLES[0], columns))
    may_be_one_hot = path.name == ROBOFLOW or (len(columns) > 1 and not has_generic_title)
    if may_be_one_hot and len(flags) == len(columns) > 0:
        titles = [title for title in flags if title != "Unlabeled"]  # Roboflow adds that column.
        row_count = len(next(iter(flags.values())))
        return [[x for x in titles if flags[x][index]] for index in range(row_count)]
    return [[cell] if cell else [] for cell in columns[_find_label_column(path, columns)]]


def _find_label_column(path: Path, columns: Columns) -> str:
    tiers = [titles for x in _LABEL_TITLES if (titles := _match_titles(x, columns))]
    if not tiers:
        if len(columns) != 1:
            raise _create_column_error(path, "label", columns)
        (title,) = columns
        logger.info(f"Taking the labels from '{title}' in {path}.")
        return title

    def is_equivalent(left: str, right: str) -> bool:
        pairs = set(zip(columns[left], columns[right], strict=True))
        return len(pairs) == len(set(columns[left])) == len(set(columns[right]))

    first = tiers[0][0]
    if not all(is_equivalent(first, title) for title in tiers[0]):
        raise UserError(
            f"{path} has label columns that disagree: {format_truncated_list(tiers[0])}. "
            "Rename those that are not the label."
        )
    # Of a column of class numbers and an equivalent one of class names, take the names.
    equivalent = [title for tier in tiers for title in tier if is_equivalent(first, title)]
    return min(equivalent, key=lambda title: "".join(columns[title]).isdigit())


def _create_column_error(path: Path, role: str, columns: Columns) -> UserError:
    candidates = f" Its candidates are {format_truncated_list(list(columns))}." if columns else ""
    return UserError(f"{path} needs a non-empty column named '{role}'.{candidates}")
