"""The attributes that an image shows, among those that set its predicted class apart.

All values are deviations from the seen classes' mean, in the units of a head's embeddings.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from ieam_jax.utils.vectors import l2_normalize

_MAX_EVIDENCE_COUNT = 3
_MIN_RELATIVE_THRESHOLD = 1e-4


def select_evidence(
    detected: Float[Array, "images attributes"],
    contrasts: Float[Array, "images attributes"],
    seen_embeddings: Float[Array, "seen attributes"],
) -> Int[Array, "images count"]:
    """Indices of attributes, most strongly detected first, and padded with -1.

    An attribute is listed only if both the image and its class, whose row is in `contrasts`, are
    nearer to the seen classes that have it than to the mean.
    """
    excess = jnp.maximum(_center(seen_embeddings), 0)
    # Weighted by itself, the mean is not diluted by the classes that are barely above average.
    thresholds = jnp.square(excess).sum(axis=0) / (excess.sum(axis=0) + 1e-24) / 2
    # An attribute that all seen classes share or lack cannot be detected. Its excess is rounding.
    is_detectable = thresholds > _MIN_RELATIVE_THRESHOLD * thresholds.max()
    is_evidence = is_detectable & (jnp.minimum(detected, contrasts) > thresholds)
    count = min(_MAX_EVIDENCE_COUNT, detected.shape[1])
    strengths, indices = lax.top_k(jnp.where(is_evidence, detected, 0), count)
    return jnp.where(strengths > 0, indices, -1)


def regress_attributes(
    features: Float[Array, "images width"],
    means: Float[Array | np.ndarray, "seen width"],
    seen_embeddings: Float[Array, "seen attributes"],
) -> Float[Array, "images attributes"]:
    """The least-squares prediction of the attributes from whitened features.

    Whitened images have about unit covariance around their class's mean, so a regression on the
    images equals a ridge regression on `means` with the class count as the penalty.
    """
    inputs, targets = _center(jnp.asarray(means)), _center(seen_embeddings)
    class_count, width = inputs.shape
    products = inputs.T @ targets
    if class_count < width:
        gram = inputs @ inputs.T + class_count * jnp.eye(class_count)
        weights = inputs.T @ jnp.linalg.solve(gram, targets)
    else:
        weights = jnp.linalg.solve(inputs.T @ inputs + class_count * jnp.eye(width), products)
    # The penalty shrinks predictions toward the mean, where they would miss their thresholds.
    shrinkage = jnp.sum(weights * products) / jnp.square(targets).sum()
    return (features - means.mean(axis=0)) @ weights / (shrinkage + 1e-12)


def rescale_attributes(
    predicted: Float[Array, "images attributes"],
    seen_embeddings: Float[Array, "seen attributes"],
    *,
    is_centered: bool,
) -> Float[Array, "images attributes"]:
    """A network's attributes, whose length is arbitrary under a cross-entropy loss.

    Unless the embeddings are centered, so is the component along their mean.
    """
    if not is_centered:
        axis = l2_normalize(seen_embeddings.mean(axis=0))
        predicted = predicted - jnp.outer(predicted @ axis, axis)
    return l2_normalize(predicted) * jnp.linalg.norm(_center(seen_embeddings), axis=1).mean()


def _center(rows: Array) -> Array:
    return rows - rows.mean(axis=0)
