"""XLA's convolution, which is cuDNN's on an NVIDIA GPU, with the target's pooling."""

from typing import Any

from jax import Array

from ieam_jax.kernels import epilogue
from ieam_jax.kernels.convolution import reference
from ieam_jax.runtime.targets import Target


def is_supported(target: Target, *arguments: Array | None, **_: Any) -> bool:
    return arguments[-1] is not None  # Without pooling, it equals the reference.


def apply(
    images: Array, kernel: Array, bias: Array | None, pool_signs: Array | None, **options: Any
) -> epilogue.Outputs:
    y = reference.add_bias(reference.convolve(images, kernel, **options), bias)
    return epilogue.apply(y, pool_signs)
