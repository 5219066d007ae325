"""The textbook formula."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ieam_jax.kernels.dense import reference as dense
from ieam_jax.kernels.mlp import Layer


def apply(x: Array, first: Layer, second: Layer, **options: Any) -> Array:
    hidden = dense.apply(x, *first, **options).astype(jnp.float32)
    return dense.apply(jax.nn.gelu(hidden, approximate=False).astype(x.dtype), *second, **options)
