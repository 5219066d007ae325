"""The confusions, advice and number formats of a report, on hand-worked cases."""

import numpy as np
import pytest

from ieam_jax.tools.report import advice, confusions, rendering


def create_results(**counts_and_accuracies):
    items = enumerate(counts_and_accuracies.items())
    return [advice.ClassResult(label, name, *values) for label, (name, values) in items]


def test_confused_classes_are_adjacent_and_a_class_without_images_is_last():
    labels, predictions = np.array([[0, 0, 1, 1, 2, 2, 2, 3], [2, 2, 1, 4, 2, 2, 0, 3]])
    matrix = confusions.compute_confusion_matrix(labels, predictions)
    assert matrix.labels == [0, 2, 1, 3, 4]
    assert matrix.counts.tolist() == [
        [0, 2, 0, 0, 0, 0],
        [1, 2, 0, 0, 0, 0],
        [0, 0, 1, 0, 1, 0],
        [0, 0, 0, 1, 0, 0],
        [0, 0, 0, 0, 0, 0],
    ]


def test_truncated_matrix_keeps_the_most_confused_classes(monkeypatch):
    monkeypatch.setattr(confusions, "_MAX_MATRIX_CLASSES", 2)
    labels, predictions = np.array([[0, 1, 2, 2, 2, 2, 3], [1, 1, 3, 3, 3, 0, 3]])
    matrix = confusions.compute_confusion_matrix(labels, predictions)
    assert (matrix.labels, matrix.counts.tolist()) == ([2, 3], [[0, 3, 1], [0, 1, 0]])


def test_most_confident_mistakes_come_first_with_three_per_pair():
    labels, predictions = np.array([[0, 0, 0, 0, 1, 1], [1, 1, 1, 1, 0, 1]])
    probabilities = np.array([0.6, 0.9, 0.7, 0.8, 0.5, 1])
    assert confusions.select_mistakes(labels, predictions, probabilities) == [1, 3, 2, 4]


def test_classes_needing_images():
    results = create_results(
        small=(4, 100), good=(5, 100), weak=(9, 80), large=(10, 20), poor=(4, 25), single=(1, None)
    )
    names = [x.name for x in advice.select_classes_needing_images(results)]
    assert names == ["single", "poor", "small", "weak"]


def test_difficult_classes_have_enough_images_and_a_score():
    results = create_results(
        poor=(10, 70), fair=(20, 75), small=(9, 0), worst=(30, 10), unscored=(30, None)
    )
    assert [x.name for x in advice.select_difficult_classes(results)] == ["worst", "poor"]


@pytest.mark.parametrize(("percent", "expected"), [(100, "100%"), (99.8, "99%"), (66.7, "67%")])
def test_percent_never_rounds_up_to_100(percent, expected):
    assert rendering.format_percent(percent) == expected
