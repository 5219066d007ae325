"""The paper's head: the network predicts attributes, which are compared with each class's."""

import dataclasses

import numpy as np
from jax import Array

from ieam_jax.utils.vectors import compute_softmax, l2_normalize
from ieam_jax.weights.backbone import Backbone, Variables
from ieam_jax.zsl.evidence import rescale_attributes
from ieam_jax.zsl.heads import ZERO_SHOT_HEADS, Attributes, Head, check_variance
from ieam_jax.zsl.model import ZeroShotModel


@dataclasses.dataclass(frozen=True)
class Settings:
    score: str  # "cosine", or "softmax" of the dot products.
    scaling: str  # "unit_norm", or "centred" to give the seen classes mean 0 and variance 1 too.


@ZERO_SHOT_HEADS.register("attributes")
@dataclasses.dataclass(frozen=True)
class AttributeHead(Head[Settings]):
    """Its linear layer is trained with the backbone, and is among the model's variables."""

    settings_class = Settings
    outputs_name = "attributes"

    @property
    def score_kind(self) -> str:
        return self.settings.score

    @property
    def attribute_scaling(self) -> str:
        return self.settings.scaling

    def compute_outputs(self, backbone: Backbone, variables: Variables, pixels: Array) -> Array:
        layer = variables["params"]["attribute_head"]
        model = ZeroShotModel(backbone.network, layer["kernel"].shape[1], "bias" in layer)
        return model.apply(variables, backbone.normalise(pixels), train=False)[0]

    def embed_attributes(self, attributes: Attributes, seen: np.ndarray) -> Attributes:
        embeddings = l2_normalize(attributes)
        if self.settings.scaling == "unit_norm":
            return embeddings
        embeddings -= embeddings[seen].mean(axis=0)
        check_variance(embeddings[seen])
        return embeddings / embeddings[seen].std()

    def targets(self, attributes: Attributes, seen: np.ndarray) -> np.ndarray:
        embeddings = self.embed_attributes(attributes, seen)
        return l2_normalize(embeddings) if self.score_kind == "cosine" else embeddings

    def compute_example_target(self, outputs: np.ndarray) -> np.ndarray:
        if self.score_kind != "cosine":
            return super().compute_example_target(outputs)
        return l2_normalize(outputs.mean(axis=0))

    def scores[A: (np.ndarray, Array)](self, outputs: A, targets: A) -> A:
        if self.score_kind == "cosine":
            return l2_normalize(outputs) @ targets.T
        return compute_softmax(outputs @ targets.T)

    def detect_attributes(self, outputs: Array, seen_embeddings: Array) -> Array:
        is_centered = self.settings.scaling != "unit_norm"
        return rescale_attributes(outputs, seen_embeddings, is_centered=is_centered)
