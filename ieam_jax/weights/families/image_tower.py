"""The image tower of a CLIP or SigLIP checkpoint."""

import dataclasses
from typing import Any, Self, cast

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ieam_jax.data.preprocessing import Preprocessor, ResizeMethod
from ieam_jax.errors import UserError
from ieam_jax.models.towers import ImageTower
from ieam_jax.models.transformer import resample_positions
from ieam_jax.models.vit import ViT
from ieam_jax.utils.resampling import resize_images
from ieam_jax.weights.backbone import BACKBONES, Backbone, Cost, Variables
from ieam_jax.weights.dual_encoders.checkpoint import DualEncoderCheckpoint
from ieam_jax.weights.families.vit import ViTBackbone


@BACKBONES.register("image_tower")
@dataclasses.dataclass(frozen=True)
class ImageTowerBackbone(Backbone[ImageTower]):
    """A stored model has its own variables, and no `checkpoint`."""

    checkpoint: DualEncoderCheckpoint | None = dataclasses.field(default=None, compare=False)

    network_class = ImageTower
    operations = ViTBackbone.operations
    takes_options = False
    example_names = ("hf-hub:google/siglip-base-patch16-224",)
    has_batch_norm = False

    @classmethod
    def matches(cls, name: str) -> bool:
        return False  # Only a checkpoint describes its sizes.

    @classmethod
    def from_checkpoint(cls, name: str) -> Self | None:
        try:
            checkpoint = DualEncoderCheckpoint.from_name(name)
            _ = checkpoint.config_name
        except UserError:
            return None
        return cls(checkpoint.image_tower, *checkpoint.layout.normalization, checkpoint=checkpoint)

    @property
    def min_image_size(self) -> int:
        return self.network.patch_size

    @property
    def kernel_dtype(self) -> DTypeLike:
        return self.dtype

    @property
    def cost(self) -> Cost:
        names = "width", "depth", "heads", "mlp_width", "patch_size", "image_size", "remat", "dtype"
        return ViTBackbone(ViT(**{name: getattr(self.network, name) for name in names})).cost

    def get_preprocessor(self, default_method: ResizeMethod) -> Preprocessor:
        return super().get_preprocessor(cast(ResizeMethod, self.network.resize_method))

    def apply_network(self, variables: Variables, images: Array, **options: Any) -> Array:
        """Beside another backbone, it gets that one's pixels."""
        return super().apply_network(variables, resize_images(images, self.image_size), **options)

    def load_pretrained_variables(self) -> Variables:
        assert self.checkpoint
        params = self.checkpoint.load_variables("image")["params"]
        if (side := self.image_size // self.network.patch_size) != len(params["positions"]):
            params["positions"] = np.asarray(resample_positions(params["positions"], (side, side)))
        return {"params": params}
