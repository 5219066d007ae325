"""Predictions for images that the model did not learn from."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np
from jaxtyping import Bool, Float, Int

from ieam_jax.evaluation.unknown import measure_familiarity

_MAX_BLOCK_SCORES = 2**23
_MAX_KEPT_SCORES = 2**21


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """A row per prediction. An image has several if its class takes turns as seen and unseen.

    Attributes:
        is_unseen: whether the model knew the image's class from no image.
        classes: the best candidates, in no order. With few classes, they are all of them.
        scores: those candidates' scores. Padding has the score -inf.
        is_unseen_class: whether the model knew each of those candidates from no image.
    """

    indices: Int[np.ndarray, " rows"]
    labels: Int[np.ndarray, " rows"]
    is_unseen: Bool[np.ndarray, " rows"]
    familiarity: Float[np.ndarray, " rows"]
    classes: Int[np.ndarray, "rows best"]
    scores: Float[np.ndarray, "rows best"]
    is_unseen_class: Bool[np.ndarray, "rows best"]

    @property
    def predictions(self) -> Int[np.ndarray, " rows"]:
        return self.select_best(self.classes)

    def select_best(self, values: np.ndarray) -> np.ndarray:
        return values[np.arange(len(values)), self.scores.argmax(axis=1)]

    def select_rows(self, rows: np.ndarray) -> Self:
        return type(self)(*(values[rows] for values in vars(self).values()))

    def with_gamma(self, gamma: float | np.ndarray) -> Self:
        """Subtracts γ, which may differ by row, from the scores of seen classes."""
        penalties = np.reshape(gamma, (-1, 1)) * ~self.is_unseen_class
        return dataclasses.replace(self, scores=self.scores - penalties)

    def with_numbering(self, indices: np.ndarray, classes: np.ndarray) -> Self:
        """Maps the images through `indices`, and the labels through `classes`."""
        return dataclasses.replace(
            self,
            indices=indices[self.indices],
            labels=classes[self.labels],
            classes=classes[self.classes],
        )

    def compute_weights(self, groups: np.ndarray) -> Float[np.ndarray, " rows"]:
        """They sum to 1 within each class and side, where each group has the same share."""

        def count_equal(keys: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
            keys = 2 * keys + self.is_unseen
            return np.bincount(keys, weights)[keys]

        weights = 1 / count_equal(groups[self.indices])
        return weights / count_equal(self.labels, weights)


def concatenate_rows(parts: Iterable[HeldOut]) -> HeldOut:
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return HeldOut(*map(np.concatenate, columns))


@dataclasses.dataclass(frozen=True)
class FoldModel:
    """A model that was fitted without the images that it predicts.

    Attributes:
        score_fn: maps outputs to a score for each of `candidates`, which are labels.
        references: see `measure_familiarity`.
    """

    score_fn: Callable[[np.ndarray], np.ndarray]
    candidates: np.ndarray
    references: np.ndarray
    unseen: Sequence[int] | np.ndarray = ()

    def predict(
        self, outputs: np.ndarray, indices: np.ndarray, labels: np.ndarray, kept_count: int
    ) -> HeldOut:
        """Keeps `kept_count` seen candidates for each image, and as many unseen ones if any."""
        is_unseen = np.isin(self.candidates, self.unseen)
        sides = [np.flatnonzero(x) for x in (~is_unseen, is_unseen) if x.any()]

        def predict_block(rows: slice) -> HeldOut:
            scores = np.asarray(self.score_fn(outputs[rows]))
            best = [_select_top(scores, side, kept_count) for side in sides]
            columns, kept_scores = map(np.hstack, zip(*best, strict=True))
            return HeldOut(
                indices[rows],
                labels[rows],
                np.isin(labels[rows], self.unseen),
                measure_familiarity(self.references, outputs[rows]),
                self.candidates[columns],
                kept_scores,
                is_unseen[columns],
            )

        size = max(_MAX_BLOCK_SCORES // len(self.candidates), 1)
        return concatenate_rows(
            predict_block(slice(start, start + size)) for start in range(0, len(outputs), size)
        )


def choose_kept_count(image_count: int, class_count: int) -> int:
    """How many candidates' scores to keep for each image, so that they take little memory."""
    return min(max(_MAX_KEPT_SCORES // image_count, 8), class_count)


def _select_top(scores: np.ndarray, side: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    scores, padding = scores[:, side], [(0, 0), (0, max(count - len(side), 0))]
    best = np.argpartition(-scores, min(count, len(side)) - 1, axis=1)[:, :count]
    kept = np.take_along_axis(scores, best, axis=1)
    return np.pad(side[best], padding, "edge"), np.pad(kept, padding, constant_values=-np.inf)
