"""The two towers of CLIP (Radford et al.) and SigLIP (Zhai et al.)."""

from typing import Any

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from ieam_jax import kernels
from ieam_jax.kernels.attention import attention
from ieam_jax.models.initializers import small_normal
from ieam_jax.models.transformer import Block, Dense, LayerNorm, apply_mlp, embed_patches


class Tower(nn.Module):
    """What both towers share.

    Attributes:
        is_siglip: SigLIP's text has no causal mask, and its images have no class token.
        output_width: of the embeddings.
    """

    width: int
    depth: int
    heads: int
    mlp_width: int
    output_width: int
    is_siglip: bool
    activation: str
    epsilon: float
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    kernel_settings: kernels.Settings | None = None

    def apply_blocks(self, x: Array, *, first_token_only: bool, causal: bool = False) -> Array:
        block: Any = nn.remat(Block) if self.remat else Block
        for index in range(self.depth):
            x, _ = block(
                heads=self.heads,
                mlp_width=self.mlp_width,
                class_token_only=first_token_only and index == self.depth - 1,
                activation=self.activation,
                epsilon=self.epsilon,
                causal=causal,
                name=f"block_{index}",
            )(x)
        return x

    def apply_norm(self, name: str, x: Array) -> Array:
        return LayerNorm(self.epsilon, name=name)(x.reshape(-1, self.width))[0].reshape(x.shape)


class ImageTower(Tower):
    """Maps normalized images to embeddings.

    Attributes:
        resize_method: how its training images were resized. The network itself does not use it.
    """

    patch_size: int = 16
    image_size: int = 224
    resize_method: str = "stretch"

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width 3"], *, train: bool, pooled: bool = True
    ) -> Float[Array, "batch features"]:
        del train  # No layer depends on it.
        batch, side = len(images), self.image_size // self.patch_size
        with kernels.use_settings(self.kernel_settings):
            positions = self.param("positions", small_normal, (side, side, self.width))
            x = embed_patches(images.astype(self.dtype), positions, self.patch_size)
            if not self.is_siglip:
                token = self.param("class_token", small_normal, (1, self.width))
                x = jnp.concatenate([jnp.broadcast_to(token, (batch, 1, self.width)), x], axis=1)
                x = self.apply_norm("input_norm", x)
            x = x.astype(self.dtype)
            x = self.apply_blocks(x, first_token_only=pooled and not self.is_siglip)
            x = self.apply_norm("final_norm", x)
            if not pooled:
                shape = batch, images.shape[1] // self.patch_size, -1, self.width
                return x[:, not self.is_siglip :].reshape(shape).astype(jnp.float32)
            if self.is_siglip:
                fields = self.heads, self.mlp_width, self.activation, self.epsilon
                return AttentionPooling(*fields, name="pooling")(x).astype(jnp.float32)
            return Dense(self.output_width, name="projection")(x[:, 0]).astype(jnp.float32)


class AttentionPooling(nn.Module):
    """One learned query attends to all tokens."""

    heads: int
    mlp_width: int
    activation: str
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "batch tokens width"]) -> Float[Array, "batch width"]:
        batch, _, width = x.shape

        def project_heads(name: str, rows: Array) -> Array:
            rows = Dense(width, name=name)(rows.reshape(-1, width).astype(x.dtype))
            return einops.rearrange(rows, "(b t) (h d) -> b t h d", b=batch, h=self.heads)

        probe = jnp.broadcast_to(self.param("probe", small_normal, (1, width)), (batch, width))
        query, key = project_heads("query", probe), project_heads("key", x)
        y = attention(query, key, project_heads("value", x)).reshape(batch, width)
        y, residual = LayerNorm(self.epsilon, name="mlp_norm")(
            Dense(width, name="attention_out")(y)
        )
        return residual + apply_mlp(y, self.mlp_width, self.activation)


class TextTower(Tower):
    """Maps token ids to embeddings. SigLIP's must be padded to `context_length`."""

    vocabulary_size: int = 32_000
    context_length: int = 64

    @nn.compact
    def __call__(
        self, ids: Int[Array, "batch tokens"], lengths: Int[Array, " batch"]
    ) -> Float[Array, "batch features"]:
        with kernels.use_settings(self.kernel_settings):
            table = self.param("tokens", small_normal, (self.vocabulary_size, self.width))
            positions = self.param("positions", small_normal, (self.context_length, self.width))
            x = (jnp.asarray(table)[ids] + positions[: ids.shape[1]]).astype(self.dtype)
            if self.is_siglip:  # It pools the last token, and without a mask the order is free.
                x = self.apply_blocks(x[:, ::-1], first_token_only=True)[:, 0]
            else:
                x = self.apply_blocks(x, first_token_only=False, causal=True)
                x = x[jnp.arange(len(x)), lengths - 1]
            x = self.apply_norm("final_norm", x)
            return Dense(self.output_width, name="projection")(x).astype(jnp.float32)
