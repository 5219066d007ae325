"""A matmul with stacked patches. On a CPU, XLA's matmuls are faster than its convolutions."""

import itertools

import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.kernels import epilogue
from ieam_jax.kernels.convolution import reference
from ieam_jax.kernels.dense import xla as dense


def extract_patches(images: Array, size: int, stride: int = 1) -> Array:
    """Each output pixel's inputs, side by side."""
    batch, height, width, channels = images.shape
    padded = jnp.pad(images, [(0, 0), *[(size // 2, size // 2)] * 2, (0, 0)])
    strides = 1, stride, stride, 1
    shifted = [
        lax.slice(padded, (0, y, x, 0), (batch, y + height, x + width, channels), strides)
        for y, x in itertools.product(range(size), repeat=2)
    ]
    return lax.optimization_barrier(jnp.concatenate(shifted, axis=-1))


def apply(
    images: Array,
    kernel: Array,
    bias: Array | None,
    pool_signs: Array | None,
    *,
    stride: int,
    precision: lax.Precision | None,
) -> epilogue.Outputs:
    patches = extract_patches(images, len(kernel), stride)
    rows, matrix = (x.reshape(-1, x.shape[-1]) for x in (patches, kernel))
    y = lax.optimization_barrier(dense.matmul(precision, rows, matrix, rows.dtype))
    y = reference.add_bias(y.reshape(*patches.shape[:-1], -1), bias)
    return epilogue.apply(y, pool_signs)
