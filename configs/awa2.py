"""IEAM-ZSL on AWA2: ViT-L/16, fine-tuned with the rotation task on images of seen classes.

Published: S 89.9, U 53.7, H 67.2. This needs an accelerator.
"""

from ml_collections import ConfigDict

from ieam_jax.config import zero_shot


def get_config(recipe: str = "paper") -> ConfigDict:
    config = zero_shot(recipe)
    config.data.name = "awa2"
    if recipe == "released":
        config.score.gamma = 0.9  # The paper's.
    return config
