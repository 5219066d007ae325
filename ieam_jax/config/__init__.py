"""The config schema and its recipes, and how configs are loaded and validated."""

from ieam_jax.config.config_dicts import few_shot, zero_shot
from ieam_jax.config.loading import load

__all__ = ["few_shot", "load", "zero_shot"]
