"""A config's frozen backbone, for images that belong to no run."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Self

import numpy as np

from ieam_jax import config as configs
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import validate_config
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data.image_sources import ImageList
from ieam_jax.errors import UserError
from ieam_jax.inference.feature_cache import FeatureCache
from ieam_jax.runs.preparation import check_config, check_new_run, resolve_backbone
from ieam_jax.runtime.compilation_cache import enable_compilation_cache
from ieam_jax.tasks.classifier import CLASSIFIERS
from ieam_jax.weights.backbone import DEFAULT_READOUT, Backbone, Readout, Variables
from ieam_jax.weights.initial import InitialWeights, prepare_weights

DEFAULT_CONFIG = "custom_fewshot"


@dataclasses.dataclass(frozen=True)
class Encoder:
    """It shares its cached features with runs of the same config. Weights load on first use."""

    config: Config
    untrained_backbone: Backbone

    @classmethod
    def from_spec(cls, spec: str, overrides: Mapping[str, object]) -> Self:
        """From what `--config` takes, and values for its fields."""
        config = validate_config(configs.load(spec, {x: str(y) for x, y in overrides.items()}))
        if config.train.epochs:
            raise UserError(f"The config {spec} trains. Use a recipe that does not, as `frozen`.")
        config, backbone = resolve_backbone(config)
        check_new_run(config, backbone)
        check_config(config, backbone)
        return cls(config, backbone)

    @property
    def backbone(self) -> Backbone:
        return self._weights.backbone

    @functools.cached_property
    def variables(self) -> Variables:
        return self._weights.load_or_initialize(self.config.seed)

    def encode(self, images: ImageList) -> np.ndarray:
        return self._cache(images, np.arange(len(images)))

    @functools.cached_property
    def _weights(self) -> InitialWeights:
        enable_compilation_cache()
        return prepare_weights(self.config, self.untrained_backbone)

    @functools.cached_property
    def _cache(self) -> FeatureCache:
        config, readout = self.config, DEFAULT_READOUT
        if isinstance(config, ZeroShotConfig):
            readout = Readout.from_config(config.features)
        preprocessor = CLASSIFIERS.get(config.task).get_preprocessor(self.backbone)
        arguments = self.backbone, self.variables, preprocessor, config.train.strategy
        return FeatureCache(*arguments, readout)
