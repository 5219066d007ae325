"""From names and examples to the numbers by which a joint model adds up its evidence."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ieam_jax.evaluation.calibration import Parameters, fit_parameters
from ieam_jax.evaluation.held_out import HeldOut
from ieam_jax.names.examples import Examples
from ieam_jax.names.reliability import NameCheck, Trust
from ieam_jax.names.weighting import fit_weight, get_default_weight
from ieam_jax.utils.vectors import compute_softmax, l2_normalize

_MAX_BLOCK_SCORES = 2**23
# The logit that a class with only a name starts from, relative to the best other class's: this
# offset for an image at the threshold of the unknown, and this slope up to a familiarity of 1.
_GAP_OFFSET, _GAP_SLOPE = 1.5, 8.0
_MIN_ADDED_WEIGHT = 1.0


class Fusion(NamedTuple):
    """Classes that have only a name come last.

    Attributes:
        weights: by class, in the units of the base model's scores.
        held_out: the examples' predictions with the names, if any were held out.
    """

    trust: Trust
    weights: np.ndarray
    parameters: Parameters
    held_out: HeldOut | None = None


def compute_gaps(familiarity: Any, parameters: Parameters) -> Any:
    """What a class with only a name has instead of a score, less the best other class's score."""
    threshold = parameters.min_familiarity
    excess = (familiarity - threshold) / max(1 - threshold, 1e-6)
    return (_GAP_OFFSET - _GAP_SLOPE * excess) / parameters.seen_scale


def fit_fusion(
    logit_targets: np.ndarray, examples: Examples, base: Parameters, is_unseen: np.ndarray
) -> Fusion:
    """`logit_targets` map a unit embedding to the names' logits.

    Their first rows are the base model's classes, of which it knows some from no image.
    """
    class_count, base_count = len(logit_targets), len(is_unseen)
    is_added = np.arange(class_count) >= base_count
    trust = Trust(np.zeros(class_count), np.full(class_count, 1 / class_count))
    weight, held_out = 0.0, examples.held_out
    if len(examples.labels):
        check = _check_names(logit_targets, examples)
        is_one_shot = len(examples.labels) == len(np.unique(examples.labels))
        trust = check.trust
        weight = get_default_weight(check.pooled_reliability, is_one_shot=is_one_shot)
    trust.reliabilities[base_count:] = 1
    trust.reliabilities[np.setdiff1d(np.flatnonzero(~is_unseen), examples.labels)] = 0
    if held_out:
        blocks = _iterate_probabilities(logit_targets, examples.embeddings[held_out.indices])
        own, added = [], []
        for rows, probabilities in blocks:
            own.append(np.take_along_axis(probabilities, held_out.classes[rows], axis=1))
            added.append(trust.compute_log_ratios(probabilities)[:, base_count:])
        row_trust = check.hold_out(held_out.indices, held_out.classes, held_out.is_unseen_class)
        log_ratios = row_trust.compute_log_ratios(np.vstack(own))
        weight = fit_weight(held_out, log_ratios, base.seen_scale, weight)
    weights = np.where(is_added, max(weight, _MIN_ADDED_WEIGHT), weight) / base.seen_scale
    if not held_out:  # Summed logits would be overconfident, as both see the same image.
        seen, unseen = (scale / np.hypot(1, weight) for scale in base[:2])
        return Fusion(trust, weights, Parameters(seen, unseen, base.min_familiarity))
    joint = dataclasses.replace(held_out, scores=held_out.scores + weights[0] * log_ratios)
    if is_added.any():
        starts = held_out.scores.max(axis=1) + compute_gaps(held_out.familiarity, base)
        joint = _append_best(joint, starts[:, None] + weights[-1] * np.vstack(added), base_count)
    fitted = fit_parameters(joint, np.arange(len(examples.labels)), base.seen_scale)
    return Fusion(trust, weights, fitted._replace(min_familiarity=base.min_familiarity), joint)


def _check_names(logit_targets: np.ndarray, examples: Examples) -> NameCheck:
    labels = examples.labels
    image_weights = 1 / np.bincount(labels)[labels]
    own, shares = [], np.zeros(len(logit_targets))
    for rows, probabilities in _iterate_probabilities(logit_targets, examples.embeddings):
        own.append(np.take_along_axis(probabilities, labels[rows, None], axis=1))
        shares += image_weights[rows] @ probabilities
    return NameCheck.fit(labels, np.vstack(own)[:, 0], shares)


def _iterate_probabilities(
    logit_targets: np.ndarray, embeddings: np.ndarray
) -> Iterator[tuple[slice, np.ndarray]]:
    size = max(_MAX_BLOCK_SCORES // len(logit_targets), 1)
    for rows in (slice(start, start + size) for start in range(0, len(embeddings), size)):
        yield rows, compute_softmax(l2_normalize(embeddings[rows]) @ logit_targets.T)


def _append_best(held_out: HeldOut, scores: np.ndarray, first_label: int) -> HeldOut:
    """The added classes compete too, or the estimate would miss the images that they take."""
    return dataclasses.replace(
        held_out,
        classes=np.column_stack([held_out.classes, first_label + scores.argmax(axis=1)]),
        scores=np.column_stack([held_out.scores, scores.max(axis=1)]),
        is_unseen_class=np.pad(held_out.is_unseen_class, [(0, 0), (0, 1)], constant_values=True),
    )
