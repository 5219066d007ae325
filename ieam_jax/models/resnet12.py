"""ResNet-12, as few-shot papers have it (Lee et al.), without DropBlock."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from ieam_jax import kernels
from ieam_jax.kernels.pooling import max_pool
from ieam_jax.models.resnet import Layer, NormedConvolution

WIDTHS = (64, 160, 320, 640)
_SLOPE = 0.1


def _apply_block(network: "ResNet12", x: Array, *, stage: int, train: bool) -> Array:
    def apply(name: str, inputs: Array, size: int) -> Array:
        layer = Layer(inputs.shape[-1], WIDTHS[stage], size, 1)
        module = NormedConvolution(layer, network.axis_name, name=f"stage_{stage}_{name}")
        return module(inputs, train=train)

    y = apply("layer_0", x, 3)
    for index in 1, 2:
        y = apply(f"layer_{index}", nn.leaky_relu(y, _SLOPE), 3)
    y = nn.leaky_relu(y + apply("shortcut", x, 1), _SLOPE)
    return max_pool(y, window=2, stride=2, padding=0)


class ResNet12(nn.Module):
    """Maps normalized images to the mean of a map with 640 features per 16 × 16 pixels.

    Its fields and arguments are those of `ResNet`.
    """

    image_size: int = 84
    axis_name: str | None = None
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    kernel_settings: kernels.Settings | None = None

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width 3"], *, train: bool, pooled: bool = True
    ) -> Float[Array, "batch ..."]:
        x = images.astype(self.dtype)
        with kernels.use_settings(self.kernel_settings):
            for stage in range(len(WIDTHS)):
                block = functools.partial(_apply_block, stage=stage, train=train)
                x = (nn.remat(block) if self.remat else block)(self, x)
        return x.mean(axis=(1, 2), dtype=jnp.float32) if pooled else x.astype(jnp.float32)
