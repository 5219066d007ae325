"""timm's ResNets: their names, their cost, and how their tensors map to ours."""

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import einops
import numpy as np

from ieam_jax.models.resnet import STAGES, STEM, Layer, ResNet
from ieam_jax.weights.backbone import (
    BACKBONES,
    IMAGENET_NORMALIZATION,
    Cost,
    Normalization,
    Variables,
)
from ieam_jax.weights.timm_arguments import select_arguments
from ieam_jax.weights.timm_backbone import Shape, TimmBackbone, parse_architecture

_DEPTHS = {f"resnet{depth}": depth for depth in STAGES}
# Our collection and name for each of a batch norm's tensors.
_NORM_TENSORS = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "variance"),
}
_FIXED_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "global_pool": ("avg", "fast", "fastavg", ""),
    "output_stride": (32,),
    "stem_type": ("",),
    "channels": ([64, 128, 256, 512],),
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm", "batchnorm2d"),
    "block_args": ({},),
    **dict.fromkeys(("base_width", "stem_width"), (64,)),
    **dict.fromkeys(("cardinality", "block_reduce_first", "down_kernel_size"), (1,)),
    **dict.fromkeys(("replace_stem_pool", "avg_down"), (False,)),
}


@BACKBONES.register("resnet")
class ResNetBackbone(TimmBackbone[ResNet]):
    network_class = ResNet
    stored_fields = ("depth", "image_size")
    operations = ("convolution", "pooling")
    example_names = tuple(_DEPTHS)
    marker_tensor = "layer1.0.conv1.weight"
    has_batch_norm = True

    @classmethod
    def matches(cls, name: str) -> bool:
        return parse_architecture(name) in _DEPTHS

    @classmethod
    def create_network(
        cls, architecture: str, arguments: Mapping[str, Any] | None = None
    ) -> ResNet:
        depth = _DEPTHS[architecture]
        block_counts = collections.Counter(block.stage for block in ResNet(depth).list_blocks())
        fixed = _FIXED_ARGUMENTS | {"layers": ([*block_counts.values()],)}
        select_arguments(arguments, ignored=("zero_init_last",), fixed=fixed)
        return ResNet(depth)

    @classmethod
    def get_default_tag(cls, architecture: str) -> str:
        """timm's default, but for ResNet-101 the weights that the zero-shot paper starts from."""
        return {"resnet101": "tv_in1k", "resnet152": "a1h_in1k"}.get(architecture, "a1_in1k")

    @classmethod
    def get_default_normalization(cls, architecture: str) -> Normalization:
        return IMAGENET_NORMALIZATION

    @classmethod
    def recognize(cls, shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Any]] | None:
        def count_differences(name: str) -> int:
            return len(cls.from_name(name).list_tensor_shapes().keys() ^ shapes)

        return (min(_DEPTHS, key=count_differences), {}) if "conv1.weight" in shapes else None

    def get_architecture(self) -> tuple[str, dict[str, Any]]:
        return f"resnet{self.network.depth}", {}

    @property
    def cost(self) -> Cost:
        def count_flops(layer: Layer, side: int) -> int:
            return 2 * layer.inputs * layer.outputs * (layer.size * side) ** 2

        size = self.image_size
        flops, side = count_flops(STEM, -(-size // 2)), -(-size // 4)
        for block in self.network.list_blocks():
            for layer in block.layers:
                side = -(-side // layer.stride)
                flops += count_flops(layer, side)
            flops += count_flops(block.shortcut, side) if block.shortcut else 0
        return Cost(flops, inference_bytes=1024 * size**2, token_count=max(size // 16, 1) ** 2)

    def list_tensor_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for _, convolution, norm, layer in self._list_layers():
            shapes[f"{convolution}.weight"] = layer.outputs, layer.inputs, layer.size, layer.size
            shapes |= {f"{norm}.{name}": (layer.outputs,) for name in _NORM_TENSORS}
        return shapes

    def convert(self, get_tensor: Callable[[str], np.ndarray]) -> Variables:
        variables: Variables = {"params": {}, "batch_stats": {}}
        for layer_name, convolution, norm, _ in self._list_layers():
            kernel = einops.rearrange(get_tensor(f"{convolution}.weight"), "o i y x -> y x i o")
            variables["params"][layer_name] = {"convolution": {"kernel": kernel}, "norm": {}}
            variables["batch_stats"][layer_name] = {"norm": {}}
            for timm_name, (collection, name) in _NORM_TENSORS.items():
                variables[collection][layer_name]["norm"][name] = get_tensor(f"{norm}.{timm_name}")
        return variables

    def _list_layers(self) -> Iterator[tuple[str, str, str, Layer]]:
        """Our name for each layer, and timm's for its convolution and its batch norm."""
        yield "stem", "conv1", "bn1", STEM
        for block in self.network.list_blocks():
            prefix = f"layer{block.stage + 1}.{block.index_in_stage}"
            for index, layer in enumerate(block.layers):
                names = f"{prefix}.conv{index + 1}", f"{prefix}.bn{index + 1}"
                yield f"{block.name}_layer_{index}", *names, layer
            if block.shortcut:
                names = f"{prefix}.downsample.0", f"{prefix}.downsample.1"
                yield f"{block.name}_shortcut", *names, block.shortcut
