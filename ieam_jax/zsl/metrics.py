"""Generalized zero-shot metrics under calibrated stacking (Chao et al.). All are in percent."""

from collections.abc import Iterable

import numpy as np
from jaxtyping import Bool, Float, Int

from ieam_jax.evaluation.estimates import harmonic_mean


def _find_best_classes(scores: np.ndarray, is_seen: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's best seen class, its best unseen class, and the margin between them."""
    if not np.isfinite(scores).all():
        raise ValueError("The scores must be finite.")
    seen, unseen = (
        x[scores[:, x].argmax(axis=1)] for x in map(np.flatnonzero, (is_seen, ~is_seen))
    )
    rows = np.arange(len(scores))
    return seen, unseen, scores[rows, seen] - scores[rows, unseen]


class SeenUnseenCurve:
    """Per-class accuracy on seen and on unseen classes, exactly, for every γ.

    Subtracting γ from the seen classes' scores never reorders the seen classes, nor the unseen.
    So an image has two possible predictions, and changes to the unseen one once γ reaches their
    margin. Sorting the margins gives the whole curve. `scores` may come as blocks of rows.

    Attributes:
        gammas: one γ from the middle of each interval on which no prediction changes, ascending.
        seen: the accuracy on seen classes at each of them.
        unseen: the same for unseen classes.
    """

    def __init__(
        self,
        scores: Float[np.ndarray, "images classes"] | Iterable[np.ndarray],
        labels: Int[np.ndarray, " images"],
        is_seen: Bool[np.ndarray, " classes"],
    ) -> None:
        has_seen_label = is_seen[labels]
        if has_seen_label.all() or not has_seen_label.any():
            raise ValueError("The labels must include both seen and unseen classes.")
        blocks = [scores] if hasattr(scores, "shape") else scores
        among_seen, among_unseen, margins = map(
            np.concatenate,
            zip(*(_find_best_classes(np.asarray(x), is_seen) for x in blocks), strict=True),
        )
        predictions = np.where(has_seen_label, among_seen, among_unseen)
        self._margins, margin_indices = np.unique(margins, return_inverse=True)

        def accumulate_accuracy(mask: np.ndarray) -> np.ndarray:
            """The accuracy of the images in `mask` whose margin lies below each interval."""
            sizes = np.bincount(labels[mask], minlength=len(is_seen))
            weights = (predictions == labels)[mask] / sizes[labels[mask]] / np.count_nonzero(sizes)
            steps = np.bincount(margin_indices[mask] + 1, weights, minlength=len(self._margins) + 1)
            return 100 * np.cumsum(steps)

        seen_below = accumulate_accuracy(has_seen_label)
        self.seen, self.unseen = seen_below[-1] - seen_below, accumulate_accuracy(~has_seen_label)
        midpoints = (self._margins[:-1] + self._margins[1:]) / 2
        self.gammas = np.concatenate([self._margins[:1] - 1, midpoints, self._margins[-1:] + 1])

    def best_gamma(self) -> float:
        """The γ with the highest harmonic mean. Of several, the middle one."""
        harmonic = harmonic_mean(self.seen, self.unseen)
        best = np.flatnonzero(harmonic >= harmonic.max() - 1e-9)
        return float(self.gammas[best[len(best) // 2]])

    def metrics(self, gamma: float) -> dict[str, float]:
        """S, U and H at `gamma`; accuracy among unseen classes alone; and the curve's area."""
        interval = np.searchsorted(self._margins, gamma, side="right")
        seen, unseen = self.seen[interval], self.unseen[interval]
        return {
            "seen": float(seen),
            "unseen": float(unseen),
            "harmonic": float(harmonic_mean(seen, unseen)),
            "zsl": float(self.unseen[-1]),
            "ausuc": float(np.trapezoid(self.seen, self.unseen) / 100),
        }
