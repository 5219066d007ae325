"""Few-shot on CIFAR-FS. Give your copy as data.source, as docs/data.md shows."""

from ml_collections import ConfigDict

from ieam_jax.config import few_shot


def get_config(recipe: str = "paper") -> ConfigDict:
    config = few_shot(recipe)
    config.data.name = "cifar_fs"
    if config.train.epochs:  # A pretrained backbone keeps its own size.
        config.model.image_size = 32
        config.augment.crop_area = 0.5
    return config
