"""The weight of the names' evidence beside a model's own scores, from held-out predictions."""

import numpy as np
from jaxtyping import Float

from ieam_jax.evaluation.held_out import HeldOut

# Beside the model's calibrated logits, for fully reliable names. Both were chosen on validation
# classes. The first is for one example per class, which leaves none to hold out.
_ONE_SHOT_WEIGHT, _PRIOR_WEIGHT = 2.0, 1.0
_PRIOR_DEVIATION = 0.5  # Of the logarithms of the weight and of the scale.
_MAX_FITTED_SCORES = 2**20


def get_default_weight(reliability: float, *, is_one_shot: bool) -> float:
    """Where some names are wrong, they also draw the images of the classes that they describe."""
    return (_ONE_SHOT_WEIGHT if is_one_shot else _PRIOR_WEIGHT) * reliability**2


def fit_weight(
    held_out: HeldOut, log_ratios: Float[np.ndarray, "rows best"], scale: float, default: float
) -> float:
    """By maximum likelihood, which few rows barely move from `default`.

    `scale` turns the scores alone into logits. It is fitted again, with the weight.
    """
    import scipy.optimize  # It is slow to import, and `predict` does without.

    is_truth = (held_out.classes == held_out.labels[:, None]) & np.isfinite(held_out.scores)
    rows = np.flatnonzero(is_truth.any(axis=1))
    rows = rows[:: max(-(-len(rows) * is_truth.shape[1] // _MAX_FITTED_SCORES), 1)]
    logits, ratios, is_truth = scale * held_out.scores[rows], log_ratios[rows], is_truth[rows]

    def compute_loss(logarithms: np.ndarray) -> float:
        factor, weight = np.exp(logarithms)
        joint = factor * (logits + default * weight * ratios)
        log_likelihood = joint[is_truth].sum() - scipy.special.logsumexp(joint, axis=1).sum()
        return np.square(logarithms).sum() / (2 * _PRIOR_DEVIATION**2) - log_likelihood

    options = {"method": "Nelder-Mead", "options": {"initial_simplex": np.eye(3, 2) / 2}}
    result = scipy.optimize.minimize(compute_loss, np.zeros(2), tol=0.02, **options)
    return default * float(np.exp(result.x[1]))
