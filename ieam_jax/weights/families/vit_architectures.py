"""Which ViT a timm name and its `model_args`, or a checkpoint's shapes, describe."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ieam_jax.errors import UserError
from ieam_jax.models.vit import ViT
from ieam_jax.weights.timm_arguments import select_arguments
from ieam_jax.weights.timm_backbone import Shape

# Width, depth, heads and MLP width. "demo" is not in timm, and has no pretrained weights.
SIZES = {
    "demo": (64, 2, 2, 128),
    "tiny": (192, 12, 3, 768),
    "small": (384, 12, 6, 1536),
    "base": (768, 12, 12, 3072),
    "large": (1024, 24, 16, 4096),
    "huge": (1280, 32, 16, 5120),
    "giant": (1408, 40, 16, 6144),
    "gigantic": (1664, 48, 16, 8192),
}
DINOV2_SIZES = {name: SIZES[name] for name in ("small", "base", "large")} | {
    "giant": (1536, 40, 24, 8192)
}
_NAME = re.compile(r"vit_([a-z]+)_patch([1-9]\d*)_(?:([1-9]\d*)|(reg4_)?dinov2)")
# Those of timm's supported architectures, and of the demo.
_KNOWN_IMAGE_SIZES = (32, 224, 384, 518)
_CONFIG_ADVICE = "Put timm's config.json, with its model_args, beside the weights."

_IGNORED_ARGUMENTS = (
    "weight_init",
    "fix_init",
    "dynamic_img_size",
    "attn_backend",
    "pool_include_prefix",
)
_FIXED_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "global_pool": ("token", ""),  # Without pooling, the class token is still the first token.
    "pos_embed": ("learn",),
    "norm_layer": ("layernorm",),
    "attn_layer": ("attn",),
    **dict.fromkeys(("proj_bias", "class_token", "final_norm"), (True,)),
    **dict.fromkeys(("qk_norm", "scale_attn_norm", "scale_mlp_norm", "pre_norm"), (False,)),
    **dict.fromkeys(("fc_norm", "dynamic_img_pad", "use_naflex"), (False,)),
}


def is_supported(architecture: str) -> bool:
    match = _NAME.fullmatch(architecture)
    return match is not None and match[1] in (SIZES if match[3] else DINOV2_SIZES)


def create_sized(sizes: tuple[int, ...], **fields: Any) -> ViT:
    width, depth, heads, mlp_width = sizes
    return ViT(width, depth, heads, mlp_width, **fields)


def create_vit(architecture: str, arguments: Mapping[str, Any] | None) -> ViT:
    match, dinov2 = _NAME.fullmatch(architecture), architecture.endswith("dinov2")
    assert match, architecture
    vit = create_sized(
        (DINOV2_SIZES if dinov2 else SIZES)[match[1]],
        patch_size=int(match[2]),
        image_size=int(match[3] or 518),
        layer_scale=dinov2,
        swiglu=dinov2 and match[1] == "giant",
        registers=4 if match[4] else 0,
    )
    return apply_arguments(vit, arguments)


def apply_arguments(vit: ViT, arguments: Mapping[str, Any] | None) -> ViT:
    """`vit` with the changes that timm's `model_args` make."""
    settings: dict[str, Any] = {
        "embed_dim": vit.width,
        "depth": vit.depth,
        "num_heads": vit.heads,
        "mlp_ratio": vit.mlp_width / vit.width,
        "patch_size": vit.patch_size,
        "img_size": vit.image_size,
        "init_values": None,
    }
    fixed = _FIXED_ARGUMENTS | {
        "act_layer": ("silu" if vit.swiglu else "gelu",),
        "reg_tokens": (vit.registers,),
        "no_embed_class": (bool(vit.registers) or not vit.has_class_position,),
        "qkv_bias": ("query" not in vit.unbiased,),
    }
    settings |= select_arguments(
        arguments, implemented=settings, ignored=_IGNORED_ARGUMENTS, fixed=fixed
    )
    for name in ("embed_dim", "depth", "num_heads", "mlp_ratio"):
        _check_positive(name, settings[name])
    patch_size, patch_width = _parse_pair("patch_size", settings["patch_size"])
    if patch_size != patch_width:
        raise UserError(f"The checkpoint's patch_size={settings['patch_size']} must be square.")
    image_shape = _parse_pair("img_size", settings["img_size"])
    rows, columns = (side // patch_size for side in image_shape)
    return vit.clone(
        width=int(settings["embed_dim"]),
        depth=int(settings["depth"]),
        heads=int(settings["num_heads"]),
        mlp_width=int(settings["embed_dim"] * settings["mlp_ratio"] + 1e-6),
        patch_size=patch_size,
        image_size=max(image_shape),
        position_grid=None if rows == columns else (rows, columns),
        layer_scale=vit.layer_scale or bool(settings["init_values"]),
    )


def describe_vit(vit: ViT) -> tuple[str, dict[str, Any]]:
    """The inverse of `create_vit`. The arguments give all sizes, and the name only the kind."""
    kind = "reg4_dinov2" if vit.registers else "dinov2"
    architecture = f"vit_{'giant' if vit.swiglu else 'small'}_patch14_{kind}"
    return architecture if vit.layer_scale else "vit_small_patch16_224", describe_sizes(vit)


def describe_sizes(vit: ViT) -> dict[str, Any]:
    image_shape = [side * vit.patch_size for side in vit.grid]
    return {
        "embed_dim": vit.width,
        "depth": vit.depth,
        "num_heads": vit.heads,
        # timm rounds the product with the width down.
        "mlp_ratio": (vit.mlp_width + 1e-3 * bool(vit.mlp_width % vit.width)) / vit.width,
        "patch_size": vit.patch_size,
        "img_size": image_shape if vit.position_grid else vit.image_size,
    }


def recognize_vit(shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Any]] | None:
    if not shapes.keys() & {"patch_embed.proj.weight", "pos_embed"}:
        return None
    for name, rank in (("patch_embed.proj.weight", 4), ("pos_embed", 3)):
        if len(shapes.get(name, ())) != rank:
            raise UserError(f"This is not a timm ViT: {name} is missing or has the wrong rank.")
    width, _, patch, _ = shapes["patch_embed.proj.weight"]
    dinov2 = any(name.endswith(".gamma") for name in shapes)
    sizes = DINOV2_SIZES if dinov2 else SIZES
    size = next((x for x, (known, *_) in sizes.items() if known == width and x != "demo"), None)
    if size is None:
        raise UserError(
            f"patch_embed.proj.weight has width {width}, which no standard ViT has, so its number "
            f"of heads is unknown. {_CONFIG_ADVICE}"
        )
    # This rounds off the class token's position. The tensors' shapes are checked afterwards.
    image_size = math.isqrt(shapes["pos_embed"][1]) * patch
    suffix = ("reg4_dinov2" if "reg_token" in shapes else "dinov2") if dinov2 else image_size
    return f"vit_{size}_patch{patch}_{suffix}", {"img_size": image_size}


def check_standard_grid(vit: ViT) -> None:
    if vit.grid[0] not in (image_size // vit.patch_size for image_size in _KNOWN_IMAGE_SIZES):
        token_count = math.prod(vit.grid) + (not vit.registers)
        raise UserError(
            f"pos_embed has {token_count} tokens, which no standard ViT with "
            f"patch_size={vit.patch_size} has, so its numbers of rows and columns are unknown. "
            + _CONFIG_ADVICE
        )


def _check_positive(name: str, value: object) -> float:
    if not isinstance(value, int | float) or value <= 0:
        raise UserError(f"The checkpoint's {name} must be a positive number, not {value!r}.")
    return value


def _parse_pair(name: str, value: object) -> tuple[int, int]:
    first, second = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    return int(_check_positive(name, first)), int(_check_positive(name, second))
