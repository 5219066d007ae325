"""A trained zero-shot model."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from jax import Array

from ieam_jax.config.options import apply_options
from ieam_jax.config.schema import Train
from ieam_jax.data import attributes
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.feature_dataset import FeatureDataset
from ieam_jax.data.names import normalize_name
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.evaluation.unknown import compute_references
from ieam_jax.inference.batched import Inference
from ieam_jax.tasks.classifier import CLASSIFIERS, Classifier, HeadState, Outputs
from ieam_jax.weights.backbone import (
    Backbone,
    Readout,
    Variables,
    nest_backbone_variables,
    select_backbone_variables,
)
from ieam_jax.zsl.classes import Classes
from ieam_jax.zsl.evidence import select_evidence
from ieam_jax.zsl.heads import ZERO_SHOT_HEADS, FeatureHead
from ieam_jax.zsl.metrics import SeenUnseenCurve


@CLASSIFIERS.register("zero_shot")
@dataclasses.dataclass(frozen=True)
class AttributeClassifier(Classifier):
    """`class_names` is indexed by label, and γ belongs to the head's kind of score."""

    classes: Classes
    class_names: list[str]
    attribute_names: list[str]
    gamma: float

    resize_method = "stretch"

    @property
    def preprocessor(self) -> Preprocessor:
        return self.classes.head.readout.adjust_preprocessor(super().preprocessor)

    @property
    def backbone_variables(self) -> Variables:
        return select_backbone_variables(self.variables)

    @property
    def candidate_names(self) -> list[str]:
        return [self.class_names[label] for label in self.classes.candidates]

    @property
    def evidence_names(self) -> list[str]:
        return self.attribute_names

    @property
    def is_unseen(self) -> np.ndarray:
        return self.classes.image_weights == 0

    @functools.cached_property
    def head_state(self) -> HeadState:
        classes = self.classes
        seen_embeddings = classes.embeddings[classes.seen]
        # What sets each class apart. Classes from examples have no attributes that could.
        contrasts = np.pad(
            classes.embeddings - seen_embeddings.mean(axis=0), [(0, len(classes.examples)), (0, 0)]
        )
        return {
            "head": classes.head.arrays,
            "targets": classes.targets,
            "penalties": classes.get_penalties(self.gamma),
            "seen_embeddings": seen_embeddings,
            "contrasts": contrasts[classes.candidates],
        }

    def compute_outputs(self, variables: Variables, pixels: Array) -> Outputs:
        return self.classes.head.compute_outputs(self.backbone, variables, pixels)

    def score(self, state: HeadState, outputs: Outputs) -> Array:
        head = dataclasses.replace(self.classes.head, **state["head"])
        return head.scores(outputs, state["targets"]) - state["penalties"]

    def find_evidence(self, state: HeadState, outputs: Outputs, columns: Array) -> Array:
        head = dataclasses.replace(self.classes.head, **state["head"])
        detected = head.detect_attributes(outputs, state["seen_embeddings"])
        return select_evidence(detected, state["contrasts"][columns], state["seen_embeddings"])

    def score_on_host(self, outputs: np.ndarray) -> np.ndarray:
        return self.classes.score(outputs, self.gamma)

    def adapt(
        self, outputs: np.ndarray, columns: np.ndarray, is_known: np.ndarray, offsets: Any = 0.0
    ) -> np.ndarray:
        return self.classes.adapt(outputs, self.gamma, columns, is_known, offsets)

    def check_adaptable(self) -> None:
        self.classes.head.check_adaptable()

    def compute_test_outputs(self, dataset: Dataset, train: Train) -> np.ndarray:
        """`train` gives the precision and the strategy."""
        if isinstance(dataset, FeatureDataset):
            return dataset.features[dataset.splits.test]
        model = dataclasses.replace(self, backbone=self.backbone.with_precision(train.precision))
        inference = Inference(
            model.compute_outputs,
            model.backbone,
            self.preprocessor,
            train.strategy,
            fixed_shape=isinstance(self.classes.head, FeatureHead),  # As in the feature cache.
        )
        return inference(self.variables, dataset, dataset.splits.test)

    def with_backbone(self, backbone: Backbone, variables: Variables) -> Self:
        return super().with_backbone(backbone, nest_backbone_variables(variables))

    def with_table(self, path: Path) -> tuple[Self, list[str]]:
        """New classes are unseen. The table's values replace those of other unseen classes."""
        table = attributes.read_table(
            path, known_classes=self.class_names, reader_version=self.backbone.decoding_version
        )
        classes, described_count = self.classes, len(self.classes.attributes)
        labels = {normalize_name(name): label for label, name in enumerate(self.class_names)}
        names, rows = self.class_names[:described_count], list(classes.attributes)
        values = table.get_columns(self.attribute_names, classes.attributes.mean(axis=0))
        for name, row in zip(table.class_names, values, strict=True):
            if (label := labels.get(normalize_name(name))) is None:
                names.append(name)
                rows.append(row)
            elif label in classes.unseen:
                rows[label] = row
            elif label >= described_count or not np.allclose(row, rows[label], rtol=1e-3):
                raise UserError(
                    f"{path} changes the attributes of {name}, which the model knows from "
                    "images. Leave that row out, or train again with the new table."
                )
        attributes.check_distinct_rows(names, np.array(rows))
        unseen = np.concatenate([classes.unseen, np.arange(described_count, len(names))])
        shift = len(names) - described_count
        examples = {x + shift * (x >= described_count): y for x, y in classes.examples.items()}
        classes = dataclasses.replace(
            classes, attributes=np.array(rows), unseen=unseen, examples=examples
        )
        names += self.class_names[described_count:]
        return dataclasses.replace(self, classes=classes, class_names=names), table.class_names

    def with_examples(self, examples: Mapping[str, np.ndarray], *, only: bool) -> Self:
        """The examples may also be of a class that has only attributes or examples so far."""
        classes, names = self.classes, list(self.class_names)
        labels = {normalize_name(name): label for label, name in enumerate(names)}
        if fitted := [x for x in examples if labels.get(normalize_name(x), -1) in classes.seen]:
            raise UserError(
                f"The model already knows {format_truncated_list(fitted)}. To give a seen class "
                "more images, put them in data.source and train again."
            )
        merged = dict(classes.examples)
        for name, rows in examples.items():
            if (label := labels.get(normalize_name(name), len(names))) == len(names):
                names.append(name)
            merged[label] = np.concatenate([merged.get(label, rows[:0]), rows])
        if calibration := self.calibration:
            added = [compute_references(x, np.zeros(len(x), int)) for x in examples.values()]
            references = np.vstack([calibration.references, *added])
            calibration = dataclasses.replace(calibration, references=references)
        return dataclasses.replace(
            self,
            classes=dataclasses.replace(classes, examples=merged),
            class_names=names,
            stored_calibration=calibration,
        )

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        classes, head = self.classes, self.classes.head
        description = {
            "head": {
                "kind": ZERO_SHOT_HEADS.get_name(type(head)),
                "settings": dataclasses.asdict(head.settings),
                "readout": head.readout.to_dict(),
            },
            "gamma": self.gamma,
            "class_names": self.class_names,
            "attribute_names": self.attribute_names,
            "seen": classes.seen.tolist(),
            "unseen": classes.unseen.tolist(),
            "example_labels": list(classes.examples),
        }
        return description, {
            **self.variables,
            "attributes": classes.attributes,
            "head": head.arrays,
            "examples": {str(label): rows for label, rows in classes.examples.items()},
        }

    @classmethod
    def from_stored(
        cls, backbone: Backbone, description: Mapping[str, Any], arrays: dict[str, Any]
    ) -> Self:
        stored = description["head"]
        head_class = ZERO_SHOT_HEADS.get(stored["kind"])
        settings: object = apply_options(head_class.settings_class, "head", stored["settings"])
        head = head_class(settings, Readout(**stored["readout"]), **arrays.pop("head", {}))
        seen, unseen = (np.array(description[name], int) for name in ("seen", "unseen"))
        stored_examples = arrays.pop("examples", {})
        examples = {label: stored_examples[str(label)] for label in description["example_labels"]}
        classes = Classes(arrays.pop("attributes"), seen, unseen, head, examples)
        names = description["class_names"], description["attribute_names"]
        return cls(backbone, arrays, classes, *names, description["gamma"])


def compute_test_curve(
    classifier: Classifier, outputs: np.ndarray, labels: np.ndarray, *, adapt: bool
) -> SeenUnseenCurve:
    """Of a model whose `base` knows attributes. Adaptation uses its γ at every point."""
    base = AttributeClassifier.get_base(classifier)
    added_count = len(classifier.candidate_names) - len(base.candidate_names)
    penalties = np.pad(base.classes.get_penalties(base.gamma), (0, added_count))
    blocks = (x + penalties for x in classifier.score_test_outputs(outputs, adapt=adapt))
    return base.classes.compute_curve(blocks, labels, added_count)


def compute_test_metrics(
    classifier: Classifier, base_outputs: np.ndarray, dataset: Dataset, *, adapt: bool
) -> dict[str, float]:
    tests = dataset.splits.test
    outputs = classifier.complete_outputs(base_outputs, dataset, tests)
    curve = compute_test_curve(classifier, outputs, dataset.splits.labels[tests], adapt=adapt)
    return curve.metrics(AttributeClassifier.get_base(classifier).gamma)
