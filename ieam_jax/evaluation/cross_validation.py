"""Folds, and what a model's held-out predictions give: an estimate and a calibration."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ieam_jax.evaluation import estimates
from ieam_jax.evaluation.calibration import Parameters, compute_confidence, fit_parameters
from ieam_jax.evaluation.estimates import Recalls
from ieam_jax.evaluation.held_out import HeldOut

Method = Literal["folds", "holdout"]


@dataclasses.dataclass(frozen=True)
class CrossValidation:
    """`summary` is what results.json holds.

    `summarize` gives another, from some rows of `held_out` and whether each is predicted correctly.
    """

    held_out: HeldOut
    parameters: Parameters
    summary: dict[str, Any]
    summarize: Callable[[np.ndarray, np.ndarray], dict[str, Any]]

    def with_predictions(
        self, rows: np.ndarray, held_out: HeldOut, parameters: Parameters
    ) -> "CrossValidation":
        """Another model's, for some of the rows."""
        summary = self.summarize(rows, held_out.predictions == held_out.labels)
        if len(rows) < len(self.held_out.labels):
            summary["scored_count"] = len(np.unique(held_out.indices))
        return CrossValidation(
            held_out, parameters, summary, lambda x, y: self.summarize(rows[x], y)
        )

    def with_numbering(self, indices: np.ndarray, classes: np.ndarray) -> "CrossValidation":
        return dataclasses.replace(self, held_out=self.held_out.with_numbering(indices, classes))

    def to_arrays(self) -> dict[str, np.ndarray]:
        rows = self.held_out
        return {
            "indices": rows.indices,
            "labels": rows.labels,
            "predictions": rows.predictions,
            "probabilities": compute_confidence(rows, self.parameters),
            "is_unseen": rows.is_unseen,
        }


def analyze_predictions(
    held_out: HeldOut,
    labels: np.ndarray,
    groups: np.ndarray,
    names: Sequence[str],
    *,
    method: Method,
    fitted_fraction: float = 1.0,
    unseen_count: int | None = None,
    default_scale: float | None = None,
) -> CrossValidation:
    """Summarizes the predictions for some of the images that `labels` and `groups` describe.

    Args:
        names: by label. Classes without an image are left out of the summary.
        fitted_fraction: how much of each class the folds' models learned from.
        unseen_count: for zero-shot, the number of classes that have no images.
        default_scale: see `fit_parameters`.
    """
    first_images = np.unique(groups, return_index=True)[1]
    classes, sizes = np.unique(labels[first_images], return_counts=True)
    present_names = [names[label] for label in classes]

    def summarize(rows: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
        arguments = held_out.labels[rows], is_correct, groups[held_out.indices[rows]]

        def measure(is_unseen: bool) -> Recalls:
            is_side = held_out.is_unseen[rows] == is_unseen
            row_labels, row_hits, row_groups = (x[is_side] for x in arguments)
            return Recalls.measure(row_labels, row_hits, row_groups, len(names)).select(classes)

        expected = measured = measure(False)
        if method == "folds":
            fitted_sizes = np.minimum(sizes - 1, fitted_fraction * sizes)
            expected = estimates.extrapolate_recalls(measured, fitted_sizes, sizes)
        if unseen_count is None:
            summary = estimates.summarize_accuracy(expected, uses_folds=method == "folds")
        else:
            # Without unseen classes, the figure is for a fifth as many that may be added.
            count = unseen_count or max(len(classes) // 5, 1)
            summary = estimates.summarize_harmonic(expected, unseen := measure(True), count)
            summary["per_class_unseen"] = unseen.describe(present_names)
        return summary | {
            "per_class": measured.describe(present_names),
            "group_counts": dict(sorted(zip(present_names, sizes.tolist(), strict=True))),
            "image_count": len(labels),
            "method": method,
        }

    summary = summarize(np.arange(len(held_out.labels)), held_out.predictions == held_out.labels)
    parameters = fit_parameters(held_out, groups, default_scale)
    return CrossValidation(held_out, parameters, summary, summarize)
