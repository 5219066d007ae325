"""Two dense layers with the exact GELU between them."""

from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.operation import Operation, get_precision

OPERATION = Operation("mlp", {"cuda": ["pallas", "xla"], "default": ["xla"]})

Layer = tuple[Array, Array]  # A kernel and a bias.


def mlp(
    x: Float[Array, "rows inputs"],
    first: Layer,
    second: Layer,
    *,
    fp8: bool = False,
    implementation: str | None = None,
) -> Float[Array, "rows outputs"]:
    """dense(gelu(dense(x, *first)), *second)."""
    options = {"precision": get_precision(x.dtype), "fp8": fp8}
    return OPERATION(x, first, second, implementation=implementation, **options)
