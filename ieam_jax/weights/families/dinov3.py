"""timm's DINOv3 ViTs (Siméoni et al.). Their tensors have other names than its other ViTs'."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from ieam_jax.config.schema import Fast
from ieam_jax.errors import UserError
from ieam_jax.models.vit import ViT
from ieam_jax.weights.backbone import BACKBONES, IMAGENET_NORMALIZATION, Normalization, Variables
from ieam_jax.weights.families import vit_architectures
from ieam_jax.weights.families.vit import ViTBackbone
from ieam_jax.weights.timm_backbone import Shape, parse_architecture

# The MLP's width counts both halves of a SwiGLU, which the "plus" sizes have.
_SIZES = {name: vit_architectures.SIZES[name] for name in ("small", "base", "large")} | {
    "small_plus": (384, 12, 6, 3072),
    "huge_plus": (1280, 32, 20, 10240),
}
_NAME = re.compile(rf"vit_({'|'.join(_SIZES)})_patch16_dinov3(_qkvb)?")


@BACKBONES.register("dinov3")
class DINOv3Backbone(ViTBackbone):
    example_names = tuple(f"vit_{size}_patch16_dinov3" for size in _SIZES)

    @classmethod
    def matches(cls, name: str) -> bool:
        return bool(_NAME.fullmatch(parse_architecture(name)))

    @classmethod
    def create_network(cls, architecture: str, arguments: Mapping[str, Any] | None = None) -> ViT:
        match = _NAME.fullmatch(architecture)
        assert match, architecture
        vit = vit_architectures.create_sized(
            _SIZES[match[1]],
            patch_size=16,
            layer_scale=True,
            swiglu=match[1].endswith("plus"),
            registers=4,
            rotary=True,
            unbiased=("key",) if match[2] else ("query", "key", "value"),
            epsilon=1e-5,
        )
        # timm pools the patches by default. The model was trained on its class token.
        arguments = {**(arguments or {}), "global_pool": None}
        if vit.swiglu and arguments.get("mlp_ratio"):
            arguments["mlp_ratio"] *= 2
        return vit_architectures.apply_arguments(vit, arguments)

    def get_architecture(self) -> tuple[str, dict[str, Any]]:
        vit = self.network
        arguments = vit_architectures.describe_sizes(vit)
        arguments.update(global_pool="token", mlp_ratio=arguments["mlp_ratio"] / (1 + vit.swiglu))
        suffix = "" if "query" in vit.unbiased else "_qkvb"
        return f"vit_small{'_plus' * vit.swiglu}_patch16_dinov3{suffix}", arguments

    @classmethod
    def get_default_tag(cls, architecture: str) -> str:
        return "lvd1689m"

    @classmethod
    def get_default_normalization(cls, architecture: str) -> Normalization:
        return IMAGENET_NORMALIZATION

    @classmethod
    def recognize(cls, shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Any]] | None:
        if "blocks.0.gamma_1" not in shapes:
            return None
        names = (name + suffix for name in cls.example_names for suffix in ("", "_qkvb"))
        return next(
            ((x, {}) for x in names if cls.from_name(x).list_tensor_shapes() == shapes), None
        )

    def with_fast_options(self, fast: Fast) -> Self:
        raise UserError("The fast options need learned positions, unlike DINOv3's. Leave them out.")

    def resize_variables(self, variables: Variables) -> Variables:
        return variables

    def list_tensor_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, (length, *rest) in super().list_tensor_shapes().items():
            parts = self._list_parts(name)
            shapes |= {part: (length // len(parts), *rest) for part in parts if part}
        return shapes

    def convert(self, get_tensor: Callable[[str], np.ndarray]) -> Variables:
        shapes = super().list_tensor_shapes()

        def join_parts(name: str) -> np.ndarray:
            parts, (length, *rest) = self._list_parts(name), shapes[name]
            zeros = np.zeros((length // len(parts), *rest), np.uint8)  # It takes any other dtype.
            return np.concatenate([get_tensor(part) if part else zeros for part in parts])

        params = super().convert(join_parts)["params"]
        del params["positions"]
        for index in range(self.network.depth):
            for projection in self.network.unbiased:
                del params[f"block_{index}"][projection]["bias"]
        return {"params": params}

    def _list_parts(self, name: str) -> list[str | None]:
        """The tensors that make up one of a plain ViT's. None is a part that DINOv3 lacks."""
        vit = self.network
        if name == "pos_embed":
            return [None]
        if name.endswith("qkv.bias"):
            roles = "query", "key", "value"
            prefix = name.removesuffix("qkv.bias")
            return [None if x in vit.unbiased else f"{prefix}{x[0]}_bias" for x in roles]
        if vit.swiglu and ".fc1." in name:
            return [name.replace("fc1", part) for part in ("fc1_g", "fc1_x")]
        return [re.sub(r"ls(\d)\.gamma", r"gamma_\1", name)]
