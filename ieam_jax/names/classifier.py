"""A model of classes that are known by their names alone."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from jax import Array

from ieam_jax.data.image_sources import ImageSource
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.errors import UserError
from ieam_jax.evaluation.calibration import Calibration, Parameters
from ieam_jax.inference.feature_cache import FeatureCache
from ieam_jax.names import prompts as prompting
from ieam_jax.tasks.classifier import CLASSIFIERS, Classifier, HeadState, Outputs
from ieam_jax.utils.vectors import l2_normalize, matmul
from ieam_jax.weights.backbone import BACKBONES, Backbone, Variables
from ieam_jax.weights.dual_encoders.checkpoint import DualEncoderCheckpoint

DEFAULT_MODEL = "google/siglip-base-patch16-224"


@dataclasses.dataclass(frozen=True)
class TextSettings:
    """How classes become embeddings: a CLIP or SigLIP model, and texts with {} for the class."""

    model: str = DEFAULT_MODEL
    prompts: tuple[str, ...] = prompting.DEFAULT_PROMPTS

    def override(self, model: str | None, prompts: Sequence[str] | None) -> Self:
        if model and Path(model).expanduser().exists():  # A stored model must find it again.
            model = str(Path(model).expanduser().absolute())
        prompting.check_prompts(prompts := self.prompts if prompts is None else prompts)
        return type(self)(model or self.model, tuple(prompts))

    def open_checkpoint(self) -> DualEncoderCheckpoint:
        checkpoint = DualEncoderCheckpoint.from_name(self.model)
        _ = checkpoint.image_tower  # It refuses any other kind of model.
        return checkpoint


@CLASSIFIERS.register("class_names")
@dataclasses.dataclass(frozen=True)
class NameClassifier(Classifier):
    """A score is the cosine of an image's embedding and a row of `targets`.

    Attributes:
        descriptions: by class name. They may be empty.
        neutral: the embeddings of texts that fit any image. Earlier releases' models have none.
    """

    targets: np.ndarray
    descriptions: dict[str, str]
    neutral: np.ndarray
    settings: TextSettings

    resize_method = "stretch"

    @classmethod
    def create(cls, descriptions: Mapping[str, str], settings: TextSettings) -> Self:
        checkpoint = settings.open_checkpoint()
        backbone = BACKBONES.get("image_tower")(
            checkpoint.image_tower, *checkpoint.layout.normalization
        ).with_precision("auto")
        targets, neutral = prompting.embed_classes(checkpoint, descriptions, settings.prompts)
        # The temperature is the checkpoint's own, and no images could give a threshold.
        scale = checkpoint.read_logit_scale()
        calibration = Calibration(Parameters(scale, scale, math.nan), targets)
        arguments = checkpoint.load_variables("image"), targets, dict(descriptions), neutral
        return cls(backbone, *arguments, settings, stored_calibration=calibration)

    @property
    def candidate_names(self) -> list[str]:
        return list(self.descriptions)

    @property
    def scale(self) -> float:
        assert self.calibration
        return self.calibration.parameters.seen_scale

    @property
    def head_state(self) -> HeadState:
        return {"targets": self.targets, "neutral": self.neutral}

    @property
    def detects_unknown(self) -> bool:
        return len(self.neutral) > 0

    def compute_outputs(self, variables: Variables, pixels: Array) -> Outputs:
        return self.backbone.compute_features(variables, pixels)

    def embed_images(
        self, images: ImageSource, indices: np.ndarray, preprocessor: Preprocessor
    ) -> np.ndarray:
        """The outputs from another model's pixels. They are cached."""
        return FeatureCache(self.backbone, self.variables, preprocessor, "pmap")(images, indices)

    def score(self, state: HeadState, outputs: Any) -> Any:
        return matmul(l2_normalize(outputs, np.float32), state["targets"].T)

    def score_on_host(self, outputs: np.ndarray) -> np.ndarray:
        return self.score(self.head_state, outputs)

    def flag_unknown(self, state: HeadState, outputs: Any, best_columns: Any) -> Any:
        """An image is unknown if a neutral text fits it better than every name does."""
        neutral = matmul(l2_normalize(outputs, np.float32), state["head"]["neutral"].T)
        return self.score(state["head"], outputs).max(axis=1) < neutral.max(axis=1)

    def check_adaptable(self) -> None:
        raise _refuse("adapt to a batch")

    def adapt(
        self, outputs: np.ndarray, columns: np.ndarray, is_known: np.ndarray, offsets: Any = 0.0
    ) -> np.ndarray:
        raise _refuse("adapt to a batch")

    def with_table(self, path: Path) -> tuple[Self, list[str]]:
        raise _refuse("take classes by attributes, which are learned from images")

    def with_examples(self, examples: Mapping[str, np.ndarray], *, only: bool) -> Self:
        raise _refuse("take examples without a backbone for them")

    def to_stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        description = {
            "class_names": self.candidate_names,
            "descriptions": list(self.descriptions.values()),
            "text": dataclasses.asdict(self.settings),
        }
        return description, {"variables": self.variables, **self.head_state}

    @classmethod
    def from_stored(
        cls, backbone: Backbone, description: Mapping[str, Any], arrays: dict[str, Any]
    ) -> Self:
        descriptions = zip(description["class_names"], description["descriptions"], strict=True)
        targets, text = arrays["targets"], description["text"]
        settings = TextSettings(text["model"], tuple(text["prompts"]))
        neutral = arrays.get("neutral", targets[:0])
        return cls(backbone, arrays["variables"], targets, dict(descriptions), neutral, settings)


def _refuse(action: str) -> UserError:
    return UserError(f"A model of class names alone cannot {action}.")
