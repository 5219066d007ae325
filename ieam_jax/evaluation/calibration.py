"""From scores to probabilities, by temperatures that are fitted to held-out predictions."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from ieam_jax.evaluation.held_out import HeldOut
from ieam_jax.evaluation.unknown import bound_threshold, choose_threshold
from ieam_jax.utils.vectors import compute_softmax

_PRIOR_DEVIATION = 0.35  # Of a scale's logarithm, around the head's default.
_MAX_FITTED_ROWS = 4096
# A threshold that kept the most distant unseen class would let unrelated images pass too.
_MIN_THRESHOLD_RATIO = 0.35


class Parameters(NamedTuple):
    """A scale is an inverse temperature, for the images whose best class is seen, or unseen.

    One scale for all of an image's scores keeps their order.
    """

    seen_scale: float
    unseen_scale: float
    min_familiarity: float


@dataclasses.dataclass(frozen=True)
class Calibration:
    parameters: Parameters
    references: Float[np.ndarray, "classes width"]

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"parameters": np.array(self.parameters), "references": self.references}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray] | None) -> Self | None:
        if not arrays:
            return None
        return cls(Parameters(*arrays["parameters"].tolist()), arrays["references"])


def create_calibration(
    references: np.ndarray, parameters: Parameters | None, default_scale: float | None
) -> Calibration | None:
    """With one image per class there are no `parameters`, and the head's default scale serves."""
    if not parameters and default_scale:
        parameters = Parameters(default_scale, default_scale, bound_threshold(references))
    return Calibration(parameters, references) if parameters else None


def fit_parameters(
    held_out: HeldOut, groups: np.ndarray, default_scale: float | None = None
) -> Parameters:
    """Every class counts equally. `default_scale` is the head's, which few images barely change."""
    weights = held_out.compute_weights(groups)
    weights *= len(np.unique(groups[held_out.indices])) / weights.sum()
    is_correct = held_out.predictions == held_out.labels
    predicts_unseen = held_out.select_best(held_out.is_unseen_class)
    scales = []
    for is_side in ~predicts_unseen, predicts_unseen:
        rows = np.flatnonzero(is_side) if is_side.any() else np.arange(len(weights))
        rows = rows[:: -(-len(rows) // _MAX_FITTED_ROWS)]
        scales.append(
            _fit_scale(held_out.scores[rows], is_correct[rows], weights[rows], default_scale)
        )
    threshold = choose_threshold(held_out.familiarity[~held_out.is_unseen])
    if held_out.is_unseen.any():  # Those images are known too, and resemble the references less.
        unseen_threshold = choose_threshold(held_out.familiarity[held_out.is_unseen])
        threshold = min(threshold, max(unseen_threshold, _MIN_THRESHOLD_RATIO * threshold))
    return Parameters(scales[0], scales[1], threshold)


def compute_confidence(held_out: HeldOut, parameters: Parameters) -> Float[np.ndarray, " rows"]:
    """The probability of each prediction."""
    is_unseen = held_out.select_best(held_out.is_unseen_class)
    scales = np.where(is_unseen, parameters.unseen_scale, parameters.seen_scale)
    return compute_softmax(scales[:, None] * held_out.scores).max(axis=1)


def _fit_scale(
    scores: np.ndarray, is_correct: np.ndarray, weights: np.ndarray, default_scale: float | None
) -> float:
    """Maximizes the likelihood that the best class's probability gives to `is_correct`."""
    import scipy.optimize  # It is slow to import, and `predict` does without.

    margins = np.sort(scores.max(axis=1, keepdims=True) - scores, axis=1)[:, 1:].astype(float)
    center = np.log(default_scale or 4 / (margins[:, 0].mean() + 1e-12))
    # Without a prior, predictions that are all correct would give an infinite scale (Platt).
    smoothing = 0 if default_scale else 1 / (weights.sum() + 2)
    targets = np.where(is_correct, 1 - smoothing, smoothing)

    def compute_loss(log_scale: float) -> float:
        scale = np.exp(log_scale)
        others = np.exp(scale * (margins[:, :1] - margins)).sum(axis=1)
        log_odds = scale * margins[:, 0] - np.log(others)
        penalty = (log_scale - center) ** 2 / (2 * _PRIOR_DEVIATION**2) if default_scale else 0
        return weights @ (np.logaddexp(0, log_odds) - targets * log_odds) + penalty

    bounds = center - 8, center + 6
    return float(np.exp(scipy.optimize.minimize_scalar(compute_loss, bounds=bounds).x))
