"""A matmul with a bias."""

from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.operation import Operation, get_precision

OPERATION = Operation("dense", {"default": ["xla"]})


def dense(
    x: Float[Array, "rows inputs"],
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"],
    *,
    fp8: bool = False,
    implementation: str | None = None,
) -> Float[Array, "rows outputs"]:
    """x · kernel + bias, in the dtype of `x`. With `fp8`, the operands are rounded to 8 bits."""
    options = {"precision": get_precision(x.dtype), "fp8": fp8}
    return OPERATION(x, kernel, bias, implementation=implementation, **options)
