"""Few-shot on Omniglot, with its characters at four angles."""

from ml_collections import ConfigDict

from ieam_jax.config import few_shot


def get_config(recipe: str = "paper") -> ConfigDict:
    config = few_shot(recipe)
    config.data.name = "omniglot"
    if config.train.epochs:  # A pretrained backbone keeps its own size.
        config.model.image_size = 28
        # A mirror image or a small part of a character is another character.
        config.augment.update(crop_area=0.7, flip=False, jitter=0.0)
    return config
