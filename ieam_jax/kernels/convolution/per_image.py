"""One image at a time, so that only the pooled output leaves a CPU's cache."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.kernels import batching, epilogue
from ieam_jax.kernels.convolution import im2col, reference
from ieam_jax.kernels.matmul import contract
from ieam_jax.runtime.targets import Target


def is_supported(
    target: Target,
    images: Array,
    kernel: Array,
    *parameters: Array | None,
    stride: int,
    **_: object,
) -> bool:
    # With neither a bias nor pooling there is no epilogue to pay for the recomputation.
    return stride == 1 and any(x is not None for x in parameters)


def apply(
    images: Array,
    kernel: Array,
    bias: Array | None,
    pool_signs: Array | None,
    *,
    stride: int,
    precision: lax.Precision | None,
) -> epilogue.Outputs:
    def apply_to_image(image: Array) -> epilogue.Outputs:
        y = reference.add_bias(_convolve(precision, image, kernel), bias)
        return epilogue.apply(y, pool_signs)

    y, moments = batching.map_sequentially(apply_to_image, images)
    return y, moments.mean(axis=0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _convolve(precision: lax.Precision | None, image: Array, kernel: Array) -> Array:
    return reference.convolve(image[None], kernel, 1, precision)[0]


def _backward(precision: lax.Precision | None, inputs: tuple, dy: Array) -> tuple[Array, Array]:
    """Inside a loop, XLA's own gradients of a convolution are 100 times slower on a CPU."""
    image, kernel = inputs
    dy, flipped = lax.optimization_barrier((dy, kernel[::-1, ::-1].mT))
    patches = im2col.extract_patches(image[None], len(kernel))
    left, right = (x.reshape(-1, x.shape[-1]) for x in (patches, dy))
    dkernel = contract("ni,no->io", left, right, jnp.float32, precision)
    return _convolve(precision, dy, flipped), dkernel.reshape(kernel.shape)


_convolve.defvjp(lambda precision, *inputs: (_convolve(precision, *inputs), inputs), _backward)
