"""A ViT written plainly in NumPy, straight from timm's tensors."""

import numpy as np
import scipy.special
from safetensors.numpy import save_file

from ieam_jax.weights.families.vit import ViTBackbone


def random_tensors(vit):
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, 0.5 if len(shape) == 1 else 0.1, shape).astype(np.float32)
        for name, shape in ViTBackbone(vit).list_tensor_shapes().items()
    }


def save_checkpoint(directory, tensors, config=None):
    directory.mkdir(exist_ok=True)
    save_file(tensors, directory / "model.safetensors")
    if config:
        (directory / "config.json").write_text(config)
    return str(directory / "model.safetensors")


def vit_features(tensors, image, heads, kept_after_first=None):
    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    kernel = tensors["patch_embed.proj.weight"].astype(np.float64)
    size = kernel.shape[-1]
    patches = [
        np.einsum("okyx,yxk->o", kernel, image[y : y + size, x : x + size])
        + tensors["patch_embed.proj.bias"]
        for y in range(0, len(image) - size + 1, size)
        for x in range(0, len(image) - size + 1, size)
    ]
    x = np.concatenate([tensors["cls_token"][0], patches]) + tensors["pos_embed"][0]
    for block in sorted({name[:8] for name in tensors if name.startswith("blocks.")}):
        fused = np.split(linear(f"{block}.attn.qkv", norm(f"{block}.norm1", x)), 3, axis=1)
        queries, keys, values = (np.array(np.split(m, heads, axis=1)) for m in fused)
        weights = scipy.special.softmax(queries @ keys.mT / np.sqrt(keys.shape[2]), axis=2)
        predictions = list(weights @ values)
        x += tensors.get(f"{block}.ls1.gamma", 1) * linear(
            f"{block}.attn.proj", np.hstack(predictions)
        )
        hidden = linear(f"{block}.mlp.fc1", norm(f"{block}.norm2", x))
        hidden *= scipy.special.ndtr(hidden)
        x += tensors.get(f"{block}.ls2.gamma", 1) * linear(f"{block}.mlp.fc2", hidden)
        if kept_after_first and block == "blocks.0":
            x = x[[0, *1 + np.argsort(-weights[:, 0, 1:].mean(axis=0))[:kept_after_first]]]
    return norm("norm", x)[0]
