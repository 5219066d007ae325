"""Which images and classes each stage of a zero-shot run learns from."""

import dataclasses

import numpy as np

from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import ZeroShotSplits, hold_out, shuffle_classes
from ieam_jax.errors import UserError

_EMPTY = np.zeros(0, int)


@dataclasses.dataclass(frozen=True)
class StageSplit:
    """A stage's images, by index, and its classes, by label."""

    name: str
    train: np.ndarray
    validation: np.ndarray
    unseen_images: np.ndarray
    seen: np.ndarray
    unseen: np.ndarray


def split_select_stage(dataset: Dataset[ZeroShotSplits], holdout: float) -> StageSplit:
    """The validation classes serve as the unseen ones."""
    splits = dataset.splits
    held_out = splits.val_seen
    if held_out is None:
        held_out = hold_out(splits.train, splits.labels, holdout, splits.groups)
    if not len(held_out):
        raise UserError(
            "No training class has a second image to validate on. Fix the settings instead, with "
            "score.gamma and, in a recipe that trains, select.length=False."
        )
    train, validation = np.setdiff1d(splits.train, held_out), np.concatenate([held_out, splits.val])
    return _create_split("select", splits, train, validation, splits.val)


def split_final_stage(dataset: Dataset[ZeroShotSplits]) -> StageSplit:
    """What the test measures. Without a test, it is the refit stage."""
    splits = dataset.splits
    if dataset.unmeasured:
        return split_refit_stage(dataset)
    return _create_split("final", splits, splits.trainval, _EMPTY, splits.test_unseen)


def split_refit_stage(dataset: Dataset[ZeroShotSplits]) -> StageSplit:
    """All of a user's images but their own test split. The classes that have none are unseen."""
    splits = dataset.splits
    stage = _create_split("all", splits, splits.final_train, _EMPTY, _EMPTY)
    unseen = np.setdiff1d(range(len(splits.class_names)), stage.seen)
    return dataclasses.replace(stage, unseen=unseen)


def split_holdout_stage(dataset: Dataset[ZeroShotSplits]) -> StageSplit | None:
    """A fifth of a user's classes as unseen ones, and a quarter of the others' groups, if any."""
    splits = dataset.splits
    images, labels, groups = splits.final_train, splits.labels, splits.get_groups()
    classes = shuffle_classes(images, labels, 1, groups)
    hidden_count = max(len(classes) // 5, 1)
    if not np.ptp(splits.attributes[classes[hidden_count:]], axis=0).any():
        hidden_count = 0
    is_hidden = np.isin(labels[images], classes[:hidden_count])
    held_out = hold_out(images[~is_hidden], labels, 0.25, groups)
    train, hidden = np.setdiff1d(images[~is_hidden], held_out), images[is_hidden]
    split = _create_split("holdout", splits, train, np.concatenate([held_out, hidden]), hidden)
    return split if len(held_out) else None


def _create_split(
    name: str, splits: ZeroShotSplits, train: np.ndarray, validation: np.ndarray, unseen: np.ndarray
) -> StageSplit:
    return StageSplit(name, train, validation, unseen, *map(splits.get_classes, (train, unseen)))
