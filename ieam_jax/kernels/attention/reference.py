"""The textbook formula."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ieam_jax.kernels.matmul import contract


def compute_weights(
    query: Array, key: Array, precision: lax.Precision | None = lax.Precision.HIGHEST
) -> Float[Array, "batch heads queries keys"]:
    logits = contract("bqhd,bkhd->bhqk", query, key, jnp.float32, precision)
    return jax.nn.softmax(logits * query.shape[-1] ** -0.5)


def apply(query: Array, key: Array, value: Array, *, precision: lax.Precision | None) -> Array:
    weights = compute_weights(query, key, precision).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value, precision=precision)
