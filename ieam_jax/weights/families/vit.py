"""timm's Vision Transformers: their tags, their cost, and how their tensors map to ours."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ieam_jax.config.schema import Fast
from ieam_jax.errors import UserError
from ieam_jax.models.transformer import resample_positions
from ieam_jax.models.vit import ViT
from ieam_jax.models.zoom import locate_attended_region
from ieam_jax.utils.resampling import resize_images, resized_crop
from ieam_jax.weights.backbone import (
    BACKBONES,
    DEFAULT_READOUT,
    IMAGENET_NORMALIZATION,
    Cost,
    Normalization,
    Readout,
    Variables,
)
from ieam_jax.weights.families import vit_architectures
from ieam_jax.weights.timm_backbone import Shape, TimmBackbone, parse_architecture

# The weights that timm selects for a name without a tag, where they are not `_DEFAULT_TAG`.
_DEFAULT_TAG = "augreg_in21k_ft_in1k"
_TAGS = {
    "vit_small_patch8_224": "dino",
    "vit_base_patch8_224": "augreg2_in21k_ft_in1k",
    "vit_base_patch16_224": "augreg2_in21k_ft_in1k",
    "vit_large_patch32_224": "orig_in21k",
    "vit_large_patch32_384": "orig_in21k_ft_in1k",
    "vit_huge_patch14_224": "orig_in21k",
}
_ZOOM_WEIGHT = 2 / 3


@BACKBONES.register("vit")
class ViTBackbone(TimmBackbone[ViT]):
    network_class = ViT
    stored_fields = (
        *("width", "depth", "heads", "mlp_width", "patch_size", "image_size"),
        *("layer_scale", "swiglu", "registers", "kept_patches"),
    )
    added_fields = ("fp8", "position_grid", "has_class_position", "rotary", "unbiased", "epsilon")
    operations = ("attention", "dense", "mlp", "normalization")
    example_names = (
        *(f"vit_{size}_patch16_224" for size in ("small", "tiny", "base", "large")),
        *(f"vit_{size}_patch14_dinov2" for size in vit_architectures.DINOV2_SIZES),
    )
    marker_tensor = "patch_embed.proj.weight"
    has_batch_norm = False
    attention_kind = "global"

    @classmethod
    def matches(cls, name: str) -> bool:
        return vit_architectures.is_supported(parse_architecture(name))

    @property
    def min_image_size(self) -> int:
        return self.network.patch_size

    @property
    def kernel_dtype(self) -> DTypeLike:
        return self.dtype

    @property
    def frozen_parameter_names(self) -> tuple[str, ...]:
        embedding = "patches", "positions", "class_token", "class_position", "register_tokens"
        blocks = tuple(f"block_{index}" for index in range(self.frozen_block_count))
        return (*embedding, *blocks) if blocks else ()

    def with_image_size(self, image_size: int) -> Self:
        return super().with_image_size(image_size).with_fields(position_grid=None)

    def with_fast_options(self, fast: Fast) -> Self:
        backbone = self.with_fields(kept_patches=fast.kept_patches, fp8=fast.fp8)
        frozen_block_count = int(fast.frozen_blocks * self.network.depth)
        return dataclasses.replace(backbone, frozen_block_count=frozen_block_count)

    def check_readout(self, readout: Readout) -> None:
        if readout.blocks > self.network.depth:
            raise UserError(f"features.blocks can be at most {self.network.depth} for this ViT.")
        if readout.zoom and self.network.kept_patches < 1:
            raise UserError("features.zoom needs all patches. Leave out fast.on.")

    def compute_features(
        self, variables: Variables, images: Array, readout: Readout = DEFAULT_READOUT
    ) -> Array:
        if not readout.zoom:
            return super().compute_features(variables, images, readout)
        size, options = self.image_size, {"blocks": readout.blocks, "patches": readout.patches}

        def crop_region(image: Array, attention: Array) -> Array:
            grid = attention.astype(jnp.float32).reshape(self.network.grid)
            corner, extent = locate_attended_region(grid)
            return resized_crop(image, corner * len(image), extent * len(image), size)

        whole, attention = self.apply_network(
            variables, resize_images(images, size), with_attention=True, **options
        )
        regions = jax.vmap(crop_region)(images, attention)
        return whole + _ZOOM_WEIGHT * (self.apply_network(variables, regions, **options) - whole)

    @property
    def cost(self) -> Cost:
        vit, itemsize = self.network, jnp.dtype(self.dtype).itemsize
        patch_count = math.prod(vit.grid)
        token_count = 1 + vit.registers + patch_count
        mlp_size = vit.width * vit.mlp_width * (3 if vit.swiglu else 4) // 2
        products = patch_count * 3 * vit.patch_size**2 * vit.width
        for index in range(vit.depth):
            is_pruned = index >= vit.unpruned_block_count
            keys = (
                1 + vit.registers + vit.count_kept_patches(patch_count)
                if is_pruned
                else token_count
            )
            queries = keys if index < vit.depth - 1 else 1
            products += 2 * (keys + queries) * vit.width**2
            products += queries * (2 * keys * vit.width + mlp_size)
        # Generous counts of values per token.
        alive = 8 * vit.width + 3 * vit.mlp_width + 3 * vit.heads * token_count
        per_block = 12 * vit.width + 3 * vit.mlp_width + 2 * vit.heads * token_count
        saved = 2 * per_block + vit.depth * vit.width if vit.remat else vit.depth * per_block
        return Cost(
            flops=2 * products,
            inference_bytes=token_count * alive * itemsize,
            training_bytes=token_count * saved * itemsize,
            parameter_count=vit.depth * (4 * vit.width**2 + mlp_size),
            token_count=token_count,
        )

    def resize_variables(self, variables: Variables) -> Variables:
        positions = resample_positions(variables["params"]["positions"], self.network.grid)
        return {"params": variables["params"] | {"positions": np.asarray(positions)}}

    @classmethod
    def create_network(cls, architecture: str, arguments: Mapping[str, Any] | None = None) -> ViT:
        return vit_architectures.create_vit(architecture, arguments)

    def get_architecture(self) -> tuple[str, dict[str, Any]]:
        return vit_architectures.describe_vit(self.network)

    @classmethod
    def get_default_tag(cls, architecture: str) -> str:
        return (
            "lvd142m" if architecture.endswith("dinov2") else _TAGS.get(architecture, _DEFAULT_TAG)
        )

    @classmethod
    def get_default_normalization(cls, architecture: str) -> Normalization:
        if architecture.endswith("dinov2") or _TAGS.get(architecture) == "dino":
            return IMAGENET_NORMALIZATION
        return (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

    @classmethod
    def recognize(cls, shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Any]] | None:
        return vit_architectures.recognize_vit(shapes)

    def check_assumptions(self) -> None:
        vit_architectures.check_standard_grid(self.network)

    def list_assumptions(self) -> list[str]:
        rows, columns = self.network.grid
        return [f"a {rows} x {columns} grid of patches", f"{self.network.heads} heads"]

    def list_tensor_shapes(self) -> dict[str, Shape]:
        vit = self.network
        width = vit.width
        shapes: dict[str, Shape] = {
            "cls_token": (1, 1, width),
            "pos_embed": (1, vit.grid[0] * vit.grid[1] + self._has_class_position, width),
        }
        if vit.registers:
            shapes["reg_token"] = (1, vit.registers, width)

        def add_layer(name: str, *shape: int) -> None:
            shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

        add_layer("patch_embed.proj", width, 3, vit.patch_size, vit.patch_size)
        for block in (f"blocks.{index}" for index in range(vit.depth)):
            add_layer(f"{block}.norm1", width)
            add_layer(f"{block}.attn.qkv", 3 * width, width)
            add_layer(f"{block}.attn.proj", width, width)
            add_layer(f"{block}.norm2", width)
            add_layer(f"{block}.mlp.fc1", vit.mlp_width, width)
            add_layer(f"{block}.mlp.fc2", width, vit.mlp_width // (2 if vit.swiglu else 1))
            if vit.layer_scale:
                shapes.update({f"{block}.ls1.gamma": (width,), f"{block}.ls2.gamma": (width,)})
        add_layer("norm", width)
        return shapes

    def convert(self, get_tensor: Callable[[str], np.ndarray]) -> Variables:
        vit = self.network

        def convert_linear(name: str) -> dict[str, np.ndarray]:
            return {"kernel": get_tensor(f"{name}.weight").T, "bias": get_tensor(f"{name}.bias")}

        def convert_norm(name: str) -> dict[str, np.ndarray]:
            return {"scale": get_tensor(f"{name}.weight"), "bias": get_tensor(f"{name}.bias")}

        def convert_block(name: str) -> dict[str, Any]:
            params: dict[str, Any] = {
                "attention_norm": convert_norm(f"{name}.norm1"),
                "attention_out": convert_linear(f"{name}.attn.proj"),
                "mlp_norm": convert_norm(f"{name}.norm2"),
                "mlp_in": convert_linear(f"{name}.mlp.fc1"),
                "mlp_out": convert_linear(f"{name}.mlp.fc2"),
            }
            fused = convert_linear(f"{name}.attn.qkv")
            for index, role in enumerate(("query", "key", "value")):
                params[role] = {kind: np.split(fused[kind], 3, axis=-1)[index] for kind in fused}
            if vit.layer_scale:
                params["attention_scale"] = get_tensor(f"{name}.ls1.gamma")
                params["mlp_scale"] = get_tensor(f"{name}.ls2.gamma")
            return params

        positions = get_tensor("pos_embed")[0]
        params: dict[str, Any] = {
            "patches": {
                "kernel": einops.rearrange(
                    get_tensor("patch_embed.proj.weight"), "o k y x -> (y x k) o"
                ),
                "bias": get_tensor("patch_embed.proj.bias"),
            },
            "class_token": get_tensor("cls_token")[0],
            "final_norm": convert_norm("norm"),
        }
        if vit.registers:
            params["register_tokens"] = get_tensor("reg_token")[0]
        if self._has_class_position:
            params["class_position"], positions = positions[:1], positions[1:]
        params["positions"] = positions.reshape(*vit.grid, vit.width)
        blocks = {f"block_{index}": convert_block(f"blocks.{index}") for index in range(vit.depth)}
        return {"params": params | blocks}

    @property
    def _has_class_position(self) -> bool:
        return self.network.has_class_position and not self.network.registers
