"""What `--adapt` gains or loses, on batches such as users have."""

from collections.abc import Callable

import numpy as np

from benchmarks.own_data import metrics
from benchmarks.own_data.draws import Draw
from benchmarks.own_data.pools import Pool

_SMALL_SIZE, _REPEAT_COUNT = 8, 4


def list_batches(labels: np.ndarray, rng: np.random.Generator) -> list[tuple[str, np.ndarray]]:
    """Kinds of batch, each with indices into `labels`."""
    class_count, batches = labels.max() + 1, [("whole", np.arange(len(labels)))]
    for _ in range(_REPEAT_COUNT):
        weights = rng.dirichlet(np.full(class_count, 0.3))
        batches += [
            ("small", rng.permutation(len(labels))[:_SMALL_SIZE]),
            (
                "unbalanced",
                np.flatnonzero(rng.random(len(labels)) < (weights / max(weights))[labels]),
            ),
            ("one_class", np.flatnonzero(labels == rng.integers(class_count))),
            ("mostly_unknown", rng.permutation(len(labels))[: 2 * _SMALL_SIZE]),
        ]
    return batches


def measure_adaptation(
    predict: Callable[..., np.ndarray],
    pool: Pool,
    draw: Draw,
    unrelated: Pool,
    rng: np.random.Generator,
) -> metrics.Row:
    """The change in accuracy. Half of the unknown images are of the pool's other classes."""
    features, labels = pool.features[draw.fresh], draw.fresh_labels
    others = pool.features[~np.isin(pool.labels, draw.classes)]
    is_correct, rows = predict(features) == labels, []
    for kind, indices in list_batches(labels, rng):
        batch = [features[indices]]
        if kind == "mostly_unknown":
            batch += [
                x[rng.permutation(len(x))[: 2 * len(indices)]] for x in (unrelated.features, others)
            ]
        predictions = predict(np.vstack(batch), adapt=True)[: len(indices)]
        gain = np.mean(predictions == labels[indices]) - is_correct[indices].mean()
        rows.append({f"adapt_{kind}": 100 * gain})
    return {name: x for name, x in metrics.average_rows(rows).items() if name != "draws"}
