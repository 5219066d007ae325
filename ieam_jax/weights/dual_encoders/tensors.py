"""From either layout's tensors to the towers' parameters. It only moves values."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import einops
import numpy as np
from flax import traverse_util

# Each rule applies to the result of those before it.
_RENAMES = {
    r"^(vision_model|visual\.trunk|visual)\.|^visual_(?=projection)": "image.",
    r"^(text_model|text)\.|^(?=transformer|token_emb|positional_emb|ln_final|text_proj)": "text.",
    r"(encoder\.layers|transformer\.resblocks|blocks)\.": "block_",
    r"^image\.(head|attn_pool)\.": "image.pooling.",
    r"\b(embeddings|self_attn|attention|attn|mlp)\.": "",
    r"\b(layer_norm1|ln_1|norm1)\b": "attention_norm",
    r"\b(layer_norm2|ln_2|norm2)\b|(?<=pooling\.)(layer)?norm": "mlp_norm",
    r"\b(post_layernorm|ln_post|final_layer_norm|ln_final|norm)\b": "final_norm",
    r"\b(pre_layrnorm|ln_pre)\b": "input_norm",
    r"\b(patch_embedding|conv1|patch_embed\.proj)\b": "patches",
    r"\b(position_embedding\.weight|positional_embedding|pos_embed)\b": "positions",
    r"\btoken_embedding\.weight": "tokens",
    r"\bclass_embedding": "class_token",
    r"\blatent": "probe",
    r"(?<=^image\.)proj$|text_projection$": "projection.kernel",  # These are not transposed.
    r"text_projection|(?<=^text\.)head": "projection",
    r"\b(out_proj|proj)\b": "attention_out",
    r"\bin_proj_": "qkv.",
    r"\b(q_proj|q)\b": "query",
    r"\bk_proj\b": "key",
    r"\bv_proj\b": "value",
    r"\b(fc1|c_fc)\b": "mlp_in",
    r"\b(fc2|c_proj)\b": "mlp_out",
}
_FUSED = {"qkv": ("query", "key", "value"), "kv": ("key", "value")}


def convert_tower(
    tower: str, names: Collection[str], get_tensor: Callable[[str], np.ndarray]
) -> dict[str, Any]:
    """The parameters of "image" or "text". Tensors that no rule knows keep their names."""
    flat: dict[tuple[str, ...], np.ndarray] = {}
    for name in names:
        owner, *path = _rename(name).split(".")
        if owner == tower and path[-1] != "position_ids":
            flat.update(_convert_tensor(path, get_tensor(name)))
    for layer in "patches", "projection":  # CLIP's have no bias.
        if (kernel := flat.get((layer, "kernel"))) is not None:
            flat.setdefault((layer, "bias"), np.zeros(kernel.shape[1], np.float32))
    params = traverse_util.unflatten_dict(flat)
    if tower == "image" and "positions" in params:
        positions = params["positions"]
        if "class_token" in params:
            params["class_token"], positions = params["class_token"] + positions[:1], positions[1:]
        side = math.isqrt(len(positions))
        params["positions"] = (
            positions.reshape(side, side, -1) if side**2 == len(positions) else positions
        )
    return params


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _convert_tensor(path: list[str], x: np.ndarray) -> Iterator[tuple[tuple[str, ...], np.ndarray]]:
    *parents, kind = path
    if kind == "weight":
        kind = "scale" if x.ndim == 1 else "kernel"
        x = einops.rearrange(x, "o k y x -> (y x k) o") if x.ndim == 4 else x.T
    elif kind in ("positions", "class_token", "probe"):
        x = x.reshape(-1, x.shape[-1])
    if parents and (roles := _FUSED.get(parents[-1])):
        for role, part in zip(roles, np.split(x, len(roles), axis=-1), strict=True):
            yield (*parents[:-1], role, kind), part
    else:
        yield (*parents, kind), x
