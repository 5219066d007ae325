"""A trained few-shot model."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ieam_jax.config import few_shot_schema
from ieam_jax.config.options import apply_options
from ieam_jax.data.names import normalize_name
from ieam_jax.errors import UserError
from ieam_jax.evaluation.calibration import Calibration, create_calibration
from ieam_jax.evaluation.cross_validation import CrossValidation
from ieam_jax.evaluation.unknown import compute_references
from ieam_jax.fewshot.cross_validation import cross_validate
from ieam_jax.fewshot.fitting import create_score_fn, fit_head
from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Fitted, Head, create_head
from ieam_jax.fewshot.transduction import adapt_to_queries, fit_space
from ieam_jax.tasks.classifier import CLASSIFIERS, Classifier, HeadState, Outputs
from ieam_jax.weights.backbone import Backbone, Variables


@CLASSIFIERS.register("few_shot")
@dataclasses.dataclass(frozen=True)
class ExampleClassifier(Classifier):
    """A backbone, and its features of the known classes' images. Labels index `class_names`.

    Attributes:
        stored_fit: the head's fit to these features, if it was saved.
        queries: the "features" and "labels" of a user's test images, if they share these classes.
    """

    features: Float[np.ndarray, "images features"]
    labels: Int[np.ndarray, " images"]
    class_names: list[str]
    head: Head
    stored_fit: Fitted | None = None
    queries: dict[str, np.ndarray] | None = None

    resize_method = "center_crop"

    @classmethod
    def fit(
        cls,
        backbone: Backbone,
        head: Head,
        features: np.ndarray,
        labels: np.ndarray,
        class_names: list[str],
        groups: np.ndarray | None,
    ) -> tuple[Self, CrossValidation | None]:
        """A calibrated model, as yet without the backbone's variables."""
        validation = cross_validate(head, features, labels, class_names, groups)
        model = cls(backbone, {}, features, labels, class_names, head)
        return model.with_validation(validation), validation

    @property
    def candidate_names(self) -> list[str]:
        return self.class_names

    @functools.cached_property
    def head_state(self) -> HeadState:
        arguments = self.features, self.labels, len(self.class_names)
        return self.stored_fit or fit_head(self.head, *arguments)

    @functools.cached_property
    def calibration(self) -> Calibration | None:
        if self.stored_calibration or not self.head.is_closed_form:
            return self.stored_calibration
        return self.calibrate(
            cross_validate(self.head, self.features, self.labels, self.class_names)
        )

    def create_head(self, config: few_shot_schema.Head) -> Head:
        """The config's head, with what training has taught this model's head."""
        head = create_head(config, self.backbone)
        if type(head) is not type(self.head):
            return head
        return head.with_learned(
            {x: y for x, y in vars(self.head).items() if x not in config.options}
        )

    def calibrate(self, validation: CrossValidation | None) -> Calibration | None:
        references = compute_references(self.features, self.labels)
        parameters = validation.parameters if validation else None
        return create_calibration(references, parameters, self.head.default_scale)

    def with_validation(self, validation: CrossValidation | None) -> Self:
        calibration = self.calibrate(validation)
        return dataclasses.replace(self, stored_fit=self.head_state, stored_calibration=calibration)

    def compute_outputs(self, variables: Variables, pixels: Array) -> Outputs:
        return self.backbone.compute_features(variables, pixels)

    def score(self, state: HeadState, outputs: Outputs) -> Array:
        return self.head.score(state, outputs)

    def score_on_host(self, outputs: np.ndarray) -> np.ndarray:
        return create_score_fn(self.head, self.head_state)(outputs)

    def adapt(
        self, outputs: np.ndarray, columns: np.ndarray, is_known: np.ndarray, offsets: Any = 0.0
    ) -> np.ndarray:
        if self.head.is_transductive:
            return (
                np.asarray(jax.jit(self.head.score_together)(self.head_state, outputs))[:, columns]
                + offsets
            )
        scores = self.score_on_host(outputs)[:, columns] + offsets
        return adapt_to_queries(self._space, outputs, scores, columns, is_known)

    @functools.cached_property
    def _space(self) -> Fitted:
        return fit_space(self.features, self.labels, len(self.class_names))

    def with_table(self, path: Path) -> tuple[Self, list[str]]:
        raise UserError("A few-shot model knows no attributes. Give it examples, with --support.")

    def with_examples(self, examples: Mapping[str, np.ndarray], *, only: bool) -> Self:
        """The examples may also be of a known class."""
        kept = slice(0 if only else None)
        names, features, labels = self.class_names[kept], [self.features[kept]], [self.labels[kept]]
        known = {normalize_name(name): label for label, name in enumerate(names)}
        for name, rows in examples.items():
            if (label := known.get(normalize_name(name), len(names))) == len(names):
                names.append(name)
            features.append(rows)
            labels.append(np.full(len(rows), label))
        extended = dataclasses.replace(
            self,
            features=np.concatenate(features),
            labels=np.concatenate(labels),
            class_names=names,
            stored_fit=None,
            queries=None,
            stored_calibration=None,
        )
        if self.head.is_closed_form or not self.calibration:
            return extended
        # Folds of this head would take long, so it keeps its scales and its threshold.
        references = compute_references(extended.features, extended.labels)
        calibration = dataclasses.replace(self.calibration, references=references)
        return dataclasses.replace(extended, stored_calibration=calibration)

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        kind = FEW_SHOT_HEADS.get_name(type(self.head))
        head = {"kind": kind, "settings": dataclasses.asdict(self.head)}
        arrays = {"variables": self.variables, "features": self.features, "labels": self.labels}
        arrays["queries"] = self.queries or {}
        return {"class_names": self.class_names, "head": head}, arrays | {"fitted": self.head_state}

    @classmethod
    def from_stored(
        cls, backbone: Backbone, description: Mapping[str, Any], arrays: dict[str, Any]
    ) -> Self:
        head_class = FEW_SHOT_HEADS.get(description["head"]["kind"])
        return cls(
            backbone,
            arrays.get("variables", {}),
            arrays["features"],
            arrays["labels"],
            description["class_names"],
            apply_options(head_class, "head", description["head"]["settings"]),
            arrays["fitted"],
            arrays.get("queries"),
        )
