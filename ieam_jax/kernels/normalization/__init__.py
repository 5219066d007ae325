"""Layer normalization."""

from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.operation import Operation

OPERATION = Operation("normalization", {"cuda": ["pallas", "xla"], "default": ["xla"]})

EPSILON = 1e-6


def layer_norm(
    x: Float[Array, "rows width"],
    scale: Float[Array, " width"],
    bias: Float[Array, " width"],
    *,
    implementation: str | None = None,
) -> tuple[Float[Array, "rows width"], Float[Array, "rows width"]]:
    """The normalized rows, and `x` itself. The statistics are in fp32.

    A residual connection that takes `x` from here has its gradient added in the same kernel.
    """
    return OPERATION(x, scale, bias, implementation=implementation)
