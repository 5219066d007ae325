"""The IEAM-ZSL model: a backbone with an attribute head and a rotation head."""

import flax.linen as nn
from jax import Array
from jaxtyping import Float

from ieam_jax.config.zero_shot_schema import ANGLES
from ieam_jax.models.initializers import torch_uniform


class ZeroShotModel(nn.Module):
    """Maps normalized images to predicted attributes and to logits for the four angles."""

    backbone: nn.Module
    attributes: int
    head_bias: bool = True
    zero_attribute_head: bool = False

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "batch ..."], *, train: bool, start_block: int = 0
    ) -> tuple[Float[Array, "batch attributes"], Float[Array, "batch 4"]]:
        """With `start_block`, `inputs` are the tokens that enter that block of a ViT."""
        options = {"start_block": start_block} if start_block else {}
        features = self.backbone(inputs, train=train, **options)

        def apply_head(name: str, size: int, *, zero: bool) -> Array:
            init = nn.initializers.zeros if zero else torch_uniform(features.shape[-1])
            return nn.Dense(
                size,
                self.head_bias,
                kernel_init=init,
                bias_init=init,
                precision="highest",
                name=name,
            )(features)

        return (
            apply_head("attribute_head", self.attributes, zero=self.zero_attribute_head),
            apply_head("rotation_head", ANGLES, zero=False),
        )
