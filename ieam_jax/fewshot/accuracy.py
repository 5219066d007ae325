"""A few-shot model's accuracy on its test images."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.errors import UserError
from ieam_jax.fewshot import evaluation
from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.tasks.classifier import Classifier

ALL_SHOTS = "all"  # The key of a result for which every training image is a support image.


def evaluate_classifier(
    config: FewShotConfig, classifier: Classifier, open_dataset: Callable[[], Dataset]
) -> dict[str, dict[str, float]]:
    """With the config's head: on a user's own test split, or else on episodes."""
    base = ExampleClassifier.get_base(classifier)
    head = base.create_head(config.head)
    if base.queries is None:
        arguments = base.features, base.labels, base.class_names, head
        return evaluation.evaluate_features(config, *arguments)
    outputs = base.queries["features"]
    if classifier is not base:
        if head != base.head:
            raise UserError("The names were weighed for this run's head, so it cannot change.")
        dataset = open_dataset()
        outputs = classifier.complete_outputs(outputs, dataset, dataset.splits.test)
    elif head != base.head:
        classifier = dataclasses.replace(base, head=head, stored_fit=None)
    predictions = classifier.predict_columns(outputs, adapt=config.is_transductive)
    return {ALL_SHOTS: _summarize_predictions(predictions, base.queries["labels"])}


def evaluate_queries(classifier: ExampleClassifier) -> dict[str, float]:
    assert classifier.queries
    predictions = classifier.predict_columns(classifier.queries["features"])
    return _summarize_predictions(predictions, classifier.queries["labels"])


def _summarize_predictions(predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The accuracy over images, and its distance to the further end of Wilson's 95% interval."""
    count, z = len(labels), 1.96
    accuracy = float(np.mean(predictions == labels))
    center = (accuracy * count + z**2 / 2) / (count + z**2)
    half_width = z * math.sqrt(accuracy * (1 - accuracy) * count + z**2 / 4) / (count + z**2)
    return {"accuracy": 100 * accuracy, "ci95": 100 * (abs(center - accuracy) + half_width)}
