"""The section of a report that shows where the model looks."""

from typing import Any

import numpy as np
from PIL import Image

from ieam_jax.data.dataset import Dataset
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tools.report import attention, charts, data_urls, support_maps

_SUPPORT_MAP_COUNT = 6


def create_sections(
    classifier: Classifier, dataset: Dataset, directory: RunDirectory
) -> dict[str, Any]:
    """Support maps, or the attention figure where it is informative, or nothing."""
    if not classifier.variables:
        return {}
    if dataset.is_user_data or support_maps.has_misleading_rollout(classifier.backbone):
        try:
            return {"support_maps": _list_support_maps(classifier, dataset)}
        except support_maps.UnsupportedBackboneError:
            return {}
    if not (kind := classifier.backbone.attention_kind):
        return {}
    name, image_count = ("rollout", 4) if kind == "global" else ("neighbors", 2)
    model = attention.TitledModel.from_run(directory, classifier)
    figure = attention.create_figure([model], attention.sample_images(dataset, image_count))
    return {name: charts.embed_figure(figure, "jpeg")}


def _list_support_maps(classifier: Classifier, dataset: Dataset) -> list[dict[str, Any]]:
    indices = _sample_indices(dataset)
    images = [classifier.preprocessor(dataset.read_image(index)) for index in indices]
    results = support_maps.compute_support_maps(classifier, images)
    learned = dataset.splits.final_train if dataset.is_user_data else ()
    return [
        {
            "image": data_urls.embed_image(Image.fromarray(image)),
            "overlay": data_urls.embed_image(charts.blend_overlay(image, weights)),
            "truth": dataset.splits.class_names[dataset.splits.labels[index]],
            "prediction": class_name,
            "is_learned": index in learned,
        }
        for index, image, (class_name, weights) in zip(indices, images, results, strict=True)
    ]


def _sample_indices(dataset: Dataset) -> list[int]:
    """Of as many classes as possible, and if there are any, images that no model learned from."""
    splits = dataset.splits
    pool = splits.user_test if dataset.is_user_data else splits.test
    is_empty = pool is None or not len(pool)
    shuffled = np.random.default_rng(0).permutation(splits.final_train if is_empty else pool)
    is_repeat = np.ones(len(shuffled), bool)
    is_repeat[np.unique(splits.labels[shuffled], return_index=True)[1]] = False
    return shuffled[np.argsort(is_repeat, kind="stable")[:_SUPPORT_MAP_COUNT]].tolist()
