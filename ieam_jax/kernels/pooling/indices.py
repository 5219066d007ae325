"""The comparison that all tuned implementations of pooling share."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array


def find_maximum(elements: Sequence[Array]) -> tuple[Array, Array]:
    """The elementwise maximum, and the index of the first element that has it, in their dtype."""
    maximum, index = elements[0], jnp.zeros_like(elements[0])
    for candidate, element in enumerate(elements[1:], 1):
        is_larger = element > maximum
        maximum = jnp.where(is_larger, element, maximum)
        index = jnp.where(is_larger, float(candidate), index)
    return maximum, index
