"""One model for all evidence: attributes or examples, and names."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ieam_jax.data.image_sources import ImageSource
from ieam_jax.data.names import match_names
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.evaluation.calibration import Calibration
from ieam_jax.evaluation.held_out import HeldOut
from ieam_jax.evaluation.unknown import measure_familiarity
from ieam_jax.names import prompts
from ieam_jax.names.classifier import NameClassifier, TextSettings
from ieam_jax.names.examples import Examples
from ieam_jax.names.fusion import compute_gaps, fit_fusion
from ieam_jax.names.reliability import Trust
from ieam_jax.tasks.classifier import (
    CLASSIFIERS,
    Classifier,
    HeadState,
    Outputs,
    deserialize_classifier,
)
from ieam_jax.utils.vectors import compute_softmax
from ieam_jax.weights.backbone import Backbone, Variables

_MIN_TRUSTED_RELIABILITY = 0.5


def merge_descriptions(
    known: Mapping[str, str] | list[str], descriptions: Mapping[str, str]
) -> dict[str, str]:
    """A model's classes with their descriptions, and then the entries that are none of them."""
    class_names = list(known)
    merged = dict(known) if isinstance(known, Mapping) else dict.fromkeys(known, "")
    matches = match_names(list(descriptions), class_names)
    for (name, description), indices in zip(descriptions.items(), matches, strict=True):
        if len(indices) > 1:
            candidates = format_truncated_list([class_names[index] for index in indices])
            raise UserError(f"The class name {name} fits {candidates}. Write it as the model does.")
        key = class_names[indices[0]] if indices else name
        merged[key] = description or merged.get(key, "")
    return merged


def create_names(
    base: Classifier, descriptions: Mapping[str, str], settings: TextSettings
) -> NameClassifier:
    """Of all of `base`'s classes, by their labels, and of the others in `descriptions`."""
    if not base.calibration:
        raise UserError(
            "Names cannot be weighed against this model, which has no calibration. Train it in a "
            "new --workdir, with two images of some classes."
        )
    names = NameClassifier.create(merge_descriptions(base.candidate_names, descriptions), settings)
    added = slice(len(base.candidate_names), None)
    prompts.check_distinct(names.targets[added], names.candidate_names[added], settings.model)
    tower = names.backbone.with_precision(base.backbone.precision)
    tower = dataclasses.replace(tower, decoding_version=base.backbone.decoding_version)
    return dataclasses.replace(names, backbone=tower)


def join_classifiers(
    base: Classifier, names: NameClassifier, examples: Examples
) -> tuple["JointClassifier", HeldOut | None]:
    """`names` are from `create_names`. Also returns the examples' held-out predictions."""
    calibration, examples = base.calibration, examples.with_classes(base.candidate_names)
    assert calibration
    base, targets = dataclasses.replace(base, stored_calibration=calibration), names.targets
    fusion = fit_fusion(names.scale * targets, examples, calibration.parameters, base.is_unseen)
    joint = JointClassifier.from_parts(base, names, examples, fusion.trust, fusion.weights)
    calibration = Calibration(fusion.parameters, calibration.references)
    return dataclasses.replace(
        joint, stored_calibration=calibration, learned_images=base.learned_images
    ), fusion.held_out


