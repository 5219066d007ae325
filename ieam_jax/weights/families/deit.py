"""timm's DeiT and DeiT III (Touvron et al.), which are ViTs. The distilled ones are not."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ieam_jax.models.vit import ViT
from ieam_jax.weights.backbone import BACKBONES, IMAGENET_NORMALIZATION, Normalization
from ieam_jax.weights.families import vit_architectures
from ieam_jax.weights.families.vit import ViTBackbone
from ieam_jax.weights.timm_backbone import Shape, parse_architecture

_SIZES = {"medium": (512, 12, 8, 2048)} | {
    name: vit_architectures.SIZES[name] for name in ("tiny", "small", "base", "large", "huge")
}
_NAME = re.compile(rf"deit(3)?_({'|'.join(_SIZES)})_patch(1[46])_(224|384)")


@BACKBONES.register("deit")
class DeiTBackbone(ViTBackbone):
    example_names = ("deit_small_patch16_224", "deit_tiny_patch16_224", "deit3_base_patch16_224")

    @classmethod
    def matches(cls, name: str) -> bool:
        return bool(_NAME.fullmatch(parse_architecture(name)))

    @classmethod
    def create_network(cls, architecture: str, arguments: Mapping[str, Any] | None = None) -> ViT:
        match = _NAME.fullmatch(architecture)
        assert match, architecture
        vit = vit_architectures.create_sized(
            _SIZES[match[2]],
            patch_size=int(match[3]),
            image_size=int(match[4]),
            layer_scale=bool(match[1]),
            has_class_position=not match[1],
        )
        return vit_architectures.apply_arguments(vit, arguments)

    def get_architecture(self) -> tuple[str, dict[str, Any]]:
        name = "deit" if self.network.has_class_position else "deit3"
        return f"{name}_small_patch16_224", vit_architectures.describe_sizes(self.network)

    @classmethod
    def get_default_tag(cls, architecture: str) -> str:
        return "fb_in1k"

    @classmethod
    def get_default_normalization(cls, architecture: str) -> Normalization:
        return IMAGENET_NORMALIZATION

    @classmethod
    def recognize(cls, shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Any]] | None:
        """Only DeiT III. The first DeiT has the tensors of any ViT."""
        if "reg_token" in shapes or "blocks.0.ls1.gamma" not in shapes:
            return None
        match shapes.get(cls.marker_tensor), shapes.get("pos_embed"):
            case (width, _, patch, _), (_, count, _) if math.isqrt(count) ** 2 == count:
                sizes = [name for name, size in _SIZES.items() if size[0] == width]
                names = [f"deit3_{x}_patch{patch}_{math.isqrt(count) * patch}" for x in sizes]
                return next(((name, {}) for name in names if cls.matches(name)), None)
        return None
