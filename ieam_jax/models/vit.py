"""The Vision Transformer (Dosovitskiy et al.), with the additions of DeiT III and DINOv2 and v3."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from ieam_jax import kernels
from ieam_jax.kernels.normalization import EPSILON
from ieam_jax.models.initializers import small_normal
from ieam_jax.models.transformer import (
    Block,
    LayerNorm,
    compute_rotary_angles,
    embed_patches,
    project_patches,
)


class ViT(nn.Module):
    """Maps normalized images of any size to the class token after the final norm.

    If "intermediates" is mutable, each block puts its "attention" there, shaped (batch, heads,
    queries, keys). The last block's only query is the class token.

    Attributes:
        image_size: the size that the position embeddings are stored for. Other inputs resample
            them. Pixels past the last complete patch are ignored.
        position_grid: the rows and columns of the position embeddings, if they are not square.
        registers: extra tokens without a position. With them, the class token has none either.
        has_class_position: False takes the class token's away without registers too.
        rotary: whether DINOv3's rotary embeddings replace the learned positions.
        unbiased: see `Block`.
        kept_patches: after a third of the blocks, only this fraction of the patches is kept:
            those that the class token attends to most (as in EViT, Liang et al.).
        fp8: whether the blocks' dense layers round their operands to 8 bits.
        wrap_block: lifts the class `Block`, for example to gather its sharded parameters.
        remat: whether the backward pass computes each block again, to save memory.
        dtype: the type of activations and matmuls.
    """

    width: int
    depth: int
    heads: int
    mlp_width: int
    patch_size: int
    image_size: int = 224
    layer_scale: bool = False
    swiglu: bool = False
    registers: int = 0
    kept_patches: float = 1.0
    fp8: bool = False
    position_grid: tuple[int, int] | None = None
    has_class_position: bool = True
    rotary: bool = False
    unbiased: tuple[str, ...] = ()
    epsilon: float = EPSILON
    remat: bool = False
    wrap_block: Callable[[Any], Any] | None = None
    dtype: DTypeLike = jnp.float32
    kernel_settings: kernels.Settings | None = None

    @nn.compact
    def __call__(
        self,
        images: Float[Array, "batch height width 3"],
        *,
        train: bool,
        pooled: bool = True,
        blocks: int = 1,
        patches: bool = False,
        start_block: int = 0,
        stop_block: int | None = None,
        with_attention: bool = False,
    ) -> Any:
        """The class tokens after the last `blocks` lie side by side, each after the final norm.

        Args:
            pooled: if False, the result is the patch tokens after the final norm, shaped (batch,
                rows, columns, width). No patch is then pruned.
            patches: whether to append the mean of the patch tokens that enter the last block,
                weighted by the class token's attention there.
            start_block: above 0, `images` holds the tokens that enter this block.
            stop_block: if given, the result is the tokens that enter this block.
            with_attention: whether to also return the class token's attention to each patch in the
                last block.
        """
        del train  # No layer depends on it.
        with kernels.use_settings(self.kernel_settings):
            x = images if start_block else self._embed(images)
            first_patch, class_tokens = 1 + self.registers, []
            angles = self._compute_angles(images) if self.rotary else None
            for index in range(start_block, self.depth):
                if index == stop_block:
                    return x
                block_input = x
                x, class_attention = self._create_block(index, pooled)(x, angles)
                scores = class_attention[:, first_patch:]
                if index >= self.depth - blocks:
                    class_tokens.append(x[:, 0])
                is_pruned = pooled and self.kept_patches < 1
                if is_pruned and index + 1 == self.unpruned_block_count < self.depth:
                    indices = lax.top_k(scores, self.count_kept_patches(scores.shape[1]))[1]
                    kept = jnp.take_along_axis(x, first_patch + indices[..., None], axis=1)
                    x = jnp.concatenate([x[:, :first_patch], kept], axis=1)
            norm = LayerNorm(self.epsilon, name="final_norm")
            if not pooled:
                rows, _ = norm(x[:, first_patch:].reshape(-1, self.width).astype(jnp.float32))
                return rows.reshape(len(x), images.shape[1] // self.patch_size, -1, self.width)
            parts = [norm(token.astype(jnp.float32))[0] for token in class_tokens]
            if patches:
                rows, _ = norm(block_input.reshape(-1, self.width).astype(jnp.float32))
                rows = rows.reshape(block_input.shape)[:, first_patch:]
                total = jnp.einsum("bt,btw->bw", scores, rows, precision="highest")
                parts.append(total / scores.sum(axis=1, keepdims=True))
            features = jnp.concatenate(parts, axis=1)
            return (features, scores) if with_attention else features

    def _create_block(self, index: int, pooled: bool) -> nn.Module:
        block: Any = self.wrap_block(Block) if self.wrap_block else Block
        return (nn.remat(block) if self.remat else block)(
            heads=self.heads,
            mlp_width=self.mlp_width,
            layer_scale=self.layer_scale,
            activation="swiglu" if self.swiglu else "gelu",
            epsilon=self.epsilon,
            unbiased=self.unbiased,
            fp8=self.fp8,
            class_token_only=pooled and index == self.depth - 1,  # Nothing reads its patch tokens.
            name=f"block_{index}",
        )

    def _embed(self, images: Array) -> Float[Array, "batch tokens width"]:
        images = images.astype(self.dtype)
        if self.rotary:
            patches = project_patches(images, self.patch_size, self.width)
            patches = patches.reshape(len(images), -1, self.width)
        else:
            positions = self.param("positions", small_normal, (*self.grid, self.width))
            patches = embed_patches(images, positions, self.patch_size)
        prefix = self.param("class_token", small_normal, (1, self.width))
        if self.registers:
            registers = self.param("register_tokens", small_normal, (self.registers, self.width))
            prefix = jnp.concatenate([prefix, registers])
        elif self.has_class_position:
            prefix = jnp.add(prefix, self.param("class_position", small_normal, (1, self.width)))
        prefix = jnp.broadcast_to(prefix, (len(images), *prefix.shape))
        return jnp.concatenate([prefix, patches], axis=1).astype(self.dtype)

    def _compute_angles(self, images: Array) -> Array:
        rows, columns = (side // self.patch_size for side in images.shape[1:3])
        angles = compute_rotary_angles(rows, columns, self.width // self.heads)
        return jnp.pad(angles, [(1 + self.registers, 0), (0, 0)])

    @property
    def grid(self) -> tuple[int, int]:
        return self.position_grid or (self.image_size // self.patch_size,) * 2

    @property
    def unpruned_block_count(self) -> int:
        return max(self.depth // 3, 1)

    @nn.nowrap
    def count_kept_patches(self, patch_count: int) -> int:
        return max(round(self.kept_patches * patch_count), 1)
