"""Few-shot on tieredImageNet. Give your copy as data.source, as docs/data.md shows."""

from ml_collections import ConfigDict

from ieam_jax.config import few_shot


def get_config(recipe: str = "paper") -> ConfigDict:
    config = few_shot(recipe)
    config.data.name = "tiered_imagenet"
    return config
