"""Our backbones as checkpoints that timm loads."""

import math
from pathlib import Path

import jax
import numpy as np

from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.storage.arrays import save_arrays
from ieam_jax.utils import files
from ieam_jax.weights.backbone import Variables
from ieam_jax.weights.timm_backbone import TimmBackbone


def write_checkpoint(
    backbone: TimmBackbone, variables: Variables, preprocessor: Preprocessor, directory: Path
) -> None:
    architecture, arguments = backbone.get_architecture()
    size, steps = backbone.image_size, preprocessor.describe()
    config = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": {
            "mean": backbone.mean,
            "std": backbone.std,
            "input_size": [3, size, size],
            "interpolation": steps["resample"].lower(),
            # timm resizes to the square of floor(size / crop_pct) pixels, and takes the center.
            "crop_mode": "squash",
            "crop_pct": size / (steps["resize"][0] + 1e-6 * (steps["resize"][0] > size)),
        },
    }
    directory.mkdir(exist_ok=True)
    save_arrays(directory / "model.safetensors", convert_to_timm(backbone, variables))
    files.write_json(directory / "config.json", config)


def convert_to_timm(backbone: TimmBackbone, variables: Variables) -> dict[str, np.ndarray]:
    """The inverse of `backbone.convert`, which shows where each value goes by moving indices."""
    shapes = backbone.list_tensor_shapes()
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

    def split_tensors(flat: np.ndarray) -> dict[str, np.ndarray]:
        pieces = zip(shapes.items(), np.split(flat, ends[:-1]), strict=True)
        return {name: piece.reshape(shape) for (name, shape), piece in pieces}

    indices = backbone.convert(split_tensors(np.arange(ends[-1], dtype=np.uint32)).__getitem__)
    flat = np.empty(ends[-1], np.float32)
    jax.tree.map(flat.put, indices, variables)
    return split_tensors(flat)
