"""XLA's convolution and windowed reduction."""

from typing import Any

from jax import Array, lax

from ieam_jax.kernels import epilogue
from ieam_jax.kernels.pooling import reference as pooling


def convolve(images: Array, kernel: Array, stride: int, precision: lax.Precision | None) -> Array:
    return lax.conv_general_dilated(
        images,
        kernel.astype(images.dtype),
        (stride, stride),
        [(len(kernel) // 2,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        precision=precision,
    )


def add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else (y + bias).astype(y.dtype)


def apply(
    images: Array, kernel: Array, bias: Array | None, pool_signs: Array | None, **options: Any
) -> epilogue.Outputs:
    y = add_bias(convolve(images, kernel, **options), bias)
    return epilogue.apply(y, pool_signs, pooling.apply)
