"""Zero-shot on your own images. Give data.source and data.attributes, as docs/own-data.md shows.

`frozen` trains nothing, and takes about a minute per 1,500 images on two cores with bf16.
"""

from ml_collections import ConfigDict

from ieam_jax.config import zero_shot


def get_config(recipe: str = "frozen") -> ConfigDict:
    config = zero_shot(recipe)
    config.data.name = "custom"
    if config.train.epochs:  # The paper's ViT-L and 50 epochs would need an accelerator.
        config.model.backbone = "vit_small_patch16_224.augreg_in21k_ft_in1k"
        config.train.epochs = 10
    else:
        config.head.prior_classes = 25.0
    return config
