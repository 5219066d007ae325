"""What each layout's JSON files say that the tensors' shapes do not."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ieam_jax.data.preprocessing import ResizeMethod
from ieam_jax.weights.backbone import Normalization

TRANSFORMERS_CONFIG, OPEN_CLIP_CONFIG = "config.json", "open_clip_config.json"
MODEL_TYPES = ("clip", "siglip")

_CLIP_NORMALIZATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_ACTIVATIONS = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}
_RESIZE_METHODS: dict[tuple[str, str], ResizeMethod] = {
    ("squash", "bicubic"): "stretch",
    ("squash", "bilinear"): "stretch_bilinear",
    ("shortest", "bicubic"): "shortest_side",
}
# These of timm's SigLIP towers approximate the GELU.
_TIMM_TANH = re.compile(r"base_patch32|large_patch16_siglip_512|so400m_patch16|giantopt")

Json = Mapping[str, Any]
# "lower" only lowers the case. "siglip" also deletes punctuation, which for "canonicalize" does
# not include underscores: they become spaces.
Cleaning = Literal["lower", "siglip", "canonicalize"]


class UnsupportedError(ValueError):
    pass


@dataclasses.dataclass(frozen=True)
class TowerSettings:
    heads: int
    activation: str
    epsilon: float


@dataclasses.dataclass(frozen=True)
class Layout:
    """`tokenizer_repository` serves if the checkpoint has no tokenizer of its own."""

    weights_file: str
    image: TowerSettings
    text: TowerSettings
    normalization: Normalization
    resize_method: ResizeMethod
    cleaning: Cleaning
    tokenizer_repository: str | None = None


def parse_transformers(read_json: Callable[[str], Json]) -> Layout:
    config, processor = read_json(TRANSFORMERS_CONFIG), read_json("preprocessor_config.json")
    is_siglip = config["model_type"] == "siglip"

    def parse_tower(key: str, default_heads: int) -> TowerSettings:
        tower = (config.get(key) or {}) | (config.get(f"{key}_dict") or {})
        activation = tower.get("hidden_act", "gelu_tanh" if is_siglip else "quick_gelu")
        return TowerSettings(
            tower.get("num_attention_heads", default_heads),
            _ACTIVATIONS.get(activation, activation),
            tower.get("layer_norm_eps", 1e-6 if is_siglip else 1e-5),
        )

    mean, std = ((0.5,) * 3,) * 2 if is_siglip else _CLIP_NORMALIZATION
    interpolation = {2: "bilinear", 3: "bicubic"}.get(processor.get("resample", 3), "other")
    tokenizer_class = read_json("tokenizer_config.json").get("tokenizer_class", "")
    return Layout(
        "model.safetensors",
        parse_tower("vision_config", 12),
        parse_tower("text_config", 12 if is_siglip else 8),
        (tuple(processor.get("image_mean", mean)), tuple(processor.get("image_std", std))),
        _get_resize_method("squash" if is_siglip else "shortest", interpolation),
        "siglip" if tokenizer_class.startswith("SiglipTokenizer") else "lower",
    )


def parse_open_clip(read_json: Callable[[str], Json]) -> Layout:
    config = read_json(OPEN_CLIP_CONFIG)
    model, processor = config["model_cfg"], config.get("preprocess_cfg") or {}
    image, text = model["vision_cfg"], model["text_cfg"]
    timm_name = image.get("timm_model_name")
    expected_pooling = (True, "last", "tok") if timm_name else (False, "argmax", "tok")
    pooling = text.get("no_causal_mask", False), text.get("pool_type", "argmax")
    if (*pooling, image.get("pool_type", "tok")) != expected_pooling:
        raise UnsupportedError("its pool_type or no_causal_mask is neither CLIP's nor SigLIP's")

    def parse_tower(tower: Json, heads: int) -> TowerSettings:
        is_tanh = (tower.get("act_kwargs") or {}).get("approximate") == "tanh"
        activation = "quick_gelu" if model.get("quick_gelu") else "gelu_tanh" if is_tanh else "gelu"
        return TowerSettings(heads, activation, (tower.get("norm_kwargs") or {}).get("eps", 1e-5))

    if timm_name:
        heads = (image.get("timm_model_kwargs") or {}).get("num_heads")
        activation = "gelu_tanh" if _TIMM_TANH.search(timm_name) else "gelu"
        settings = TowerSettings(heads or (12 if "_base_" in timm_name else 16), activation, 1e-6)
    else:
        settings = parse_tower(image, image.get("width", 768) // image.get("head_width", 64))
    mean, std = _CLIP_NORMALIZATION
    resizing = processor.get("resize_mode", "shortest"), processor.get("interpolation", "bicubic")
    is_canonical = (text.get("tokenizer_kwargs") or {}).get("clean") == "canonicalize"
    return Layout(
        "open_clip_model.safetensors",
        settings,
        parse_tower(text, text.get("heads", 8)),
        (tuple(processor.get("mean", mean)), tuple(processor.get("std", std))),
        _get_resize_method(*resizing),
        "canonicalize" if is_canonical else "lower",
        text.get("hf_tokenizer_name") or "openai/clip-vit-base-patch32",
    )


def _get_resize_method(mode: str, interpolation: str) -> ResizeMethod:
    if (mode, interpolation) not in _RESIZE_METHODS:
        raise UnsupportedError(
            f"it resizes images by the mode {mode} with {interpolation} interpolation"
        )
    return _RESIZE_METHODS[mode, interpolation]
