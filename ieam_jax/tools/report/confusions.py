"""What predictions get wrong: the worst classes, a confusion matrix and single mistakes."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from ieam_jax.data.dataset import Dataset
from ieam_jax.tools.report import data_urls

_CLASS_COUNT, _CONFUSION_COUNT = 10, 2
_MAX_MATRIX_CLASSES = 20
_MAX_MISTAKES, _MAX_MISTAKES_PER_PAIR = 18, 3


@dataclasses.dataclass(frozen=True)
class ConfusionMatrix:
    """`counts` has a row for each of `labels`, and a last column for all other classes."""

    labels: list[int]
    counts: Int[np.ndarray, "classes classes_and_other"]


def list_worst_classes(
    labels: np.ndarray, predictions: np.ndarray, describe_class: Callable[[int], dict[str, Any]]
) -> list[dict[str, Any]]:
    classes, indices, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    accuracies, rows = 100 * np.bincount(indices, predictions == labels) / sizes, []
    for index in np.argsort(accuracies, kind="stable")[:_CLASS_COUNT]:
        mistakes = [
            describe_class(other) | {"percent": 100 * count / sizes[index]}
            for other, count in list_confusions(labels, predictions, classes[index])
        ]
        row = {"accuracy": accuracies[index], "images": sizes[index], "mistakes": mistakes}
        rows.append(describe_class(classes[index]) | row)
    return rows


def list_confusions(
    labels: np.ndarray, predictions: np.ndarray, label: int
) -> list[tuple[int, int]]:
    """The classes that `label`'s images are most often taken for, and how often."""
    wrong = np.sort(predictions[(labels == label) & (predictions != label)])
    return collections.Counter(wrong.tolist()).most_common(_CONFUSION_COUNT)


def compute_confusion_matrix(labels: np.ndarray, predictions: np.ndarray) -> ConfusionMatrix:
    """Of the most confused classes, if there are too many. Confused classes are adjacent."""
    sizes, rates = np.bincount(labels), collections.defaultdict[tuple[int, ...], float](float)
    is_wrong = labels != predictions
    for label, other in zip(labels[is_wrong].tolist(), predictions[is_wrong].tolist(), strict=True):
        # The two pseudo-counts keep one mistake in a tiny class from outranking many in another.
        rates[tuple(sorted((label, other)))] += 1 / (sizes[label] + 2)
    clusters: list[list[int]] = []
    for pair in sorted(rates, key=lambda pair: (-rates[pair], pair)):
        joined = [cluster for cluster in clusters if set(pair) & set(cluster)]
        merged = [label for cluster in joined for label in cluster]
        added = [label for label in pair if label not in merged]
        if sum(map(len, clusters)) + len(added) <= _MAX_MATRIX_CLASSES:
            index = clusters.index(joined[0]) if joined else len(clusters)
            clusters = [cluster for cluster in clusters if cluster not in joined]
            clusters.insert(index, merged + added)
    ordered = [label for cluster in clusters for label in cluster]
    ordered = [*ordered, *np.setdiff1d(labels, ordered).tolist()][:_MAX_MATRIX_CLASSES]
    # A class without images has only a column, which would interrupt the diagonal.
    ordered = sorted(ordered, key=lambda label: label not in labels)

    positions = np.full(max(labels.max(), predictions.max()) + 1, len(ordered))
    positions[ordered] = np.arange(len(ordered))
    counts = np.zeros((len(ordered) + 1,) * 2, int)
    np.add.at(counts, (positions[labels], positions[predictions]), 1)
    return ConfusionMatrix(ordered, counts[:-1])


def select_mistakes(
    labels: np.ndarray, predictions: np.ndarray, probabilities: np.ndarray | None = None
) -> list[int]:
    """The rows of the most confident mistakes. No pair of classes can crowd out the others."""
    rows, selected = np.flatnonzero(labels != predictions), []
    pair_counts = collections.Counter[tuple[int, int]]()
    if probabilities is not None:
        keys: np.ndarray = -probabilities[rows]
        order = np.argsort(keys, kind="stable")
        rows = rows[order]
    for row in rows.tolist():
        pair_counts[pair := (labels[row], predictions[row])] += 1
        if pair_counts[pair] <= _MAX_MISTAKES_PER_PAIR:
            selected.append(row)
        if len(selected) == _MAX_MISTAKES:
            break
    return selected


def list_mistakes(
    dataset: Dataset,
    class_names: Sequence[str],
    indices: np.ndarray,
    labels: np.ndarray,
    predictions: np.ndarray,
    probabilities: np.ndarray | None = None,
) -> list[dict[str, Any]]:
    """`indices` are the data set's, and the other arrays have an entry for each."""
    return [
        {
            "image": data_urls.embed_thumbnail(dataset.read_image(indices[row])),
            "file_name": dataset.splits.images[indices[row]],
            "truth": class_names[labels[row]],
            "prediction": class_names[predictions[row]],
            "probability": None if probabilities is None else probabilities[row],
        }
        for row in select_mistakes(labels, predictions, probabilities)
    ]
