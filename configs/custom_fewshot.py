"""Few-shot on your own images. Give data.source, a directory per class, as docs/own-data.md shows.

`frozen` trains nothing, and takes about a minute per 1,500 images on two cores with bf16.
"""

from ml_collections import ConfigDict

from ieam_jax.config import few_shot


def get_config(recipe: str = "frozen") -> ConfigDict:
    config = few_shot(recipe)
    config.data.name = "custom"
    config.test.queries = 5
    if config.train.epochs:  # A few images can adjust a pretrained network, but not train one.
        frozen = few_shot("frozen")
        for section in "augment", "model", "optimizer":
            config[section].update(frozen[section].to_dict())
        config.train.update(epochs=10, precision="auto")
    config.head.kind = "whitened"
    return config
