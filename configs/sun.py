"""IEAM-ZSL on SUN: ViT-L/16, fine-tuned with the rotation task on images of seen classes.

Published: S 54.7, U 48.2, H 51.3. This needs an accelerator.
"""

from ml_collections import ConfigDict

from ieam_jax.config import zero_shot


def get_config(recipe: str = "paper") -> ConfigDict:
    config = zero_shot(recipe)
    config.data.name = "sun"
    if recipe == "released":
        config.score.gamma = 0.4  # The paper's.
    return config
