"""Adding names to a fitted model, given the images that it learned from."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from ieam_jax.config.schema import Config
from ieam_jax.data.class_names import read_class_names
from ieam_jax.data.image_sources import ImageSource
from ieam_jax.evaluation.cross_validation import CrossValidation
from ieam_jax.names.classifier import TextSettings
from ieam_jax.names.examples import ExampleSelection
from ieam_jax.names.joint import JointClassifier, create_names, join_classifiers
from ieam_jax.tasks.classifier import Classifier


@dataclasses.dataclass(frozen=True)
class NameRequest:
    """`descriptions` are by class name. A model's other classes take part with their labels."""

    descriptions: Mapping[str, str]
    settings: TextSettings

    @classmethod
    def from_config(cls, config: Config) -> Self | None:
        """It refuses a bad file or model at once."""
        if not config.uses_names:
            return None
        path, prompts = config.data.class_names, config.names.prompts
        descriptions = read_class_names(path, min_count=1) if path else {}
        settings = TextSettings().override(
            config.names.model, prompts.split("|") if prompts else None
        )
        settings.open_checkpoint()
        return cls(descriptions, settings)


@dataclasses.dataclass(frozen=True)
class LabelledImages:
    """Labels index `class_names`, and `groups` are near-duplicates."""

    images: ImageSource
    labels: np.ndarray
    groups: np.ndarray
    class_names: list[str]

    def select_examples(
        self, indices: np.ndarray, validation: CrossValidation | None = None
    ) -> ExampleSelection:
        digests = list(map(self.images.get_digest, indices.tolist()))
        arguments = indices, self.labels[indices], self.groups[indices], digests
        return ExampleSelection.create(*arguments, validation.held_out if validation else None)


def fit_names(
    base: Classifier,
    request: NameRequest,
    data: LabelledImages,
    selection: ExampleSelection,
    validation: CrossValidation | None = None,
) -> tuple[JointClassifier, CrossValidation | None]:
    """Also returns the `validation` that `selection` came from, with the names' effect.

    There, the classes that have only a name get the labels after `data`'s.
    """
    names = create_names(base, request.descriptions, request.settings)
    embeddings = names.embed_images(data.images, selection.indices, base.preprocessor)
    examples = selection.to_examples(data.class_names, data.labels, embeddings)
    joint, held_out = join_classifiers(base, names, examples)
    if not (validation and held_out and joint.calibration and selection.rows is not None):
        return joint, validation
    labels = {name: x for x, name in enumerate([*data.class_names, *joint.added_names])}
    classes = np.array([labels[name] for name in joint.candidate_names])
    held_out = held_out.with_numbering(selection.indices, classes)
    return joint, validation.with_predictions(
        selection.rows, held_out, joint.calibration.parameters
    )