@CLASSIFIERS.register("joint")
@dataclasses.dataclass(frozen=True)
class JointClassifier(Classifier):
    """The outputs are `base`'s and then the image tower's, from the same pixels.

    The candidates are those of `names`: first `base`'s, and then those with only a name. docs/
    class-names.md has the formulas. With `examples`, changed classes can be weighed again.
    """

    base_classifier: Classifier
    names: NameClassifier
    examples: Examples
    trust: Trust
    weights: np.ndarray

    @classmethod
    def from_parts(
        cls, base: Classifier, names: NameClassifier, examples: Examples, trust: Trust, weights: Any
    ) -> Self:
        variables: Variables = {"base": base.variables, "names": names.variables}
        trust = Trust(*(np.float32(x) for x in trust))
        return cls(base.backbone, variables, base, names, examples, trust, np.float32(weights))

    @property
    def base(self) -> Classifier:
        return self.base_classifier

    @property
    def preprocessor(self) -> Preprocessor:
        return self.base.preprocessor

    @property
    def backbone_variables(self) -> Variables:
        return self.base.backbone_variables

    @property
    def candidate_names(self) -> list[str]:
        return self.names.candidate_names

    @property
    def added_names(self) -> list[str]:
        return self.candidate_names[self._base_count :]

    @property
    def evidence_names(self) -> list[str]:
        return self.base.evidence_names

    @property
    def output_width(self) -> int | None:
        return (self.base.output_width or 0) + self.names.targets.shape[1]

    @property
    def is_unseen(self) -> np.ndarray:
        return np.pad(self.base.is_unseen, (0, len(self.added_names)), constant_values=True)

    @property
    def head_state(self) -> HeadState:
        parts = {"base": self.base.state, "names": self.names.head_state}
        return parts | {"trust": tuple(self.trust), "weights": self.weights}

    def summarize(self) -> dict[str, Any]:
        """What results.json holds."""
        assert self.base.calibration
        is_checked = np.isin(np.arange(self._base_count), self.examples.labels)
        reliabilities = self.trust.reliabilities[: self._base_count]
        doubted = np.flatnonzero(is_checked & (reliabilities < _MIN_TRUSTED_RELIABILITY))
        return {
            "model": self.names.settings.model,
            "weight": float(self.weights[0] * self.base.calibration.parameters.seen_scale),
            "checked_count": int(is_checked.sum()),
            "doubted_classes": [self.candidate_names[column] for column in doubted],
            "added_classes": self.added_names,
        }

    def compute_outputs(self, variables: Variables, pixels: Array) -> Outputs:
        outputs = self.base.compute_outputs(variables["base"], pixels)
        return jnp.concatenate([outputs, self.names.compute_outputs(variables["names"], pixels)], 1)

    def complete_outputs(
        self, base_outputs: np.ndarray, images: ImageSource, indices: np.ndarray
    ) -> np.ndarray:
        embeddings = self.names.embed_images(images, indices, self.preprocessor)
        return np.hstack([base_outputs, embeddings])

    def score(self, state: HeadState, outputs: Outputs) -> Array:
        scores = self.base.score(state["base"]["head"], self._split(outputs)[0])
        return self._append_added(state, outputs, scores) + self._score_names(state, outputs)

    def score_on_host(self, outputs: np.ndarray) -> np.ndarray:
        state, scores = self.head_state, self.base.score_on_host(self._split(outputs)[0])
        return self._append_added(state, outputs, scores) + self._score_names(state, outputs)

    def flag_unknown(self, state: HeadState, outputs: Any, best_columns: Any) -> Any:
        """No reference resembles the images of a class with only a name, so its name decides."""
        base_outputs, embeddings = self._split(outputs)
        is_unfamiliar = self.base.flag_unknown(state["head"]["base"], base_outputs, best_columns)
        if not self.added_names:
            return is_unfamiliar
        names = state["head"]["names"]
        names = names | {"targets": names["targets"][self._base_count :]}
        is_unnamed = self.names.flag_unknown({"head": names}, embeddings, best_columns)
        return is_unfamiliar & (is_unnamed | (best_columns < self._base_count))

    def find_known(self, outputs: np.ndarray) -> np.ndarray:
        return self.base.find_known(self._split(outputs)[0])

    def check_adaptable(self) -> None:
        self.base.check_adaptable()

    def adapt(
        self, outputs: np.ndarray, columns: np.ndarray, is_known: np.ndarray, offsets: Any = 0.0
    ) -> np.ndarray:
        """The classes with only a name do not adapt, and their images influence no other."""
        scores, is_base = self.score_on_host(outputs)[:, columns], columns < self._base_count
        if is_base.sum() > 1:
            is_known = is_known & is_base[scores.argmax(axis=1)]
            names = self._score_names(self.head_state, outputs)[:, columns[is_base]]
            adapted = self.base.adapt(self._split(outputs)[0], columns[is_base], is_known, names)
            # Adaptation raises the scores, which must not change which side an image falls on.
            shifts = adapted.max(axis=1) - scores[:, is_base].max(axis=1)
            scores += shifts[:, None]
            scores[:, is_base] = adapted
        return scores + offsets

    def find_evidence(self, state: HeadState, outputs: Outputs, columns: Array) -> Array:
        base_columns = jnp.minimum(columns, self._base_count - 1)
        evidence = self.base.find_evidence(
            state["base"]["head"], self._split(outputs)[0], base_columns
        )
        return jnp.where((columns == base_columns)[:, None], evidence, -1)

    def map_backbones(self, transform: Callable[[Backbone], Backbone]) -> Self:
        base, names = self.base.map_backbones(transform), self.names.map_backbones(transform)
        return dataclasses.replace(self, backbone=base.backbone, base_classifier=base, names=names)

    def with_table(self, path: Path) -> tuple["JointClassifier", list[str]]:  # type: ignore[override]
        base, added = self.base.with_table(path)
        return self.rejoin(base, self.examples), added

    def with_examples(  # type: ignore[override]
        self, examples: Mapping[str, np.ndarray], *, only: bool
    ) -> "JointClassifier":
        parts = {name: self._split(rows) for name, rows in examples.items()}
        base = self.base.with_examples({name: x[0] for name, x in parts.items()}, only=False)
        return self.rejoin(base, self.examples.with_images({x: y[1] for x, y in parts.items()}))

    def rejoin(
        self, base: Classifier, examples: Examples, descriptions: Mapping[str, str] | None = None
    ) -> "JointClassifier":
        """With another base model, more examples, or other descriptions."""
        names = create_names(base, descriptions or self.names.descriptions, self.names.settings)
        base = dataclasses.replace(base, learned_images=self.learned_images)
        return join_classifiers(base, names, examples)[0]

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        (base, base_arrays), (names, name_arrays) = self.base.serialize(), self.names.serialize()
        arrays = {"base": base_arrays, "names": name_arrays, "examples": self.examples.to_arrays()}
        return {"base": base, "names": names}, arrays | {
            "trust": self.trust._asdict(),
            "weights": self.weights,
        }

    @classmethod
    def from_stored(
        cls, backbone: Backbone, description: Mapping[str, Any], arrays: dict[str, Any]
    ) -> Self:
        base, names = (deserialize_classifier(description[x], arrays[x]) for x in ("base", "names"))
        assert isinstance(names, NameClassifier)
        examples = Examples.from_arrays(base.candidate_names, arrays["examples"])
        return cls.from_parts(base, names, examples, Trust(**arrays["trust"]), arrays["weights"])

    @property
    def _base_count(self) -> int:
        return len(self.base.candidate_names)

    def _split(self, outputs: Any) -> list[Any]:
        base_width = outputs.shape[1] - self.names.targets.shape[1]
        return outputs.__array_namespace__().split(outputs, [base_width], axis=1)

    def _score_names(self, state: HeadState, outputs: Any) -> Any:
        cosines = self.names.score(state["names"], self._split(outputs)[1])
        probabilities = compute_softmax(self.names.scale * cosines)
        return state["weights"] * Trust(*state["trust"]).compute_log_ratios(probabilities)

    def _append_added(self, state: HeadState, outputs: Any, scores: Any) -> Any:
        if not self.added_names:
            return scores
        assert self.base.calibration
        familiarity = measure_familiarity(state["base"]["references"], self._split(outputs)[0])
        starts = scores.max(axis=1) + compute_gaps(familiarity, self.base.calibration.parameters)
        xp = scores.__array_namespace__()
        added = xp.broadcast_to(starts[:, None], (scores.shape[0], len(self.added_names)))
        return xp.concatenate([scores, added], axis=1)
