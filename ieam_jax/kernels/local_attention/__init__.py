"""Stand-alone self-attention, with the pooling and the batch-norm moments that follow it."""

from collections.abc import Sequence

from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.epilogue import Outputs
from ieam_jax.kernels.operation import Operation, get_precision

OPERATION = Operation("local_attention", {"cpu": ["cpu"], "default": ["pallas", "xla"]})


def local_attention(
    images: Float[Array, "batch height width inputs"],
    kernels: Sequence[Float[Array, "inputs features"]],
    positions: Sequence[Float[Array, "kernel_size features/2"]],
    pool_signs: Float[Array, " features"] | None = None,
    *,
    heads: int | None = None,
    implementation: str | None = None,
) -> Outputs:
    """Each pixel attends to its zero-padded neighborhood. `models.sasa.SASA` has the formulas.

    Args:
        images: their dtype is that of the projections' operands. The rest is in fp32.
        kernels: project to queries, keys and values, and to priorities if there is a fourth.
        positions: the embeddings of a neighbor's row and of its column.
        pool_signs: with them, the output goes through `pooling.max_pool`.
        heads: the number of softmaxes per pixel, or None for one per channel.
    """
    arguments = images, tuple(kernels), tuple(positions), pool_signs
    options = {"heads": heads, "precision": get_precision(images.dtype)}
    return OPERATION(*arguments, implementation=implementation, **options)
