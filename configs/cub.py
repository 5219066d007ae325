"""IEAM-ZSL on CUB: ViT-L/16, fine-tuned with the rotation task on images of seen classes.

Published: S 73.8, U 68.6, H 71.1. This needs an accelerator; on two CPU cores it would take
over a week. docs/results.md has a quicker variant.
"""

from ml_collections import ConfigDict

from ieam_jax.config import zero_shot


def get_config(recipe: str = "paper") -> ConfigDict:
    config = zero_shot(recipe)
    config.data.name = "cub"
    if recipe == "released":
        config.score.gamma = 0.9  # The paper's.
    return config
