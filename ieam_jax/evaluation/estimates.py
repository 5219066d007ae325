"""The accuracy that a model will have on new images, with a 95% interval. All are in percent."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import scipy.special
from jaxtyping import Float

# The log odds of the accuracy above chance grow by this much with the log of a class's size.
_LEARNING_CURVE_SLOPE = 0.8
# A class that cannot be scored leaves as much uncertainty as one with this many test images.
_UNSCORED_GROUP_COUNT = 1.0
# What a scored image is worth, beside an independent one. Errors in folds are correlated, and in
# zero-shot they also depend on which unseen classes compete.
_FOLD_INFORMATION = 0.7
_SEEN_INFORMATION = 0.3
_PRIOR_SPREAD, _PRIOR_CLASS_COUNT = 0.5, 2
_DRAW_COUNT = 20_000
_QUANTILES = (0.025, 0.975)


@dataclasses.dataclass(frozen=True)
class Recalls:
    """By class. A class with no scored group has the recall NaN."""

    values: Float[np.ndarray, " classes"]
    group_counts: np.ndarray

    @classmethod
    def measure(
        cls, labels: np.ndarray, is_correct: np.ndarray, groups: np.ndarray, class_count: int
    ) -> Self:
        """From predictions, of which each group of a class has the same share."""
        counts = np.bincount(labels[np.unique(groups, return_index=True)[1]], minlength=class_count)
        hits = np.bincount(labels, is_correct / np.bincount(groups)[groups], class_count)
        return cls(np.where(counts > 0, (hits / np.maximum(counts, 1)).clip(0, 1), np.nan), counts)

    def select(self, classes: np.ndarray) -> Self:
        return type(self)(self.values[classes], self.group_counts[classes])

    def describe(self, names: Sequence[str]) -> dict[str, float | None]:
        values = [None if np.isnan(x) else round(100 * float(x), 9) for x in self.values]
        return dict(sorted(zip(names, values, strict=True)))


def extrapolate_recalls(recalls: Recalls, fitted_sizes: np.ndarray, sizes: np.ndarray) -> Recalls:
    """The recalls with `sizes` groups per class, from those with `fitted_sizes`.

    A class of two images is scored with one, which understates it, and a class of one is not
    scored at all. Both follow one learning curve through the mean of the scored classes.
    """
    is_scored, chance = recalls.group_counts > 0, 1 / len(sizes)
    mean = recalls.values[is_scored].mean()
    log_odds = scipy.special.logit(np.clip((mean - chance) / (1 - chance), 0, 0.99))
    log_odds -= _LEARNING_CURVE_SLOPE * np.log(fitted_sizes[is_scored]).mean()

    def get_expected(size: np.ndarray) -> np.ndarray:
        return (1 - chance) * scipy.special.expit(log_odds + _LEARNING_CURVE_SLOPE * np.log(size))

    gains = get_expected(sizes) - get_expected(np.maximum(fitted_sizes, 1))
    # A class gains in proportion to its errors, so one without any stays at 100%.
    errors = 1 - recalls.values
    scored = 1 - errors * (1 - gains[is_scored].mean() / max(1 - mean, 1e-9)).clip(0, 1)
    values = np.where(is_scored, scored, min(chance, mean) + get_expected(sizes))
    return Recalls(values, recalls.group_counts)


def summarize_accuracy(recalls: Recalls, *, uses_folds: bool = False) -> dict[str, Any]:
    """The balanced accuracy. The classes are fixed, so only their images vary."""
    mean = float(np.nanmean(recalls.values))
    information = _FOLD_INFORMATION if uses_folds else 1
    draws = _draw_accuracy(recalls, np.random.default_rng(0), information)
    return {"balanced_accuracy": 100 * mean, "interval": _get_interval(draws, mean)}


def summarize_harmonic(
    seen: Recalls, unseen: Recalls, unseen_count: int | None = None
) -> dict[str, Any]:
    """S, U and H. With `unseen_count`, for that many other unseen classes than the scored ones."""
    rng, seen_mean = np.random.default_rng(0), float(np.nanmean(seen.values))
    seen_draws = _draw_accuracy(seen, rng, 1 if unseen_count is None else _SEEN_INFORMATION)
    if not unseen.group_counts.any():
        upper = _get_interval(harmonic_mean(seen_draws, 1), harmonic_mean(seen_mean, 1))[1]
        return {"harmonic": None, "interval": [0.0, upper], "seen": 100 * seen_mean, "unseen": None}
    unseen_mean = float(np.nanmean(unseen.values))
    harmonic = float(harmonic_mean(seen_mean, unseen_mean))
    if unseen_count is None:
        draws = harmonic_mean(seen_draws, _draw_accuracy(unseen, rng))
    else:
        draws = harmonic_mean(seen_draws, _draw_unseen_accuracy(unseen, unseen_count, rng))
    return {
        "harmonic": 100 * harmonic,
        "interval": _get_interval(draws, harmonic),
        "seen": 100 * seen_mean,
        "unseen": 100 * unseen_mean,
    }


def harmonic_mean(seen: Any, unseen: Any) -> Any:
    return 2 * seen * unseen / np.maximum(seen + unseen, 1e-12)


def _draw_accuracy(
    recalls: Recalls, rng: np.random.Generator, information: float = 1
) -> np.ndarray:
    """From Jeffreys' posterior, for as many images as give the balanced mean's variance."""
    counts = np.where(recalls.group_counts > 0, recalls.group_counts, _UNSCORED_GROUP_COUNT)
    count, mean = information * len(counts) ** 2 / np.sum(1 / counts), np.nanmean(recalls.values)
    return rng.beta(count * mean + 0.5, count * (1 - mean) + 0.5, _DRAW_COUNT)


def _draw_unseen_accuracy(recalls: Recalls, count: int, rng: np.random.Generator) -> np.ndarray:
    """The mean recall of `count` new classes, which vary as the scored ones do."""
    values = recalls.values[recalls.group_counts > 0]
    mean = (values.sum() + 0.5) / (len(values) + 1)
    # The fraction of the largest variance that recalls with this mean can have.
    squares = np.square(values - mean).sum() / (mean * (1 - mean))
    spread = (squares + _PRIOR_SPREAD * _PRIOR_CLASS_COUNT) / (len(values) + _PRIOR_CLASS_COUNT)
    concentration = max(1 / (spread * (1 / len(values) + 1 / count)) - 1, 0.5)
    return rng.beta(concentration * mean, concentration * (1 - mean), _DRAW_COUNT)


def _get_interval(draws: np.ndarray, estimate: float) -> list[float]:
    low, high = np.quantile(draws, _QUANTILES)
    return [100 * float(min(low, estimate)), 100 * float(max(high, estimate))]
