"""The classes that a zero-shot model chooses among, and their scores."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from jaxtyping import Float

from ieam_jax.evaluation.transduction import adapt_scores
from ieam_jax.zsl.heads import Head
from ieam_jax.zsl.metrics import SeenUnseenCurve

_MAX_BLOCK_SCORES = 2**23
_ATTRIBUTE_WEIGHT = 0.5  # A class's attributes count as this many of its examples.
# In adaptation, a target from attributes, and one from images, count as this many images.
_ANCHOR_COUNTS = 3.0, 50.0
_ADAPTATION_SCALE = 30.0


@dataclasses.dataclass(frozen=True)
class Classes:
    """`seen` and `unseen` hold labels. Any other row of `attributes` takes no part.

    Attributes:
        examples: by label, the network's outputs for images that the head was not fitted to. They
            are of unseen classes, or of classes with no attributes, whose labels follow the rows'.
    """

    attributes: Float[np.ndarray, "classes attributes"]
    seen: np.ndarray
    unseen: np.ndarray
    head: Head
    examples: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def embeddings(self) -> Float[np.ndarray, "classes attributes"]:
        return self.head.embed_attributes(self.attributes, self.seen)

    @functools.cached_property
    def candidates(self) -> np.ndarray:
        return np.unique([*self.seen, *self.unseen, *self.examples])

    @functools.cached_property
    def targets(self) -> Float[np.ndarray, "candidates width"]:
        described = self.head.targets(self.attributes, self.seen)
        targets = np.zeros((max(self.candidates[-1] + 1, len(described)), described.shape[1]))
        targets[: len(described)] = described
        targets = targets[self.candidates]
        for label, outputs in self.examples.items():
            column = np.searchsorted(self.candidates, label)
            target, weight = self.head.compute_example_target(outputs), self.image_weights[column]
            targets[column] += weight * (target - targets[column])
        return targets

    @functools.cached_property
    def image_weights(self) -> Float[np.ndarray, " candidates"]:
        """How much of each candidate's target comes from images, and not from attributes."""
        counts = np.array([len(self.examples.get(label, ())) for label in self.candidates.tolist()])
        is_described = np.isin(self.candidates, self.unseen)
        return np.where(is_described, counts / (counts + _ATTRIBUTE_WEIGHT), 1)

    def get_penalties(self, gamma: float) -> Float[np.ndarray, " candidates"]:
        """γ for the candidates that are known from images."""
        return gamma * self.image_weights

    def score(
        self, outputs: np.ndarray, gamma: float = 0
    ) -> Float[np.ndarray, "images candidates"]:
        return self.head.scores(outputs, self.targets) - self.get_penalties(gamma)

    def score_in_blocks(self, outputs: np.ndarray, gamma: float = 0) -> Iterator[np.ndarray]:
        """Some rows at a time, so that thousands of classes take little memory."""
        size = max(_MAX_BLOCK_SCORES // len(self.candidates), 1)
        return (self.score(outputs[n : n + size], gamma) for n in range(0, len(outputs), size))

    def adapt(
        self,
        outputs: np.ndarray,
        gamma: float,
        columns: np.ndarray,
        is_known: np.ndarray,
        offsets: np.ndarray | float = 0.0,
    ) -> Float[np.ndarray, "images columns"]:
        """The scores of some candidates, whose targets move toward the images nearest to them."""
        self.head.check_adaptable()
        embeddings, directions = self.head.embed_for_adaptation(outputs, self.targets[columns])
        weights = self.image_weights[columns]
        anchors = directions * np.interp(weights, (0, 1), _ANCHOR_COUNTS)[:, None]
        initial = self.score(outputs, gamma)[:, columns] + offsets
        losses = gamma * (1 - weights) + self.head.get_biases(self.targets[columns])
        arrays = initial, embeddings, anchors, losses
        scores, embeddings, anchors, penalties = (x.astype(np.float32) for x in arrays)
        return adapt_scores(scores, embeddings, anchors, _ADAPTATION_SCALE, is_known, penalties)

    def compute_curve(
        self, blocks: Iterable[np.ndarray], labels: np.ndarray, added_count: int = 0
    ) -> SeenUnseenCurve:
        """From blocks of scores with no γ subtracted. They may end in added unseen classes."""
        columns = np.searchsorted(self.candidates, labels)
        is_seen = np.pad(np.isin(self.candidates, self.seen), (0, added_count))
        return SeenUnseenCurve(blocks, columns, is_seen)

    def validate(
        self, outputs: np.ndarray, labels: np.ndarray, gamma: float | None
    ) -> dict[str, float]:
        """The metrics, and "gamma": the one given, or else the best."""
        curve = self.compute_curve(self.score_in_blocks(outputs), labels)
        gamma = curve.best_gamma() if gamma is None else gamma
        return curve.metrics(gamma) | {"gamma": gamma}
