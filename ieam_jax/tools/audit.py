"""The `audit` command: a table of the images that deserve a second look."""

import csv
from pathlib import Path
from typing import IO

import numpy as np

from ieam_jax.data import listing
from ieam_jax.data.image_sources import ImageList
from ieam_jax.data.near_duplicates import find_near_duplicates, group_pairs
from ieam_jax.data.thumbnails import compare_thumbnails, load_thumbnails
from ieam_jax.errors import UserError
from ieam_jax.evaluation.audit import Finding, find_issues
from ieam_jax.fewshot.cross_validation import cross_validate
from ieam_jax.fewshot.heads import Whitened
from ieam_jax.runs.encoding import Encoder
from ieam_jax.utils import files

EXTENSIONS = (".csv", ".tsv")
_COLUMNS = ("path", "issue", "label", "suggested_label", "duplicate_of", "severity")

Row = tuple[str, ...]


def audit_source(source: Path, encoder: Encoder, class_depth: int | None = None) -> list[Row]:
    """Every listed image takes part, whatever its split, and even if it is in two classes."""
    listed = listing.read_listing(source, "The source", class_depth)
    paths_by_name = listing.load_paths(listed)
    paths, names = [paths_by_name[name] for name in listed.names], listed.class_names
    is_readable = ImageList(paths).find_readable()
    rows: list[Row] = [
        (str(paths[index]), "unreadable", names[listed.labels[index]], "", "", "1.000")
        for index in np.flatnonzero(~is_readable)
    ]
    paths, labels = [paths[x] for x in np.flatnonzero(is_readable)], listed.labels[is_readable]
    if len(np.unique(labels)) < 2:
        raise UserError(f"{source} has readable images of fewer than two classes.")
    images = ImageList(paths)
    pairs = compare_thumbnails(load_thumbnails(images, len(paths)), labels)
    return rows + [
        (
            str(paths[finding.index]),
            finding.issue,
            names[labels[finding.index]],
            "" if finding.suggested_label is None else names[finding.suggested_label],
            "" if finding.other is None else str(paths[finding.other]),
            f"{finding.severity:.3f}",
        )
        for finding in audit_features(encoder.encode(images), labels, pairs)
    ]


def audit_features(features: np.ndarray, labels: np.ndarray, pairs: np.ndarray) -> list[Finding]:
    """`pairs` are the near-duplicates that are known from their pixels."""
    pairs = np.vstack([pairs, find_near_duplicates(features, labels)])
    names = list(map(str, range(labels.max() + 1)))
    validation = cross_validate(Whitened(), features, labels, names, group_pairs(pairs, labels))
    return find_issues(labels, pairs, validation)


def write_table(rows: list[Row], file: IO[str], extension: str) -> None:
    writer = csv.writer(file, delimiter="\t" if extension == ".tsv" else ",", lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows(map(files.escape_csv_formula, row) for row in rows)


def is_audit_table(path: Path) -> bool:
    first_line = files.read_prefix(path, 256).decode(errors="replace").partition("\n")[0]
    return first_line.replace("\t", ",") == ",".join(_COLUMNS)
