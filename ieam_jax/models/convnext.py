"""ConvNeXt (Liu et al.), and its second version (Woo et al.)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float

from ieam_jax import kernels
from ieam_jax.kernels.normalization import EPSILON
from ieam_jax.kernels.operation import get_precision
from ieam_jax.models.initializers import small_normal
from ieam_jax.models.transformer import ACTIVATIONS, Dense, LayerNorm, apply_mlp, project_patches

WINDOW, EXPANSION = 7, 4

FeatureMap = Float[Array, "batch rows columns channels"]


def _normalize_channels(x: FeatureMap, name: str) -> FeatureMap:
    return LayerNorm(name=name)(x.reshape(-1, x.shape[-1]))[0].reshape(x.shape)


class Block(nn.Module):
    """With `response_norm`, global response normalization replaces the layer scale."""

    response_norm: bool

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        width = x.shape[-1]
        y = lax.conv_general_dilated(
            x,
            self.param("filters", small_normal, (WINDOW, WINDOW, 1, width)).astype(x.dtype),
            (1, 1),
            "SAME",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=width,
            precision=get_precision(x.dtype),
        )
        y = (y + self.param("filter_bias", nn.initializers.zeros, (width,))).astype(x.dtype)
        rows = _normalize_channels(y, "norm").reshape(-1, width)
        if self.response_norm:
            hidden = ACTIVATIONS["gelu"](Dense(EXPANSION * width, name="mlp_in")(rows))
            hidden = self._normalize_response(hidden.reshape(len(x), -1, EXPANSION * width))
            rows = Dense(width, name="mlp_out")(hidden.reshape(-1, EXPANSION * width))
        else:
            scale = self.param("layer_scale", nn.initializers.constant(1e-6), (width,))
            rows = (apply_mlp(rows, EXPANSION * width, "gelu") * scale).astype(x.dtype)
        return x + rows.reshape(x.shape)

    def _normalize_response(self, x: Float[Array, "batch pixels channels"]) -> Array:
        scale, bias = (
            self.param(f"response_{name}", nn.initializers.zeros, x.shape[-1:])
            for name in ("scale", "bias")
        )
        # The small constant keeps the gradient of a channel of zeros finite.
        norms = jnp.sqrt(jnp.square(x).sum(axis=1, keepdims=True, dtype=jnp.float32) + 1e-24)
        ratios = norms / (norms.mean(axis=2, keepdims=True) + EPSILON)
        return (x * (1 + scale * ratios) + bias).astype(x.dtype)


class ConvNeXt(nn.Module):
    """Maps normalized images of any size to the last stage's mean, after a layer norm.

    Without `pooled`, the result is the feature map whose mean that is.
    """

    depths: tuple[int, ...]
    widths: tuple[int, ...]
    response_norm: bool = False
    image_size: int = 224
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    kernel_settings: kernels.Settings | None = None

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width 3"], *, train: bool, pooled: bool = True
    ) -> Float[Array, "batch ..."]:
        del train  # No layer depends on it.
        block = nn.remat(Block) if self.remat else Block
        with kernels.use_settings(self.kernel_settings):
            x = project_patches(images.astype(self.dtype), 4, self.widths[0], "stage_0_patches")
            for stage, (depth, width) in enumerate(zip(self.depths, self.widths, strict=True)):
                x = _normalize_channels(x, f"stage_{stage}_norm")
                if stage:
                    x = project_patches(x, 2, width, f"stage_{stage}_patches")
                for index in range(depth):
                    x = block(self.response_norm, name=f"stage_{stage}_block_{index}")(x)
        means = x.mean(axis=(1, 2), keepdims=True, dtype=jnp.float32)
        scale = self.param("final_scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("final_bias", nn.initializers.zeros, x.shape[-1:])
        factors = scale * lax.rsqrt(means.var(axis=-1, keepdims=True) + EPSILON)
        y = ((means if pooled else x) - means.mean(axis=-1, keepdims=True)) * factors + bias
        return y[:, 0, 0] if pooled else y
