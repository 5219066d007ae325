"""Splits a user's images to measure a few-shot model. The result is the same for every seed."""

import numpy as np

from ieam_jax.data.datasets import EpisodeRequirements
from ieam_jax.data.listing import Listing
from ieam_jax.data.splits import (
    FewShotSplits,
    describe_too_few,
    remove_leaks,
    select_representatives,
    shuffle_classes,
)
from ieam_jax.errors import format_truncated_list
from ieam_jax.utils.console import logger


def split_images(
    listing: Listing, episodes: EpisodeRequirements
) -> tuple[FewShotSplits, str | None]:
    """The splits, and the reason if they cannot measure accuracy."""
    val, test = listing.get_user_splits()
    train = np.setdiff1d(np.arange(len(listing.labels)), np.union1d(val, test))
    if not len(test):
        return _split_classes(listing, episodes)
    is_trained = np.isin(listing.labels, listing.labels[train])
    if is_trained[test].mean() >= 0.5:
        return _use_image_split(listing, is_trained, train, val, test), None
    _report_unscored_classes(listing, test[is_trained[test]], "training images, unlike the others")
    return _use_class_split(listing, episodes, train, val, test[~is_trained[test]])


def _split_classes(
    listing: Listing, episodes: EpisodeRequirements
) -> tuple[FewShotSplits, str | None]:
    """Episodes come from the classes that are large enough. If nothing trains, from all of them."""
    labels, groups = listing.labels, listing.groups
    classes = shuffle_classes(np.arange(len(labels)), labels, episodes.images_per_class, groups)
    part_count = 4 if episodes.is_training else 1  # Half base, a quarter val, a quarter novel.
    held_count, unmeasured = len(classes) // part_count, None
    if len(classes) < (min_classes := episodes.ways * part_count):
        held_count = 0
        unmeasured = describe_too_few(min_classes, episodes.images_per_class, len(classes))
    is_novel = np.isin(labels, classes[:held_count])
    is_val = np.isin(labels, classes[held_count : 2 * held_count])
    base, val, novel = map(np.flatnonzero, (~is_novel & ~is_val, is_val, is_novel))
    return _create_episode_splits(listing, base, val, novel), unmeasured


def _use_image_split(
    listing: Listing, has_support: np.ndarray, train: np.ndarray, val: np.ndarray, test: np.ndarray
) -> FewShotSplits:
    """The splits share their classes: training images are the support, and the others queries."""
    _report_unscored_classes(listing, np.flatnonzero(~has_support), "no training image")
    train = remove_leaks(train, test, listing.labels, listing.groups)
    return FewShotSplits(
        listing.names,
        listing.labels,
        listing.class_names,
        base=train,
        val=val[has_support[val]],
        novel=test[has_support[test]],
        user_test=test[has_support[test]],
        support=train,
        groups=listing.groups,
    )


def _use_class_split(
    listing: Listing,
    episodes: EpisodeRequirements,
    train: np.ndarray,
    val: np.ndarray,
    test: np.ndarray,
) -> tuple[FewShotSplits, str | None]:
    """The test classes are new, as in a few-shot benchmark: episodes are drawn within a split."""
    labels, min_images = listing.labels, episodes.images_per_class

    def select_large_classes(split: np.ndarray) -> tuple[np.ndarray, int]:
        classes = shuffle_classes(split, labels, min_images, listing.groups)
        is_large = np.isin(labels[split], classes)
        _report_unscored_classes(listing, split[~is_large], f"fewer than {min_images} images")
        return split[is_large][: None if len(classes) >= episodes.ways else 0], len(classes)

    (val, _), (novel, class_count) = map(select_large_classes, (val, test))
    if not len(novel):
        splits = _create_episode_splits(listing, np.arange(len(labels)), novel, novel)
        return splits, describe_too_few(episodes.ways, min_images, class_count, "test classes")
    return _create_episode_splits(listing, train, val, novel), None


def _create_episode_splits(
    listing: Listing, base: np.ndarray, val: np.ndarray, novel: np.ndarray
) -> FewShotSplits:
    """Episodes draw on one image of each group, so that no query repeats a support image."""
    val, novel = (select_representatives(split, listing.groups) for split in (val, novel))
    arguments = listing.names, listing.labels, listing.class_names
    return FewShotSplits(*arguments, base, val, novel, groups=listing.groups)


def _report_unscored_classes(listing: Listing, indices: np.ndarray, reason: str) -> None:
    if names := [listing.class_names[label] for label in np.unique(listing.labels[indices])]:
        logger.warning(
            f"{len(names):,} class(es) are not scored, since they have {reason}: "
            f"{format_truncated_list(names, 20)}."
        )
