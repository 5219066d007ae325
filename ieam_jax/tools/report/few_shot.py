"""The sections of a few-shot run's report."""

from typing import Any

import jax
import numpy as np

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import FewShotSplits
from ieam_jax.fewshot import evaluation
from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.fewshot.transduction import create_test_head
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tools.report import charts, data_urls
from ieam_jax.tools.report.confusions import list_mistakes, list_worst_classes

_WAYS_SHOWN = 10
_IMAGES_SHOWN = 5


def create_sections(
    model: Classifier,
    dataset: Dataset[FewShotSplits],
    config: FewShotConfig,
    test: dict,
) -> dict[str, Any]:
    classifier = ExampleClassifier.get_base(model)
    if classifier.queries:
        outputs = model.complete_outputs(
            classifier.queries["features"], dataset, dataset.splits.test
        )
        predictions = model.predict_columns(outputs, adapt=config.is_transductive)
        classes = [{"name": name, "side": ""} for name in classifier.class_names]
        labels = classifier.queries["labels"]
        return {
            "worst": list_worst_classes(labels, predictions, classes.__getitem__),
            "test_mistakes": list_mistakes(
                dataset, classifier.class_names, dataset.splits.novel, labels, predictions
            ),
        }
    return {
        "by_shots": _plot_by_shots(test, config.test.ways),
        **_sample_episode(classifier, dataset, config),
    }


def _plot_by_shots(test: dict[str, dict[str, float]], ways: int) -> str:
    axes = charts.create_axes("shots", "accuracy, %")
    accuracies, intervals = ([x[name] for x in test.values()] for name in ("accuracy", "ci95"))
    axes.bar(list(test), accuracies, 0.6, yerr=intervals, capsize=4)
    axes.axhline(100 / ways, color="black", linestyle="--", linewidth=1, label="chance")
    axes.set(ylim=(0, 102))
    axes.grid(False, axis="x")
    axes.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1))
    return charts.embed_figure(axes.figure)


def _sample_episode(
    classifier: ExampleClassifier, dataset: Dataset[FewShotSplits], config: FewShotConfig
) -> dict[str, Any]:
    head, shape = (
        create_test_head(config.head, classifier.head),
        evaluation.list_test_shapes(config)[0],
    )
    keys = np.arange(4, dtype=np.uint32).reshape(2, 2)
    run_episode = jax.jit(lambda *inputs: evaluation.run_episode(head, shape, *inputs))
    (support, query), predictions = jax.device_get(
        run_episode(classifier.features, classifier.labels, keys)
    )
    names = [classifier.class_names[label] for label in classifier.labels[support[:, 0]]]

    def embed_image(row: int) -> str:
        return data_urls.embed_thumbnail(dataset.read_image(dataset.splits.novel[row]))

    def list_queries(way: int) -> list[dict[str, Any]]:
        return [
            {
                "image": embed_image(row),
                "is_correct": predicted == way,
                "prediction": names[predicted],
            }
            for row, predicted in zip(query[way, :_IMAGES_SHOWN], predictions[way], strict=False)
        ]

    return {
        "shape": shape,
        "episode_accuracy": 100 * np.mean(predictions == np.arange(shape.ways)[:, None]),
        "episode": [
            {
                "name": name,
                "support": [embed_image(row) for row in support[way, :_IMAGES_SHOWN]],
                "queries": list_queries(way),
            }
            for way, name in enumerate(names[:_WAYS_SHOWN])
        ],
    }
