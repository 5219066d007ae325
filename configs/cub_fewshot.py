"""AttnConv6 with Baseline++ on CUB, tested on 600 five-way episodes.

Published: 66.12 (1-shot) and 82.75 (5-shot). On two CPU cores it takes about ten hours.
docs/results.md has a quicker variant.
"""

from ml_collections import ConfigDict

from ieam_jax.config import few_shot


def get_config(recipe: str = "paper") -> ConfigDict:
    config = few_shot(recipe)
    config.data.name = "cub"
    return config
