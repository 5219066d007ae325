"""Folds in which every class with images takes turns as an unseen one."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from ieam_jax.evaluation.held_out import FoldModel, HeldOut, choose_kept_count, concatenate_rows
from ieam_jax.evaluation.samples import Sample
from ieam_jax.evaluation.unknown import compute_references
from ieam_jax.utils.neighbors import sort_by_content
from ieam_jax.weights.backbone import Readout
from ieam_jax.zsl.classes import Classes
from ieam_jax.zsl.heads import FeatureHead

_MAX_CLASS_FOLDS, _MIN_FOLDS = 10, 8
_MAX_VALUES_FOR_MANY_FOLDS, _FEW_CLASS_FOLDS = 2**23, 5


@dataclasses.dataclass(frozen=True)
class Fold:
    """Images and classes, in the sample's numbering."""

    train: np.ndarray
    held_out: np.ndarray
    seen: np.ndarray
    unseen: np.ndarray


class Folds:
    """Each fold holds out some classes, and some groups of each other class.

    Args:
        attributes: by the labels of the sample's input. Rows without images are the unseen classes.
    """

    def __init__(
        self,
        sample: Sample,
        attributes: np.ndarray,
        head_class: type[FeatureHead],
        readout: Readout,
    ) -> None:
        self.sample, self.head_class, self._readout = sample, head_class, readout
        unseen = np.setdiff1d(np.arange(len(attributes)), sample.classes)
        self.classes = np.concatenate([sample.classes, unseen[sort_by_content(attributes[unseen])]])
        self.unseen_count, self._attributes = len(unseen), attributes[self.classes]
        self._folds = list(self._split())
        self._summarize = functools.cache(self._summarize_fold)

    def __len__(self) -> int:
        return len(self._folds)

    def predict(self, settings: object, fold_count: int | None = None) -> HeldOut:
        """The rows of the first `fold_count` folds, with no γ subtracted."""
        indices = range(len(self))[:fold_count]
        return concatenate_rows(self._predict_fold(index, settings) for index in indices)

    def _predict_fold(self, index: int, settings: object) -> HeldOut:
        fold, sample = self._folds[index], self.sample
        summary, references = self._summarize(index)
        head = self.head_class.fit(summary, self._attributes[fold.seen], settings, self._readout)
        classes = Classes(self._attributes, fold.seen, fold.unseen, head)
        model = FoldModel(classes.score, classes.candidates, references, fold.unseen)
        rows = fold.held_out
        kept_count = choose_kept_count(4 * len(sample.labels), len(self.classes))
        return model.predict(sample.features[rows], rows, sample.labels[rows], kept_count)

    def _summarize_fold(self, index: int) -> tuple[object, np.ndarray]:
        fold = self._folds[index]
        features = self.sample.features[fold.train]
        labels = np.searchsorted(fold.seen, self.sample.labels[fold.train])
        summary = self.head_class.summarize(features, labels, self._readout)
        return summary, compute_references(features, labels)

    def _split(self) -> Iterator[Fold]:
        sample, class_count = self.sample, len(self.sample.classes)
        is_large = sample.features.size > _MAX_VALUES_FOR_MANY_FOLDS or class_count > 500
        period = min(class_count, _FEW_CLASS_FOLDS if is_large else _MAX_CLASS_FOLDS)
        repeat_count = 1 if is_large else -(-_MIN_FOLDS // period)
        # A group is held out in one of the folds in which its class is seen.
        repeat, offset = np.divmod(sample.groups % (repeat_count * (period - 1)), period - 1)
        image_folds = repeat * period + (sample.labels + 1 + offset) % period
        image_folds[~sample.is_scorable] = -1
        for index in range(period * repeat_count):
            hidden = np.arange(index % period, class_count, period)
            seen = np.setdiff1d(np.arange(class_count), hidden)
            if not np.ptp(self._attributes[seen], axis=0).any():  # Nothing could be learned.
                hidden, seen = hidden[:0], np.arange(class_count)
            # The real unseen classes compete too, so that as many do as in the final model.
            offsets = np.arange(self.unseen_count - len(hidden))
            rivals = (index + offsets) % max(self.unseen_count, 1)
            is_held_out = np.isin(sample.labels, hidden) | (image_folds == index)
            if is_held_out.any():
                train, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
                yield Fold(train, held_out, seen, np.union1d(hidden, class_count + rivals))
