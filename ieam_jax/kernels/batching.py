"""Applies a function of one image to a batch."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax


def map_sequentially(function: Callable[..., Any], *batches: Array) -> Any:
    """One image at a time, so that a CPU's cache holds the intermediates.

    The backward pass keeps only the inputs, and recomputes the function.
    """
    return lax.map(jax.checkpoint(lambda inputs: function(*inputs), prevent_cse=False), batches)


def map_images(function: Callable[..., Any], *batches: Array) -> Any:
    """`vmap(function)(*batches)`, in the way that is fastest on the compile target."""
    return lax.platform_dependent(
        *batches, cpu=lambda *x: map_sequentially(function, *x), default=jax.vmap(function)
    )
