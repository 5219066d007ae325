"""A user's own labelled images."""

import dataclasses
from pathlib import Path

from ieam_jax.data import (
    attributes,
    collection,
    duplicates,
    few_shot_splitting,
    manifests,
    split_names,
    table_matching,
    zero_shot_splitting,
)
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, ZERO_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.listing import Listing, create_listing, read_listing
from ieam_jax.data.records import NamedRecords, Records
from ieam_jax.data.splits import FewShotSplits, ZeroShotSplits
from ieam_jax.data.thumbnails import group_images
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils.console import logger

_FIELD = "data.source"


@ZERO_SHOT_DATASETS.register("custom")
def build_zero_shot(request: DatasetRequest) -> Dataset[ZeroShotSplits]:
    """Classes with a row and no images are unseen. Their labels follow those of the others."""
    source, listing = _list_images(request)
    if not request.attributes:
        raise UserError(
            "Give a table of the classes' attributes as --config.data.attributes=FILE. "
            f"`ieam-jax attributes {source}` writes a blank one."
        )
    table = attributes.read_table(
        request.attributes, known_classes=listing.class_names, reader_version=request.reader_version
    )
    table_matching.match_rows(listing.class_names, table)  # Fails before the images are read.
    records, listing = _prepare_images(source, listing, request)

    rows = table_matching.match_rows(listing.class_names, table)
    unseen_names = [table.class_names[row] for row in rows[len(listing.class_names) :]]
    table_matching.report_likely_typos(listing.class_names, unseen_names)
    splits, unmeasured = zero_shot_splitting.split_images(listing, unseen_names, table.values[rows])
    seen_labels = set(splits.get_classes(splits.final_train).tolist())
    for title, is_seen in ("Seen", True), ("Unseen", False):
        names = [x for n, x in enumerate(splits.class_names) if (n in seen_labels) == is_seen]
        logger.info(f"{title} classes: {format_truncated_list(names, 50) or 'none'}.")
    return Dataset(
        "custom", records, splits, table.attribute_names, is_user_data=True, unmeasured=unmeasured
    )


@FEW_SHOT_DATASETS.register("custom")
def build_few_shot(request: DatasetRequest) -> Dataset[FewShotSplits]:
    records, listing = _prepare_images(*_list_images(request), request)
    logger.info(f"Classes: {format_truncated_list(listing.class_names, 50)}.")
    splits, unmeasured = few_shot_splitting.split_images(listing, request.episodes)
    return Dataset("custom", records, splits, is_user_data=True, unmeasured=unmeasured)


def _list_images(request: DatasetRequest) -> tuple[Path, Listing]:
    if (source := request.source) is None:
        raise UserError(
            f"Give your images as --config.{_FIELD}=DIRECTORY, with one directory per class."
        )
    listing = read_listing(source, _FIELD, request.class_depth, request.reader_version)
    _check_listing(source, listing)
    return source, listing


def _check_listing(source: Path, listing: Listing) -> None:
    if len(listing.class_names) < 2:
        classes = f"only one class, {listing.class_names[0]}" if listing.images else "no class"
        advice = ""
        if not manifests.is_manifest(source):
            advice = " Give the directory that contains the class directories."
            advice += manifests.suggest_manifest(source, _FIELD)
        raise UserError(f"{source} has usable images of {classes}. Two are needed.{advice}")
    splits = {image.split for image in listing.images}
    if len(splits) > 1 and split_names.TRAIN not in splits:
        raise UserError(f"{source} has a validation and a test split, but no training split.")


def _prepare_images(
    source: Path, listing: Listing, request: DatasetRequest
) -> tuple[Records, Listing]:
    """The records, and the listing without exact copies and with its groups."""
    records = collection.prepare_listed_images(
        "custom", _FIELD, source, listing.root, listing.names
    )
    records.get_indices(listing.names)
    images = listing.images
    if request.reader_version > 1:
        images = duplicates.remove_conflicts(source, images, records.digests)
    images = duplicates.remove_copies(source, images, records.digests)
    listing = create_listing(listing.root, images)
    _check_listing(source, listing)
    if (test_count := len(listing.get_user_splits()[1])) > 0:
        logger.info(f"Using the split of {source}, with {test_count:,} images to test on.")
    if request.split_version > 1:
        groups = group_images(NamedRecords(records, listing.names), listing.labels)
        listing = dataclasses.replace(listing, groups=groups)
    return records, listing
