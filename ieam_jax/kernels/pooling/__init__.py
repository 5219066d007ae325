"""Max pooling."""

from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.operation import Operation

OPERATION = Operation("pooling", {"cpu": ["cpu", "xla"], "default": ["xla"]})


def max_pool(
    x: Float[Array, "*batch height width channels"],
    signs: Float[Array, " channels"] | None = None,
    *,
    window: int = 2,
    stride: int = 2,
    padding: int = 0,
    implementation: str | None = None,
) -> Float[Array, "*batch rows columns channels"]:
    """Each window's maximum, or its minimum in the channels whose entry in `signs` is negative.

    Incomplete windows are dropped. Of equal elements, the first gets the gradient.
    """
    options = {"window": window, "stride": stride, "padding": padding}
    return OPERATION(x, signs, implementation=implementation, **options)
