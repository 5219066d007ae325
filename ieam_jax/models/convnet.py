"""Conv4 and Conv6 (Chen et al.), and AttnConv4 and AttnConv6, which have SASA layers instead."""

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from ieam_jax import kernels
from ieam_jax.models import initializers
from ieam_jax.models.batch_norm import BatchNorm
from ieam_jax.models.convolution import Convolution
from ieam_jax.models.sasa import SASA
from ieam_jax.runtime import prng

WIDTH = 64
POOLED_BLOCKS = 4


def lp_pool(x: Float[Array, "batch height width channels"], power: int) -> Array:
    """The norms of 2 × 2 windows of values that are not negative. Zeros have the gradient zero."""
    even = x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2].astype(jnp.float32)
    sums = einops.reduce(even**power, "b (r y) (c x) k -> b r c k", "sum", y=2, x=2)
    return jnp.where(sums == 0, 0, jnp.where(sums == 0, 1, sums) ** (1 / power))


class Block(nn.Module):
    """layer → batch norm → ReLU → pooling, which is "max", "lp" or None."""

    layer: SASA | Convolution
    pooling: str | None
    axis_name: str | None
    lp_power: int = 2

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width channels"], *, train: bool) -> Array:
        norm = BatchNorm(WIDTH, self.axis_name, name="norm")
        # Batch norm and ReLU are monotonic, in the direction of a channel's scale. So max pooling
        # commutes with them, and the layer's kernel can do it.
        y, moments = self.layer.compute_with_moments(
            x, norm.scale if self.pooling == "max" else None
        )
        y = nn.relu(norm(y, moments, x[..., 0].size, train=train))
        return lp_pool(y, self.lp_power) if self.pooling == "lp" else y


class ConvNet(nn.Module):
    """Maps normalized images to 64 features per 16 × 16 pixels: 1,600 at the default size of 84.

    Without `pooled`, they keep the shape of a map. Training needs a "dropout" key,
    and "batch_stats" to be mutable.

    Attributes:
        attention: whether the layers are SASA, and not convolutions. `similarity`, `heads`,
            `fused` and `priority_init` ("default" or "kaiming") count only then.
        dropout_at: "end", or "blocks" for after every block.
        axis_name: the devices that share a batch, if several do. They then compute what one would.
    """

    depth: int = 6
    attention: bool = True
    kernel_size: int = 3
    similarity: str = "additive"
    heads: int = 8
    priority_init: str = "default"
    pooling: str = "max"
    lp_power: int = 2
    dropout: float = 0.3
    dropout_at: str = "end"
    fused: bool = False
    image_size: int = 84
    axis_name: str | None = None
    dtype: DTypeLike = jnp.float32
    kernel_settings: kernels.Settings | None = None

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width 3"], *, train: bool, pooled: bool = True
    ) -> Float[Array, "batch ..."]:
        x = images
        for index in range(self.depth):
            pools = self.pooling if index < POOLED_BLOCKS else None
            block = Block(
                self._create_layer(), pools, self.axis_name, self.lp_power, name=f"block_{index}"
            )
            with kernels.use_settings(self.kernel_settings):
                x = block(x.astype(self.dtype), train=train)
            if train and self.dropout and (self.dropout_at == "blocks" or index == self.depth - 1):
                x = self._apply_dropout(x)
        return (x.reshape(len(x), -1) if pooled else x).astype(jnp.float32)

    def _create_layer(self) -> SASA | Convolution:
        if not self.attention:
            return Convolution(WIDTH, self.kernel_size, parent=None)
        init = {"default": initializers.torch_default, "kaiming": initializers.kaiming_normal}
        settings = (
            self.kernel_size,
            self.similarity,
            self.heads,
            init[self.priority_init],
            self.dtype,
            self.fused,
        )
        return SASA(WIDTH, *settings, parent=None)

    def _apply_dropout(self, x: Array) -> Array:
        key = self.make_rng("dropout")
        first = lax.axis_index(self.axis_name) * len(x) if self.axis_name else 0
        keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - self.dropout, x.shape[1:]))(
            prng.split_per_image(key, len(x), first)
        )
        return jnp.where(keep, x / (1 - self.dropout), 0)
