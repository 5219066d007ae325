"""timm's ConvNeXts: their names, their cost, and how their tensors map to ours."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import einops
import numpy as np
from flax import traverse_util

from ieam_jax.models.convnext import EXPANSION, WINDOW, ConvNeXt
from ieam_jax.weights.backbone import (
    BACKBONES,
    IMAGENET_NORMALIZATION,
    Cost,
    Normalization,
    Variables,
)
from ieam_jax.weights.timm_arguments import select_arguments
from ieam_jax.weights.timm_backbone import Shape, TimmBackbone, parse_architecture

# The blocks of the first and the third stage, the first one's width, and the default weights of
# each version that has the size.
_SIZES = {
    "tiny": (3, 9, 96, "in12k_ft_in1k", "fcmae_ft_in22k_in1k"),
    "atto": (2, 6, 40, "d2_in1k", "fcmae_ft_in1k"),
    "femto": (2, 6, 48, "d1_in1k", "fcmae_ft_in1k"),
    "pico": (2, 6, 64, "d1_in1k", "fcmae_ft_in1k"),
    "nano": (2, 8, 80, "in12k_ft_in1k", "fcmae_ft_in22k_in1k"),
    "small": (3, 27, 96, "in12k_ft_in1k", None),
    "base": (3, 27, 128, "fb_in22k_ft_in1k", "fcmae_ft_in22k_in1k"),
    "large": (3, 27, 192, "fb_in22k_ft_in1k", "fcmae_ft_in22k_in1k"),
    "xlarge": (3, 27, 256, "fb_in22k_ft_in1k", None),
    "huge": (3, 27, 352, None, "fcmae_ft_in22k_in1k_384"),
}
_ARCHITECTURES = {
    f"{prefix}_{size}": (
        ConvNeXt((few, few, many, few), tuple(width << x for x in range(4)), prefix != "convnext"),
        tag,
    )
    for size, (few, many, width, *tags) in _SIZES.items()
    for prefix, tag in zip(("convnext", "convnextv2"), tags, strict=True)
    if tag
}
_MAX_WIDTH_OF_CONVOLUTIONAL_MLP = 80  # timm stores those MLPs as 1 × 1 convolutions.


@BACKBONES.register("convnext")
class ConvNeXtBackbone(TimmBackbone[ConvNeXt]):
    network_class = ConvNeXt
    operations = ("dense", "mlp", "normalization")
    example_names = tuple(_ARCHITECTURES)
    marker_tensor = "stages.0.blocks.0.conv_dw.weight"
    has_batch_norm = False
    min_image_size = 32

    @classmethod
    def matches(cls, name: str) -> bool:
        return parse_architecture(name) in _ARCHITECTURES

    @classmethod
    def create_network(
        cls, architecture: str, arguments: Mapping[str, Any] | None = None
    ) -> ConvNeXt:
        fixed = {"global_pool": ("avg", "")}
        select_arguments(arguments, ignored=("head_init_scale",), fixed=fixed)
        return _ARCHITECTURES[architecture][0]

    @classmethod
    def get_default_tag(cls, architecture: str) -> str:
        return _ARCHITECTURES[architecture][1]

    @classmethod
    def get_default_normalization(cls, architecture: str) -> Normalization:
        return IMAGENET_NORMALIZATION

    @classmethod
    def recognize(cls, shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Any]] | None:
        def count_differences(name: str) -> int:
            return len(cls.from_name(name).list_tensor_shapes().items() ^ shapes.items())

        if cls.marker_tensor not in shapes:
            return None
        return min(_ARCHITECTURES, key=count_differences), {}

    def get_architecture(self) -> tuple[str, dict[str, Any]]:
        shapes = self.list_tensor_shapes()
        return next(
            x for x in _ARCHITECTURES if self.from_name(x).list_tensor_shapes() == shapes
        ), {}

    @property
    def cost(self) -> Cost:
        flops, size, widths = 0, self.image_size, self.network.widths
        for stage, (depth, width) in enumerate(zip(self.network.depths, widths, strict=True)):
            inputs = 4 * widths[stage - 1] if stage else 48
            products = width * (inputs + depth * (WINDOW**2 + 2 * EXPANSION * width))
            flops += 2 * products * (size // (4 << stage)) ** 2
        return Cost(flops, 4 * widths[0] * size**2, token_count=max(size // 16, 1) ** 2)

    def list_tensor_shapes(self) -> dict[str, Shape]:
        return {timm_name: shape for _, timm_name, shape in self._list_tensors()}

    def convert(self, get_tensor: Callable[[str], np.ndarray]) -> Variables:
        params = {}
        for name, timm_name, shape in self._list_tensors():
            tensor = get_tensor(timm_name)
            if len(shape) == 4:
                pattern = "y x i o" if name.endswith("filters") else "(y x i) o"
                params[name] = einops.rearrange(tensor, f"o i y x -> {pattern}")
            else:
                params[name] = tensor.T
        return {"params": traverse_util.unflatten_dict(params, sep="/")}

    def _list_tensors(self) -> Iterator[tuple[str, str, Shape]]:
        """Our path, timm's name and timm's shape."""
        network = self.network

        def list_layer(path: str, name: str, *shape: int) -> Iterator[tuple[str, str, Shape]]:
            yield path + ("kernel" if len(shape) > 1 else "scale"), f"{name}.weight", shape
            yield path + "bias", f"{name}.bias", shape[:1]

        window = (1, 1) * (network.widths[0] <= _MAX_WIDTH_OF_CONVOLUTIONAL_MLP)
        yield from list_layer("stage_0_patches/", "stem.0", network.widths[0], 3, 4, 4)
        yield from list_layer("stage_0_norm/", "stem.1", network.widths[0])
        for stage, (depth, width) in enumerate(zip(network.depths, network.widths, strict=True)):
            if stage:
                name, inputs = f"stages.{stage}.downsample", network.widths[stage - 1]
                yield from list_layer(f"stage_{stage}_norm/", f"{name}.0", inputs)
                yield from list_layer(f"stage_{stage}_patches/", f"{name}.1", width, inputs, 2, 2)
            for index in range(depth):
                path, name = f"stage_{stage}_block_{index}/", f"stages.{stage}.blocks.{index}"
                hidden = EXPANSION * width
                yield f"{path}filters", f"{name}.conv_dw.weight", (width, 1, WINDOW, WINDOW)
                yield f"{path}filter_bias", f"{name}.conv_dw.bias", (width,)
                yield from list_layer(f"{path}norm/", f"{name}.norm", width)
                yield from list_layer(f"{path}mlp_in/", f"{name}.mlp.fc1", hidden, width, *window)
                yield from list_layer(f"{path}mlp_out/", f"{name}.mlp.fc2", width, hidden, *window)
                if network.response_norm:
                    yield from list_layer(f"{path}response_", f"{name}.mlp.grn", hidden)
                else:
                    yield f"{path}layer_scale", f"{name}.gamma", (width,)
        yield from list_layer("final_", "head.norm", network.widths[-1])
