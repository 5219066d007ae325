"""A user's own split, for either task."""

from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ieam_jax.data import few_shot_splitting, zero_shot_splitting
from ieam_jax.data.datasets import EpisodeRequirements
from ieam_jax.data.labelled_image import LabelledImage
from ieam_jax.data.listing import create_listing

EPISODES = EpisodeRequirements(ways=2, images_per_class=3)


def create_test_listing(counts):
    """`counts` has each class's number of train, val and test images."""
    images = [
        LabelledImage(f"{split}/{label:02}/{n}", f"{label:02}", split)
        for label, row in enumerate(counts)
        for split, count in zip(("train", "val", "test"), row, strict=True)
        for n in range(count)
    ]
    return create_listing(Path(), images)


def split_zero_shot(counts):
    return zero_shot_splitting.split_images(create_test_listing(counts), [], np.eye(len(counts)))


def split_few_shot(counts):
    return few_shot_splitting.split_images(create_test_listing(counts), EPISODES)


def summarize(splits, *fields):
    """For each field, the user's splits that its images come from, and their count."""
    subsets = ([splits.images[n].split("/")[0] for n in getattr(splits, x)] for x in fields)
    return [("+".join(sorted(set(names))), len(names)) for names in subsets]


def test_zero_shot_split_with_unseen_classes_is_used_as_given():
    splits, unmeasured = split_zero_shot([(3, 1, 1)] * 2 + [(0, 2, 0), (0, 0, 4)])
    assert unmeasured is None
    assert summarize(splits, "train", "val_seen", "val", "test_seen", "test_unseen") == [
        *(("train+val", 8), ("val", 2), ("val", 2), ("test", 2), ("test", 4))
    ]


def test_zero_shot_split_with_shared_classes_tests_only_on_test_images():
    splits, unmeasured = split_zero_shot([(4, 0, 2)] * 10)
    assert unmeasured is None
    assert summarize(splits, "train", "val", "test_seen", "test_unseen", "final_train") == [
        *(("train", 24), ("train", 8), ("test", 16), ("test", 4), ("train", 40))
    ]


def test_few_shot_split_with_shared_classes_gives_support_and_queries(capsys):
    splits, unmeasured = split_few_shot([(3, 2, 1)] * 2 + [(0, 0, 1)])
    assert unmeasured is None
    assert summarize(splits, "support", "val", "test") == [("train", 6), ("val", 4), ("test", 2)]
    assert "no training image: 02." in capsys.readouterr().err


def test_validation_split_is_the_test_if_there_is_no_other():
    splits, _ = split_few_shot([(3, 2, 0)] * 2)
    assert summarize(splits, "val", "test", "final_train") == [("", 0), ("val", 4), ("train", 6)]


def test_few_shot_split_with_disjoint_classes_gives_episodes():
    splits, unmeasured = split_few_shot([(3, 0, 0), (0, 3, 0), (0, 0, 3)] * 2)
    assert (unmeasured, splits.support, len(splits.final_train)) == (None, None, 18)
    assert summarize(splits, "base", "val", "novel") == [("train", 6), ("val", 6), ("test", 6)]
    splits, _ = split_few_shot([(3, 0, 3), (0, 0, 3), (0, 0, 3)])  # One class is in both.
    assert splits.get_classes(splits.novel).tolist() == [1, 2]
    assert "takes 2 test classes" in split_few_shot([(3, 0, 0), (0, 0, 3)])[1]


@settings(max_examples=150)
@given(st.lists(st.tuples(*[st.sampled_from([0, 0, 1, 6])] * 3).filter(any), max_size=16))
def test_no_user_test_image_is_trained_on(counts):
    counts = [(1, 0, 0), (2, 0, 1), *counts]
    splits, unmeasured = split_zero_shot(counts)
    is_test = np.char.startswith(splits.images, "test")
    assert not is_test[np.concatenate([splits.trainval, splits.final_train])].any()
    assert set(np.flatnonzero(is_test)) <= set(splits.test)
    train, val, unseen = (
        set(splits.labels[x]) for x in (splits.train, splits.val, splits.test_unseen)
    )
    assert train and not train & val and not unseen & (train | val)
    assert set(splits.labels[splits.test_seen]) <= train | val
    assert unmeasured or (unseen and len(splits.test_seen))

    splits, _ = split_few_shot(counts)
    assert is_test[splits.test].all() and not set(splits.test) & set(splits.base)
    if splits.support is None:
        assert not set(splits.labels[splits.test]) & set(splits.labels[splits.base])
    else:
        assert not set(splits.test) & {*splits.support, *splits.final_train}
