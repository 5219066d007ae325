"""Likely label errors, duplicates and outliers among labelled features."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np
import scipy.ndimage

from ieam_jax.data.near_duplicates import group_pairs
from ieam_jax.evaluation.cross_validation import CrossValidation
from ieam_jax.evaluation.held_out import HeldOut
from ieam_jax.utils.vectors import compute_softmax

Issue = Literal["label_error", "outlier", "duplicate"]

_MIN_OUTLIER_DEVIATIONS = 3.0
_MIN_CLASS_SIZE = 4  # Smaller classes take the median of all images.


@dataclasses.dataclass(frozen=True)
class Finding:
    """`severity` ranks findings from 0 to 1. `other` is the image that this one duplicates."""

    index: int
    issue: Issue
    severity: float
    suggested_label: int | None = None
    other: int | None = None


def find_issues(
    labels: np.ndarray, pairs: np.ndarray, validation: CrossValidation | None
) -> list[Finding]:
    """At most one finding per image, worst first. `pairs` are the near-duplicates."""
    findings = [*_find_duplicates(labels, pairs)]
    if validation:
        outliers = [*_find_outliers(validation.held_out)]
        errors = _find_label_errors(validation.held_out, validation.parameters.seen_scale)
        # An outlier's predicted class means nothing.
        indices = {finding.index for finding in outliers}
        findings += [*outliers, *(x for x in errors if x.index not in indices)]
    worst: dict[int, Finding] = {}
    for finding in sorted(findings, key=lambda x: (-x.severity, x.index)):
        worst.setdefault(finding.index, finding)
    return list(worst.values())


def _find_label_errors(rows: HeldOut, scale: float) -> Iterator[Finding]:
    """The severity is how much more probable another class is than the given one."""
    probabilities = compute_softmax(scale * rows.scores.astype(float))
    given = np.sum(probabilities, axis=1, where=rows.classes == rows.labels[:, None])
    margins, predictions = probabilities.max(axis=1) - given, rows.predictions
    for row in np.flatnonzero(predictions != rows.labels):
        yield Finding(rows.indices[row], "label_error", margins[row], predictions[row])


def _find_outliers(rows: HeldOut) -> Iterator[Finding]:
    """Images far from every class, by a robust standard score within their own."""
    _, labels, sizes = np.unique(rows.labels, return_inverse=True, return_counts=True)

    def get_medians(values: np.ndarray) -> np.ndarray:
        medians = scipy.ndimage.median(values, labels, np.arange(len(sizes)))
        return np.where(sizes >= _MIN_CLASS_SIZE, medians, np.median(values))[labels]

    residuals = get_medians(rows.familiarity) - rows.familiarity
    spreads = np.maximum(get_medians(np.abs(residuals)), np.median(np.abs(residuals)))
    scores = residuals / (1.4826 * spreads + 1e-9)
    # An image that is far from its own class, and yet nearest to it, is merely hard.
    limits = _MIN_OUTLIER_DEVIATIONS * np.where(rows.predictions == rows.labels, 1.5, 1)
    for row in np.flatnonzero(scores > limits):
        yield Finding(rows.indices[row], "outlier", 1 - _MIN_OUTLIER_DEVIATIONS / scores[row])


def _find_duplicates(labels: np.ndarray, pairs: np.ndarray) -> Iterator[Finding]:
    """Copies within a class only waste effort. Across classes, one of the labels is wrong."""
    groups = group_pairs(pairs, labels)
    originals = np.unique(groups, return_index=True)[1][groups]
    for index in np.flatnonzero(originals != np.arange(len(labels))).tolist():
        yield Finding(index, "duplicate", 0.0, other=originals[index])
    left_labels, right_labels = labels[pairs.T]
    for first, second in pairs[left_labels != right_labels].tolist():
        yield Finding(first, "duplicate", 0.5, labels[second], second)
        yield Finding(second, "duplicate", 0.5, labels[first], first)
