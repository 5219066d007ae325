"""The textbook formula, which stores a logit for every pixel, neighbor and channel."""

from collections.abc import Sequence
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ieam_jax.kernels import epilogue
from ieam_jax.kernels.matmul import contract
from ieam_jax.kernels.pooling import reference as pooling

Neighborhoods = Float[Array, "batch row column height width features"]


def attend(
    images: Array,
    kernels: Sequence[Array],
    positions: Sequence[Array],
    *,
    heads: int | None,
    precision: lax.Precision | None = lax.Precision.HIGHEST,
) -> tuple[Array, Neighborhoods]:
    """The output, and the softmax's weights."""
    (_, height, width, _), size = images.shape, len(positions[0])
    query, *others = (contract("bhwi,io->bhwo", images, x, jnp.float32, precision) for x in kernels)

    def gather_neighbors(x: Array) -> Neighborhoods:
        x = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
        x = jnp.stack([x[:, row : row + height] for row in range(size)], axis=1)
        return jnp.stack([x[..., column : column + width, :] for column in range(size)], axis=2)

    key, value, *priority = map(gather_neighbors, others)
    rows, columns = (x.reshape(size, heads or 1, -1) for x in positions)
    offsets = jnp.concatenate(jnp.broadcast_arrays(rows[:, None], columns[None]), axis=-1)
    query, offsets = query[:, None, None], offsets.reshape(size, size, 1, 1, -1)
    logits = query * offsets + query * ((query + key) * priority[0] if priority else key)
    if heads:
        sums = einops.reduce(logits, "... (head depth) -> ... head", "sum", head=heads)
        logits = sums.repeat(logits.shape[-1] // heads, axis=-1)
    weights = jax.nn.softmax(logits, axis=(1, 2))
    return (weights * value).sum(axis=(1, 2)), weights


def apply(
    images: Array,
    kernels: Sequence[Array],
    positions: Sequence[Array],
    pool_signs: Array | None,
    **options: Any,
) -> epilogue.Outputs:
    y, _ = attend(images, kernels, positions, **options)
    return epilogue.apply(y, pool_signs, pooling.apply)
