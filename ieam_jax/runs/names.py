"""Where the images come from on which a model's class names are checked."""

import contextlib
import dataclasses
from collections.abc import Mapping

import numpy as np

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.image_sources import ImageList
from ieam_jax.data.inputs import ImageInput
from ieam_jax.data.thumbnails import group_images
from ieam_jax.errors import UserError
from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.fewshot.heads.base import create_head
from ieam_jax.names.examples import Examples, ExampleSelection
from ieam_jax.names.fitting import LabelledImages, NameRequest, fit_names
from ieam_jax.names.joint import (
    JointClassifier,
    create_names,
    join_classifiers,
    merge_descriptions,
)
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runs.encoding import DEFAULT_CONFIG, Encoder
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.storage.arrays import load_arrays
from ieam_jax.tasks.classifier import Classifier


def get_labelled_images(dataset: Dataset) -> LabelledImages:
    splits = dataset.splits
    return LabelledImages(dataset, splits.labels, splits.get_groups(), splits.class_names)


def add_names_for_test(
    tested: Classifier, final: JointClassifier, dataset: Dataset, train: np.ndarray
) -> JointClassifier:
    """For a model that a user's final one followed. Only its own `train` images weigh the names."""
    base = dataclasses.replace(tested, stored_calibration=final.base.calibration)
    descriptions = {name: final.names.descriptions[name] for name in base.candidate_names}
    data, request = get_labelled_images(dataset), NameRequest(descriptions, final.names.settings)
    return fit_names(base, request, data, data.select_examples(train))[0]


def add_names_to_model(
    base: Classifier, request: NameRequest, directory: RunDirectory | None
) -> JointClassifier:
    """They are checked on the run's images, if it has `examples` and its data is unchanged."""
    merge_descriptions(base.candidate_names, request.descriptions)  # Fails before any long work.
    if directory and (dataset := _open_unchanged_dataset(directory)):
        selection = ExampleSelection.from_arrays(load_arrays(directory.examples))
        return fit_names(base, request, get_labelled_images(dataset), selection)[0]
    names = create_names(base, request.descriptions, request.settings)
    return join_classifiers(base, names, Examples([], np.zeros(0, int), names.targets[:0]))[0]


def fit_support(request: NameRequest, support: Mapping[str, list[ImageInput]]) -> JointClassifier:
    """What `custom_fewshot` would make of the names and these examples."""
    if len(support) < 2:
        raise UserError("Beside names alone, the support needs examples of at least two classes.")
    images = ImageList([image for members in support.values() for image in members])
    images.check_readable()
    indices = np.arange(len(images))
    labels = np.repeat(np.arange(len(support)), list(map(len, support.values())))
    data = LabelledImages(images, labels, group_images(images, labels), list(support))
    encoder = Encoder.from_spec(DEFAULT_CONFIG, {})
    assert isinstance(encoder.config, FewShotConfig)
    arguments = encoder.encode(images), labels, data.class_names, data.groups
    head = create_head(encoder.config.head)
    base, validation = ExampleClassifier.fit(encoder.backbone, head, *arguments)
    base = base.with_backbone(encoder.backbone, encoder.variables)
    base = base.with_learned_images(map(images.get_digest, range(len(images))))
    return fit_names(base, request, data, data.select_examples(indices, validation))[0]


def _open_unchanged_dataset(directory: RunDirectory) -> Dataset | None:
    if directory.examples.exists():
        config, fingerprints = directory.read_config()
        with contextlib.suppress(UserError):
            dataset = prepare_dataset(config)
            if dataset.fingerprints.items() <= fingerprints.items():
                return dataset
    return None
