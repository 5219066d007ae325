"""Baseline++'s classifier (Chen et al.): logit = 2 · length · cosine(feature, direction)."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ieam_jax.models.initializers import torch_uniform
from ieam_jax.utils.vectors import l2_normalize

Params = dict[str, Array]

SCALE = 2


def init_params(key: Array, feature_count: int, class_count: int) -> Params:
    directions = torch_uniform(feature_count)(key, (class_count, feature_count))
    return {"directions": directions, "lengths": jnp.linalg.norm(directions, axis=-1)}


def compute_logits(
    params: Params, features: Float[Array, "rows features"]
) -> Float[Array, "rows classes"]:
    rows, directions = l2_normalize(features), l2_normalize(params["directions"])
    cosines = jnp.inner(rows, directions, precision="highest")
    return SCALE * params["lengths"] * cosines
