"""The sections that open the report of a user's data."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ieam_jax.data.dataset import Dataset
from ieam_jax.evaluation.summaries import describe_estimate, describe_names
from ieam_jax.storage.arrays import load_arrays
from ieam_jax.storage.layout import RunLayout
from ieam_jax.tools.report import advice, confusions, data_urls

# Only the worst classes get a picture, and the next ones a collapsed row.
_PICTURED_CLASS_COUNT, _MAX_CLASS_ROWS = 20, 500
_ICON_SIZE = 96
_MAX_UNSCORED_CLASSES = 60


def create_sections(
    results: Mapping[str, Any], dataset: Dataset, layout: RunLayout
) -> dict[str, Any]:
    splits = dataset.splits
    sizes = np.bincount(splits.labels[splits.final_train], minlength=len(splits.class_names))
    estimate = results.get("cross_validation")
    sections: dict[str, Any] = {
        "class_count": len(sizes),
        "image_count": len(splits.labels),
        "has_test_split": splits.user_test is not None,
        "estimate": estimate,
        # An older run has no entry, and None means that nothing could be scored.
        "summary": list(describe_estimate(estimate)) if "cross_validation" in results else [],
        "classes_without_images": [splits.class_names[x] for x in np.flatnonzero(sizes == 0)],
    }
    names = splits.class_names
    if weighed := results.get("names"):
        sections["summary"] += describe_names(weighed)
        names = names + weighed["added_classes"]
        sections["class_count"] = len(names)
    if estimate is None:
        return sections | {"classes": _list_classes(dataset, sizes)}
    rows = load_arrays(layout.held_out, "Delete results.json, and run again.")
    return sections | _analyze_held_out(estimate, rows, dataset, names)


def _analyze_held_out(
    estimate: Mapping[str, Any], rows: Mapping[str, np.ndarray], dataset: Dataset, names: list[str]
) -> dict[str, Any]:
    # The final model has images of all these classes, so the rows that hid them would mislead.
    seen = np.flatnonzero(~rows["is_unseen"])
    kept = seen[np.unique(rows["indices"][seen], return_index=True)[1]]
    indices, labels, predictions, probabilities = (
        rows[name][kept] for name in ("indices", "labels", "predictions", "probabilities")
    )
    unseen_accuracies = estimate.get("per_class_unseen", {})
    classes = [
        advice.ClassResult(
            label, name, count, estimate["per_class"][name], unseen_accuracies.get(name)
        )
        for label, name in enumerate(names)
        if (count := estimate["group_counts"].get(name))
    ]
    ranked = advice.sort_by_accuracy(classes)

    def describe_confusions(result: advice.ClassResult) -> list[tuple[str, int]]:
        pairs = confusions.list_confusions(labels, predictions, result.label)
        return [(names[label], count) for label, count in pairs]

    matrix = confusions.compute_confusion_matrix(labels, predictions)
    return {
        "describe_confusions": describe_confusions,
        "class_rows": ranked[:_MAX_CLASS_ROWS],
        "scored_class_count": len(ranked),
        "icons": [
            _embed_example(dataset, x.label, _ICON_SIZE) for x in ranked[:_PICTURED_CLASS_COUNT]
        ],
        "classes_needing_images": advice.select_classes_needing_images(classes),
        "difficult_classes": advice.select_difficult_classes(classes),
        "sufficient_image_count": advice.SUFFICIENT_IMAGE_COUNT,
        "matrix_names": [names[label] for label in matrix.labels],
        "matrix_counts": matrix.counts.tolist(),
        "is_matrix_complete": set(labels.tolist()) <= set(matrix.labels),
        "mistakes": confusions.list_mistakes(
            dataset, names, indices, labels, predictions, probabilities
        ),
        "mistake_count": int(np.sum(labels != predictions)),
        "scored_image_count": len(labels),
    }


def _list_classes(dataset: Dataset, sizes: np.ndarray) -> list[dict[str, Any]]:
    return [
        {
            "name": dataset.splits.class_names[label],
            "image_count": sizes[label],
            "image": _embed_example(dataset, label, data_urls.THUMBNAIL_SIZE),
        }
        for label in np.flatnonzero(sizes)[:_MAX_UNSCORED_CLASSES].tolist()
    ]


def _embed_example(dataset: Dataset, label: int, size: int) -> str:
    index = int(np.argmax(dataset.splits.labels == label))
    return data_urls.embed_thumbnail(dataset.read_image(index), size=size)
