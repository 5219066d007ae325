"""A convolution with the pooling and the batch-norm moments that follow it."""

from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.epilogue import Outputs
from ieam_jax.kernels.operation import Operation, get_precision

OPERATION = Operation("convolution", {"cpu": ["per_image", "im2col"], "default": ["xla"]})


def convolution(
    images: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "size size inputs outputs"],
    bias: Float[Array, " outputs"] | None = None,
    pool_signs: Float[Array, " outputs"] | None = None,
    *,
    stride: int = 1,
    implementation: str | None = None,
) -> Outputs:
    """Pads by half the kernel's size, and computes in the dtype of `images`.

    With `pool_signs`, the output goes through `pooling.max_pool`.
    """
    options = {"stride": stride, "precision": get_precision(images.dtype)}
    return OPERATION(images, kernel, bias, pool_signs, implementation=implementation, **options)
