"""cuDNN's fused attention through JAX's public interface, which trains only on even lengths."""

import jax.numpy as jnp
from jax import Array

from ieam_jax.kernels.attention import cudnn
from ieam_jax.runtime import targets


def is_supported(target: targets.Target, *inputs: Array, precision: object) -> bool:
    has_odd_length = any(x.shape[1] % 2 for x in inputs)
    return has_odd_length and cudnn.is_supported(target, *inputs, precision=precision)


def apply(query: Array, key: Array, value: Array, *, precision: object) -> Array:
    padded = (
        jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)]) for x in (query, key, value)
    )
    lengths = jnp.full(len(key), key.shape[1], jnp.int32)
    return cudnn.call_cudnn(*padded, key_value_seq_lengths=lengths)[:, : query.shape[1]]
