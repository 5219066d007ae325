"""Few-shot on an image data set that TFDS has prepared. Give its name as data.source."""

from ml_collections import ConfigDict

from ieam_jax.config import few_shot


def get_config(recipe: str = "paper") -> ConfigDict:
    config = few_shot(recipe)
    config.data.name = "tfds"
    return config
