"""ResNet-12. It is always trained from scratch."""

import itertools

from ieam_jax.models.resnet12 import WIDTHS, ResNet12
from ieam_jax.weights.backbone import BACKBONES, Backbone, Cost


@BACKBONES.register("resnet12")
class ResNet12Backbone(Backbone[ResNet12]):
    network_class = ResNet12
    operations = ("convolution", "pooling")
    min_image_size = 2 ** len(WIDTHS)
    has_batch_norm = True

    @property
    def cost(self) -> Cost:
        flops = sum(
            2 * (self.image_size >> stage) ** 2 * outputs * (10 * inputs + 18 * outputs)
            for stage, (inputs, outputs) in enumerate(itertools.pairwise((3, *WIDTHS)))
        )
        return Cost(flops, inference_bytes=4096 * self.image_size**2)
