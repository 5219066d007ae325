"""Finds the files that a manifest lists.

All rows of a split resolve against one directory, so that a missing train/1.jpg is never replaced
by test/1.jpg.
"""

import collections
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

from ieam_jax.data import image_formats, split_names
from ieam_jax.data.inventory import Inventory, report_skipped
from ieam_jax.data.labelled_image import LabelledImage
from ieam_jax.errors import UserError, format_truncated_list

_CLASS_DIRECTORY = "<class>"

# By base directory, the file that each row resolves to. Rows are keyed by their index.
Resolutions = dict[str, dict[int, str]]


def resolve_paths(manifest: Path, rows: Sequence[LabelledImage]) -> list[LabelledImage]:
    """Replaces each listed path with the file's path from the manifest's directory."""
    by_split = collections.defaultdict(list)
    for row in rows:
        by_split[row.split].append(row._replace(name=_normalize_path(row.name)))
    images = [image for group in by_split.values() for image in _resolve_split(manifest, group)]
    _report_unlisted_images(manifest, {image.name for image in images})
    return images


def _normalize_path(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


def _resolve_split(manifest: Path, rows: Sequence[LabelledImage]) -> list[LabelledImage]:
    best: dict[int, str] = {}
    for resolutions in _iterate_resolutions(manifest.parent, rows):
        if complete := {base: x for base, x in resolutions.items() if len(x) == len(rows)}:
            names = complete[_choose_base(manifest, rows[0].split, complete)]
            return [row._replace(name=names[index]) for index, row in enumerate(rows)]
        best = max([best, *resolutions.values()], key=len)
    missing = [row.name for index, row in enumerate(rows) if index not in best]
    raise UserError(
        f"{len(missing):,} image(s) that {manifest} lists were not found: "
        f"{format_truncated_list(missing, 3)}. Paths must be absolute, or all relative to "
        f"{manifest.absolute().parent} or to one directory in it."
    )


def _iterate_resolutions(root: Path, rows: Sequence[LabelledImage]) -> Iterator[Resolutions]:
    """The candidates in order of precedence. Only the second walks the directory."""
    yield _resolve_against(root, ".", rows)
    yield _search_subdirectories(root, rows)
    yield _resolve_against(root, "..", rows)  # The manifest may be in annotations/.
    yield _resolve_against(root, "../images", rows)


def _resolve_against(root: Path, base: str, rows: Sequence[LabelledImage]) -> Resolutions:
    names = (_normalize_path(posixpath.join(base, row.name)) for row in rows)
    return {base: {index: name for index, name in enumerate(names) if (root / name).is_file()}}


def _search_subdirectories(root: Path, rows: Sequence[LabelledImage]) -> Resolutions:
    """Matches the ends of the paths below `root`, with or without their file extensions."""
    files_by_basename = collections.defaultdict(list)
    for name in Inventory(root).iterate_images():
        for form in name, posixpath.splitext(name)[0]:
            files_by_basename[posixpath.basename(form)].append((f"/{form}", name))
    resolutions = collections.defaultdict[str, dict[int, str]](dict)
    for index, row in enumerate(rows):
        for form, name in files_by_basename.get(posixpath.basename(row.name), ()):
            if not form.endswith(suffix := f"/{row.name}"):
                continue
            base = form.removesuffix(suffix)
            bases = [base]
            if base.endswith(class_suffix := f"/{row.class_name}"):
                bases.append(f"{base.removesuffix(class_suffix)}/{_CLASS_DIRECTORY}")
            for base in bases:
                if (other := resolutions[base.lstrip("/")].setdefault(index, name)) != name:
                    raise UserError(
                        f"'{row.name}' could be {root / other} or {root / name}. Add the file "
                        "extensions to the manifest."
                    )
    return resolutions


def _choose_base(manifest: Path, split: str | None, complete: Resolutions) -> str:
    """Of several directories with all the files, takes the one that is named after the split."""
    split = split or split_names.parse_split_name(manifest.stem.removesuffix("_labels"))
    named = [x for x in complete if split in map(split_names.parse_split_name, x.split("/"))]
    bases = named if split and named else list(complete)
    if any(complete[base] != complete[bases[0]] for base in bases):
        raise UserError(
            f"The images that {manifest} lists exist in more than one directory: "
            f"{format_truncated_list(sorted(bases))}. Add the directory to the paths."
        )
    return bases[0]


def _report_unlisted_images(manifest: Path, names: set[str]) -> None:
    directories = sorted({posixpath.dirname(name) for name in names})
    siblings = (
        posixpath.join(directory, path.name)
        for directory in directories
        for path in sorted((manifest.parent / directory).iterdir())
        if image_formats.has_image_extension(path.name) and not path.name.startswith(".")
    )
    report_skipped(manifest, "image(s) without a label", [x for x in siblings if x not in names])
