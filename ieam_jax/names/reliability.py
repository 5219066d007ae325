"""How far each class's name can be trusted, judged by the class's examples.

The names give each image a probability p for each class, and q is its mean over all classes'
images. For an image of the class, a name is informative with the probability r, its reliability,
and otherwise says nothing. So the likelihood ratio of a class is r·p/q + 1 - r. A code or a wrong
name gets an r near 0, and then has no effect.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float

from ieam_jax.utils.vectors import compute_class_means

# These were chosen on validation classes.
_POOLED_COUNT = 4.0  # All classes' mean reliability counts as this many of a class's images.
_DOUBT_COUNT = 0.5  # That mean starts from this many uninformative images.
_MIN_SHARE = 0.2  # Added to q, in units of one class's share.
_STEP_COUNT = 50


class Trust(NamedTuple):
    """r and q. They broadcast against probabilities."""

    reliabilities: Any
    mean_probabilities: Any

    def compute_log_ratios(self, probabilities: Any) -> Any:
        ratios = self.reliabilities * probabilities / self.mean_probabilities
        return probabilities.__array_namespace__().log(ratios + (1 - self.reliabilities) + 1e-30)


@dataclasses.dataclass(frozen=True)
class NameCheck:
    """The result of comparing names with examples.

    Attributes:
        responsibilities: for each example, the probability that its class's name was informative.
        pooled_reliability: their mean, which a class without examples gets.
        own_shares: each class's mean probability on its own examples, or 1 without any.
        other_shares: the sum of its mean probabilities on the other classes' examples.
    """

    labels: np.ndarray
    responsibilities: Float[np.ndarray, " examples"]
    pooled_reliability: float
    own_shares: Float[np.ndarray, " classes"]
    other_shares: Float[np.ndarray, " classes"]

    @classmethod
    def fit(
        cls, labels: np.ndarray, own_probabilities: np.ndarray, total_shares: np.ndarray
    ) -> Self:
        """By expectation maximization. `total_shares` are `own_shares` plus `other_shares`."""
        own_shares = np.ones(len(total_shares))
        classes, indices = np.unique(labels, return_inverse=True)
        means = compute_class_means(own_probabilities[:, None], indices, len(classes))[0][:, 0]
        own_shares[classes] = means
        other_shares = total_shares - np.bincount(classes, means, len(total_shares))
        check = cls(labels, np.full(len(labels), 0.5), 0.5, own_shares, other_shares)
        ratios = own_probabilities / check.trust.mean_probabilities[labels]
        for _ in range(_STEP_COUNT):
            reliabilities = check.trust.reliabilities[labels]
            shares = reliabilities * ratios / (reliabilities * ratios + 1 - reliabilities)
            pooled = float(shares.sum()) / (len(labels) + _DOUBT_COUNT)
            check = dataclasses.replace(check, responsibilities=shares, pooled_reliability=pooled)
        return check

    @property
    def trust(self) -> Trust:
        sums, counts = self._count()
        return Trust(sums / counts, self._get_mean_probabilities(self.own_shares))

    def hold_out(self, examples: np.ndarray, classes: np.ndarray, is_unseen: np.ndarray) -> Trust:
        """For a row of `classes` per example, as if that example had not been checked.

        Where `is_unseen`, none of the class's examples count.
        """
        sums, counts = (x[classes] for x in self._count())
        is_own = classes == self.labels[examples, None]
        sums = sums - is_own * self.responsibilities[examples, None]
        reliabilities = np.where(is_unseen, self.pooled_reliability, sums / (counts - is_own))
        seen, unseen = (self._get_mean_probabilities(x)[classes] for x in (self.own_shares, 1.0))
        return Trust(reliabilities, np.where(is_unseen, unseen, seen))

    def _count(self) -> tuple[np.ndarray, np.ndarray]:
        size = len(self.own_shares)
        sums = np.bincount(self.labels, self.responsibilities, size)
        counts = np.bincount(self.labels, minlength=size)
        return sums + _POOLED_COUNT * self.pooled_reliability, counts + _POOLED_COUNT

    def _get_mean_probabilities(self, own_shares: np.ndarray | float) -> np.ndarray:
        return (own_shares + self.other_shares + _MIN_SHARE) / len(self.own_shares)
