"""Zero-shot and few-shot image recognition, in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ieam_jax.api import attention, evaluate, scale, train
    from ieam_jax.estimators import FeatureExtractor, FewShotClassifier, ZeroShotClassifier
    from ieam_jax.predictor import from_class_names, load

__all__ = [
    "FeatureExtractor",
    "FewShotClassifier",
    "ZeroShotClassifier",
    "attention",
    "evaluate",
    "from_class_names",
    "load",
    "scale",
    "train",
]


def __getattr__(name: str) -> Any:
    # Importing JAX takes seconds, which `--help` and a mistyped flag should not cost.
    if name in __all__:
        other = "estimators" if name[0].isupper() else "api"
        module = "predictor" if name in ("from_class_names", "load") else other
        return getattr(importlib.import_module(f"ieam_jax.{module}"), name)
    raise AttributeError(f"module 'ieam_jax' has no attribute '{name}'")
