"""The matmul that all implementations share."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike


def contract(
    spec: str, left: Array, right: Array, result_dtype: DTypeLike, precision: lax.Precision | None
) -> Array:
    """An einsum with both operands in the dtype of `left`, accumulated in fp32."""
    return jnp.einsum(
        spec,
        left,
        right.astype(left.dtype),
        precision=precision,
        preferred_element_type=result_dtype,
    )
