"""Stand-alone self-attention (Ramachandran et al.), with Jain and Watanabe's similarities."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from ieam_jax.kernels.epilogue import Outputs
from ieam_jax.kernels.local_attention import local_attention, reference
from ieam_jax.models.initializers import kaiming_normal, torch_default

SIMILARITIES = ("matmul", "scalar", "additive", "priority")


class SASA(nn.Module):
    """Replaces a convolution: each pixel attends to the `kernel_size`² pixels around it.

    Queries q, keys k, values v and priorities p are projections without bias. The image is padded
    with zeros, which take part in the softmax. A learned vector r tells the neighbor's row in the
    first half of the channels (of each head), and its column in the second.

    If "intermediates" is mutable, the softmax goes there as "attention", shaped (batch, neighbor's
    row, neighbor's column, height, width, features).

    Attributes:
        similarity: gives the logit. "matmul" is qᵀ(k + r), with one softmax per head. The others
            have one per channel: "scalar" is q(k + r), and "priority" is q(q + k)p + qr.
            "additive" is q(q + k + r), and runs as "scalar", since q² cancels in the softmax.
        heads: counts only for "matmul".
        dtype: the type of the projections' operands and of the result. The softmax is in fp32.
        fused: whether to require the Pallas kernels. They need a similarity per channel, and a
            multiple of 64 features. On a GPU they need compute capability 9.0.
    """

    features: int = 64
    kernel_size: int = 3
    similarity: str = "additive"
    heads: int = 8
    priority_init: nn.initializers.Initializer = torch_default
    dtype: DTypeLike = jnp.float32
    fused: bool = False

    def __call__(
        self, images: Float[Array, "batch height width channels"]
    ) -> Float[Array, "batch height width features"]:
        return self.compute_with_moments(images)[0].astype(self.dtype)

    @nn.compact
    def compute_with_moments(
        self, images: Float[Array, "batch height width channels"], pool_signs: Array | None = None
    ) -> Outputs:
        """The fp32 output, max-pooled if there are `pool_signs`, and its moments before that."""
        self._check_settings(images)
        shape = images.shape[-1], self.features
        kernels = [self.param(name, kaiming_normal, shape) for name in ("query", "key", "value")]
        if self.similarity == "priority":
            kernels.append(self.param("priority", self.priority_init, shape))
        positions = [
            self.param(name, nn.initializers.normal(1), (self.kernel_size, self.features // 2))
            for name in ("rows", "columns")
        ]
        inputs = images.astype(self.dtype), kernels, positions
        heads = self.heads if self.similarity == "matmul" else None
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "attention", reference.attend(*inputs, heads=heads)[1])
        implementation = "pallas" if self.fused else None
        return local_attention(*inputs, pool_signs, heads=heads, implementation=implementation)

    def _check_settings(self, images: Array) -> None:
        if self.similarity not in SIMILARITIES:
            raise ValueError(f"similarity must be one of {SIMILARITIES}, not {self.similarity!r}.")
        if self.kernel_size < 1 or self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd and positive, not {self.kernel_size}.")
        unit = 2 * (self.heads if self.similarity == "matmul" else 1)
        if self.features % unit:
            raise ValueError(f"features must be a multiple of {unit}, not {self.features}.")
        if images.ndim != 4:
            raise ValueError(f"Expected (batch, height, width, channels), got {images.shape}.")
        if self.fused and (self.similarity == "matmul" or self.features % 64):
            raise ValueError("fused needs a similarity per channel, and a multiple of 64 features.")
