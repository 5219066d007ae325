"""What is measured on a draw's fresh images. All values are in percent."""

from collections.abc import Mapping, Sequence

import numpy as np

Row = dict[str, float]

_BIN_COUNT = 10
_BINS = [f"bin_{index}" for index in range(_BIN_COUNT)]


def compute_recalls(predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return 100 * np.bincount(labels, predictions == labels) / np.bincount(labels)


def measure_calibration(probabilities: np.ndarray, labels: np.ndarray) -> Row:
    """The expected calibration error of the best class, and its signed terms by bin."""
    confidence, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    bins = np.minimum(confidence * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    terms = 100 * np.bincount(bins, confidence - is_correct, _BIN_COUNT) / len(labels)
    return {"calibration_error": np.abs(terms).sum(), **dict(zip(_BINS, terms, strict=True))}


def compare_estimate(estimate: float, interval: Sequence[float], actual: float) -> Row:
    low, high = interval
    return {
        "bias": estimate - actual,
        "coverage": 100.0 * (low <= actual <= high),
        "interval_width": high - low,
    }


def average_rows(rows: Sequence[Mapping[str, float]]) -> Row:
    """Each metric's mean over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    means = {name: np.mean([row[name] for row in rows if name in row]) for name in names}
    if "calibration_error" in means:
        means["pooled_calibration_error"] = sum(abs(means.pop(name)) for name in _BINS)
    return {"draws": len(rows)} | {name: round(float(x), 2) for name, x in means.items()}
