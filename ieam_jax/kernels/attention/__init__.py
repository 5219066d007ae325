"""Multi-head attention among all tokens of an image."""

from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.operation import Operation, get_precision

OPERATION = Operation(
    "attention",
    {"cpu": ["cpu"], "cuda": ["cudnn", "cudnn_padded", "xla"], "default": ["xla"]},
    activation_count=3,
)


def attention(
    query: Float[Array, "batch queries heads depth"],
    key: Float[Array, "batch keys heads depth"],
    value: Float[Array, "batch keys heads depth"],
    *,
    implementation: str | None = None,
) -> Float[Array, "batch queries heads depth"]:
    """softmax(query · key / √depth) · value."""
    precision = get_precision(query.dtype)
    return OPERATION(query, key, value, implementation=implementation, precision=precision)
