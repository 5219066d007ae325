"""Stratified group cross-validation of a few-shot head, with all classes as candidates."""

from collections.abc import Sequence

import numpy as np

from ieam_jax.evaluation.cross_validation import CrossValidation, analyze_predictions
from ieam_jax.evaluation.held_out import FoldModel, HeldOut, choose_kept_count, concatenate_rows
from ieam_jax.evaluation.samples import Sample, create_sample
from ieam_jax.evaluation.unknown import compute_references
from ieam_jax.fewshot.fitting import create_score_fn, fit_head
from ieam_jax.fewshot.heads.base import Head

# Many folds are nearly leave-one-out, which has no random split to average over.
_MANY_FOLDS, _FEW_FOLDS = 20, 5
_MAX_IMAGES_FOR_MANY_FOLDS = 500


def cross_validate(
    head: Head,
    features: np.ndarray,
    labels: np.ndarray,
    names: Sequence[str],
    groups: np.ndarray | None = None,
    *,
    max_fold_count: int | None = None,
) -> CrossValidation | None:
    """None if no class has two groups. One fold, by `max_fold_count`, is enough to calibrate."""
    sample = create_sample(features, labels, groups)
    if not sample.is_scorable.any():
        return None
    return analyze_predictions(
        predict_folds(head, sample, max_fold_count),
        sample.labels,
        sample.groups,
        [names[label] for label in sample.classes],
        method="folds",
        fitted_fraction=1 - 1 / _choose_fold_count(head, sample),
        default_scale=head.default_scale,
    ).with_numbering(sample.indices, sample.classes)


def predict_folds(head: Head, sample: Sample, max_fold_count: int | None = None) -> HeldOut:
    """A row for each scorable image, in the sample's numbering."""
    # A class's groups are consecutive, so they fall into different folds.
    folds = np.where(sample.is_scorable, sample.groups % _choose_fold_count(head, sample), -1)
    return concatenate_rows(
        predict_held_out(head, sample.features, sample.labels, folds == fold)
        for fold in np.unique(folds[folds >= 0])[:max_fold_count]
    )


def predict_held_out(
    head: Head, features: np.ndarray, labels: np.ndarray, is_held_out: np.ndarray
) -> HeldOut:
    """Fits the head to the other images, which must include every class."""
    class_count, rows = int(labels.max()) + 1, np.flatnonzero(is_held_out)
    support = features[~is_held_out], labels[~is_held_out]
    score_fn = create_score_fn(head, fit_head(head, *support, class_count))
    model = FoldModel(score_fn, np.arange(class_count), compute_references(*support))
    kept_count = choose_kept_count(len(labels), class_count)
    return model.predict(features[rows], rows, labels[rows], kept_count)


def _choose_fold_count(head: Head, sample: Sample) -> int:
    is_quick = head.is_closed_form and len(sample.labels) <= _MAX_IMAGES_FOR_MANY_FOLDS
    return _MANY_FOLDS if is_quick else _FEW_FOLDS
