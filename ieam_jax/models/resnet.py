"""ResNet (He et al.), with a bottleneck's stride in its 3 × 3 convolution."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from ieam_jax import kernels
from ieam_jax.kernels.pooling import max_pool
from ieam_jax.models.batch_norm import BatchNorm
from ieam_jax.models.convolution import Convolution

# Blocks per stage, by depth. From 50 on they are bottlenecks.
STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class Layer(NamedTuple):
    inputs: int
    outputs: int
    size: int
    stride: int


class Block(NamedTuple):
    stage: int
    index_in_stage: int
    layers: list[Layer]
    shortcut: Layer | None

    @property
    def name(self) -> str:
        return f"stage_{self.stage}_block_{self.index_in_stage}"


STEM = Layer(3, 64, 7, 2)


class NormedConvolution(nn.Module):
    layer: Layer
    axis_name: str | None
    zero_init_scale: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width channels"], *, train: bool) -> Array:
        _, outputs, size, stride = self.layer
        convolution = Convolution(outputs, size, stride, use_bias=False, name="convolution")
        y, moments = convolution.compute_with_moments(x)
        scale_init = nn.initializers.zeros if self.zero_init_scale else nn.initializers.ones
        norm = BatchNorm(outputs, self.axis_name, scale_init, name="norm")
        return norm(y, moments, y[..., 0].size, train=train)


def _apply_block(network: "ResNet", x: Array, *, block: Block, train: bool) -> Array:
    def apply(name: str, layer: Layer, x: Array, zero_init_scale: bool = False) -> Array:
        name = f"{block.name}_{name}"
        return NormedConvolution(layer, network.axis_name, zero_init_scale, name=name)(
            x, train=train
        )

    y = x
    for index, layer in enumerate(block.layers):
        is_last = index == len(block.layers) - 1
        y = apply(f"layer_{index}", layer, y, zero_init_scale=is_last)
        y = y if is_last else nn.relu(y)
    return nn.relu((apply("shortcut", block.shortcut, x) if block.shortcut else x) + y)


class ResNet(nn.Module):
    """Maps normalized images of any size to the last stage's mean over all pixels.

    Without `pooled`, the result is that stage's feature map. Training needs "batch_stats" to be
    mutable.

    Attributes:
        axis_name: the devices that share a batch, if several do. They then compute what one would.
        remat: whether the backward pass computes each block again, to save memory.
    """

    depth: int = 101
    image_size: int = 224
    axis_name: str | None = None
    remat: bool = False
    dtype: DTypeLike = jnp.float32
    kernel_settings: kernels.Settings | None = None

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width 3"], *, train: bool, pooled: bool = True
    ) -> Float[Array, "batch ..."]:
        stem = NormedConvolution(STEM, self.axis_name, name="stem")
        with kernels.use_settings(self.kernel_settings):
            x = nn.relu(stem(images.astype(self.dtype), train=train))
            x = max_pool(x, window=3, stride=2, padding=1)
            for block in self.list_blocks():
                residual = functools.partial(_apply_block, block=block, train=train)
                x = (nn.remat(residual) if self.remat else residual)(self, x)
        return x.mean(axis=(1, 2), dtype=jnp.float32) if pooled else x.astype(jnp.float32)

    @nn.nowrap
    def list_blocks(self) -> Iterator[Block]:
        inputs = STEM.outputs
        for stage, count in enumerate(STAGES[self.depth]):
            width = 64 << stage
            for index in range(count):
                stride = 2 if stage and not index else 1
                layers = [Layer(inputs, width, 3, stride), Layer(width, width, 3, 1)]
                if self.depth >= 50:
                    middle = Layer(width, width, 3, stride)
                    layers = [Layer(inputs, width, 1, 1), middle, Layer(width, 4 * width, 1, 1)]
                outputs = layers[-1].outputs
                shortcut = Layer(inputs, outputs, 1, stride) if inputs != outputs else None
                yield Block(stage, index, layers, shortcut)
                inputs = outputs
