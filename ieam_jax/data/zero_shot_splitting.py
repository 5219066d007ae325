"""Splits a user's images to measure a zero-shot model. The result is the same for every seed."""

import numpy as np

from ieam_jax.data.listing import Listing
from ieam_jax.data.splits import (
    ZeroShotSplits,
    describe_too_few,
    hold_out,
    remove_leaks,
    shuffle_classes,
)

# Zero-shot accuracy is measured if this many classes have this many images.
MIN_CLASSES, MIN_IMAGES = 10, 5
_HELD_OUT_FRACTION = 0.2
_MIN_HELD_OUT_CLASSES = 2


def split_images(
    listing: Listing, unseen_names: list[str], attributes: np.ndarray
) -> tuple[ZeroShotSplits, str | None]:
    """The splits, and the reason if they cannot measure zero-shot accuracy.

    What the user's split provides is used as given. The rest is held out from their training
    images: unseen test classes, validation classes, and test images of seen classes.
    """
    labels, groups = listing.labels, listing.groups
    user_val, user_test = listing.get_user_splits()
    pool = np.setdiff1d(np.arange(len(labels)), user_test)
    test_classes = np.setdiff1d(labels[user_test], labels[pool])
    val_classes = np.setdiff1d(labels[user_val], labels[np.setdiff1d(pool, user_val)])

    counted = np.arange(len(labels)) if not len(test_classes) else pool
    candidates = shuffle_classes(counted, labels, MIN_IMAGES, groups)
    candidates = candidates[np.isin(candidates, labels[pool]) & ~np.isin(candidates, val_classes)]
    class_count = len(candidates) + len(test_classes) + len(val_classes)
    held_count = max(round(_HELD_OUT_FRACTION * class_count), _MIN_HELD_OUT_CLASSES)
    unmeasured = None
    if not len(test_classes):
        if class_count < MIN_CLASSES:
            unmeasured = describe_too_few(MIN_CLASSES, MIN_IMAGES, class_count)
        else:
            testable = np.isin(candidates, labels[user_test]) | (not len(user_test))
            test_classes = candidates[testable][: min(held_count, len(candidates) // 2)]
            candidates = candidates[~np.isin(candidates, test_classes)]
            if not len(test_classes):
                unmeasured = f"There is no separate test: no test class has {MIN_IMAGES} images."
    if not unmeasured and not len(val_classes) and len(candidates) >= 3 * held_count:
        val_classes = candidates[:held_count]

    is_unseen = np.isin(labels, test_classes)
    test = user_test if len(user_test) else np.flatnonzero(is_unseen)
    pool, test_seen = pool[~is_unseen[pool]], test[~is_unseen[test]]
    if not unmeasured and not len(test_seen):
        test_seen = hold_out(pool, labels, _HELD_OUT_FRACTION, groups)
    pool = remove_leaks(np.setdiff1d(pool, test_seen), test_seen, labels, groups)
    is_val = np.isin(labels[pool], val_classes)
    val_seen = np.intersect1d(user_val, pool[~is_val])
    splits = ZeroShotSplits(
        listing.names,
        labels,
        listing.class_names + unseen_names,
        attributes,
        train=pool[~is_val],
        val=pool[is_val],
        test_seen=test_seen,
        test_unseen=test[is_unseen[test]],
        user_test=user_test if len(user_test) else None,
        val_seen=val_seen if len(val_seen) else None,
        groups=groups,
    )
    if not unmeasured and not len(test_seen):
        unmeasured = "There is no separate test: no seen class has a second image to test on."
    return splits, unmeasured
