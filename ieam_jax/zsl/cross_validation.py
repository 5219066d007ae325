"""Choosing γ and a head's settings on pooled folds, and estimating H without flattering it."""

import dataclasses

import numpy as np
import scipy.special

from ieam_jax.evaluation.cross_validation import CrossValidation, analyze_predictions
from ieam_jax.evaluation.estimates import harmonic_mean
from ieam_jax.evaluation.held_out import HeldOut
from ieam_jax.evaluation.samples import create_sample
from ieam_jax.zsl.fitting import HeadFitter, LabelledFeatures
from ieam_jax.zsl.folds import Folds
from ieam_jax.zsl.settings import search_settings

_GRID_SIZE = 128
# The width of the step that replaces each prediction's, as a fraction of the margins' deviation.
_SMOOTHING = 0.25
# With fewer classes, or for a smaller gain in H, a search would follow the noise.
_MIN_SEARCH_CLASSES, _MIN_SEARCH_GAIN = 20, 1.0
_SEARCH_CLASS_COUNT = 100  # Enough held-out classes to compare settings on.


def cross_validate(
    fitter: HeadFitter, data: LabelledFeatures, max_fold_count: int | None = None
) -> tuple[HeadFitter, CrossValidation | None]:
    """The fitter with its choices made. Without a class of two groups, nothing can be scored."""
    sample = create_sample(data.features, data.labels, data.groups)
    if not sample.is_scorable.any():
        return fitter, None
    folds = Folds(sample, data.attributes, fitter.head_class, fitter.readout)
    settings, gamma = fitter.settings, fitter.gamma
    if len(sample.classes) >= _MIN_SEARCH_CLASSES and fitter.search_space:
        fold_count = -(-_SEARCH_CLASS_COUNT * len(folds) // len(sample.classes))

        def validate(candidate: object) -> dict[str, float]:
            curves = GammaCurves(folds.predict(candidate, fold_count), sample.groups)
            return {"harmonic": curves.get_harmonic(gamma)}

        settings, _ = search_settings(validate, settings, fitter.search_space, _MIN_SEARCH_GAIN)
    held_out = folds.predict(settings, max_fold_count)
    if gamma is None and held_out.is_unseen.any():
        curves = GammaCurves(held_out, sample.groups)
        gamma = curves.choose_gamma()
        held_out = held_out.with_gamma(curves.choose_gamma_without_each_class()[held_out.labels])
    else:
        held_out = held_out.with_gamma(fitter.head_class.default_gamma if gamma is None else gamma)
    validation = analyze_predictions(
        held_out,
        sample.labels,
        sample.groups,
        [data.class_names[label] for label in folds.classes],
        method="folds",
        fitted_fraction=1 - 1 / max(len(folds) - 1, 2),
        unseen_count=folds.unseen_count,
        default_scale=fitter.head_class.default_scale,
    )
    is_chosen = fitter.gamma is None
    fitter = dataclasses.replace(
        fitter.with_choices(settings, gamma), is_gamma_from_folds=is_chosen
    )
    return fitter, validation.with_numbering(sample.indices, folds.classes)


class GammaCurves:
    """Each class's recall as a seen and as an unseen class, smoothed, over a grid of γ."""

    def __init__(self, held_out: HeldOut, groups: np.ndarray) -> None:
        is_unseen, rows = held_out.is_unseen, np.arange(len(held_out.labels))
        is_own_side = held_out.is_unseen_class == is_unseen[:, None]
        own, other = (np.where(x, held_out.scores, -np.inf) for x in (is_own_side, ~is_own_side))
        is_correct = held_out.classes[rows, own.argmax(axis=1)] == held_out.labels
        signs = np.where(is_unseen, -1, 1)
        margins = signs * (own.max(axis=1) - other.max(axis=1))  # Best seen less best unseen.
        deviations = [margins[side].std() for side in (is_unseen, ~is_unseen)]
        width = _SMOOTHING * np.mean(deviations) + 1e-9
        low, high = np.quantile(margins, (0.01, 0.99)).tolist()
        self._gammas = np.linspace(low, high, _GRID_SIZE)
        weights = held_out.compute_weights(groups)
        keys, size = 2 * held_out.labels + is_unseen, 2 * (held_out.labels.max() + 1)

        def compute_recalls(gamma: float) -> np.ndarray:
            steps = scipy.special.expit(signs * (margins - gamma) / width)
            return np.bincount(keys, weights * is_correct * steps, size).reshape(-1, 2)

        self._recalls = np.stack([compute_recalls(gamma) for gamma in self._gammas], axis=-1)
        self._is_scored = np.bincount(keys, minlength=size).reshape(-1, 2, 1) > 0

    def get_harmonic(self, gamma: float | None) -> float:
        curve = self._compute_harmonic()
        return 100 * float(curve.max() if gamma is None else np.interp(gamma, self._gammas, curve))

    def choose_gamma(self) -> float:
        return float(self._gammas[self._compute_harmonic().argmax()])

    def choose_gamma_without_each_class(self) -> np.ndarray:
        """A class that is scored at a γ that it helped to choose would do too well."""
        counts = np.maximum(self._is_scored.sum(axis=0) - self._is_scored, 1)
        means = (self._recalls.sum(axis=0) - self._recalls) / counts
        return self._gammas[harmonic_mean(means[:, 0], means[:, 1]).argmax(axis=1)]

    def _compute_harmonic(self) -> np.ndarray:
        return harmonic_mean(*self._recalls.sum(axis=0) / self._is_scored.sum(axis=0))
