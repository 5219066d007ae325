"""One pixel's arithmetic, which the tuned implementations share."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ieam_jax.kernels.dense import xla as dense

# Maps a query, a neighbor's key plus its position, and any priority to logits shaped as the query.
Similarity = Callable[..., Array]


def compute_channel_logits(
    query: Array, key: Array, priority: Array | None = None, *, scale: float = 1
) -> Array:
    scaled = query if scale == 1 else scale * query
    return scaled * (key if priority is None else key + query * priority)


def compute_head_logits(query: Array, key: Array) -> Array:
    """The last axis holds one head's channels."""
    return jnp.broadcast_to((query * key).sum(axis=-1, keepdims=True), query.shape)


def combine_keys(key: Array, priority: Array | None = None) -> list[Array]:
    """With priorities, q(q + k)p + qr = q((kp + r) + qp), so kp takes the role of the key."""
    return [key] if priority is None else [key * priority, priority]


def project(images: Array, kernel: Array, precision: lax.Precision | None) -> Array:
    rows = dense.matmul(precision, images.reshape(-1, images.shape[-1]), kernel, jnp.float32)
    return rows.reshape(*images.shape[:-1], -1)


def interleave_positions(
    positions: Sequence[Array], heads: int | None
) -> tuple[Float[Array, "kernel_size features"], Bool[np.ndarray, " features"]]:
    """Both embeddings in the order of the channels, and which channels embed the row."""
    halves = [x.reshape(len(x), heads or 1, -1) for x in positions]
    is_row = np.tile(np.repeat([True, False], halves[0].shape[-1]), heads or 1)
    return jnp.concatenate(halves, axis=-1).reshape(len(halves[0]), -1), is_row


def compute_softmax(
    logits: Sequence[Array],
    values: Sequence[Array],
    exp: Callable[[Array], Array] = jnp.exp,
    maximum: Callable[[Array, Array], Array] = jnp.maximum,
) -> tuple[Array, list[Array], Array, Array]:
    """Σ softmax(logit) · value, the unnormalized weights, their sum, and the largest logit."""
    peak = functools.reduce(maximum, logits)
    weights = [exp(logit - peak) for logit in logits]
    total = functools.reduce(jnp.add, weights)
    y = functools.reduce(jnp.add, map(jnp.multiply, weights, values)) / total
    return y, weights, total, peak


def compute_neighbor_gradients(
    similarity: Similarity,
    query_state: Sequence[Array],
    keys: Sequence[Array],
    value: Array,
    exp: Callable[[Array], Array] = jnp.exp,
) -> tuple[Array, ...]:
    """What one neighbor adds to the gradients of the query, the keys and the value.

    `query_state` holds the query, the output, the log of the softmax's divisor, and the cotangent.
    """
    query, y, log_total, dy = query_state
    logit, pull_back = jax.vjp(similarity, query, *keys)
    dvalue = exp(logit - log_total) * dy
    return *pull_back(dvalue * (value - y)), dvalue
