"""The few-shot paper's networks. They are always trained from scratch."""

from typing import Literal, Self

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.config.requirements import Requirement, Trait, Uses
from ieam_jax.config.schema import Config
from ieam_jax.errors import UserError
from ieam_jax.models.convnet import POOLED_BLOCKS, WIDTH, ConvNet
from ieam_jax.weights.backbone import BACKBONES, Backbone, Cost


@BACKBONES.register("convnet")
class ConvNetBackbone(Backbone[ConvNet]):
    network_class = ConvNet
    stored_fields = (
        *("depth", "attention", "kernel_size", "similarity", "heads", "priority_init"),
        *("pooling", "lp_power", "dropout", "dropout_at", "image_size"),
    )
    example_names = ("attnconv6", "attnconv4", "conv4", "conv6")
    takes_options = False
    min_image_size = 2**POOLED_BLOCKS
    has_batch_norm = True

    @classmethod
    def matches(cls, name: str) -> bool:
        return name in cls.example_names

    @classmethod
    def create(cls, name: str, config: Config) -> Self:
        if not isinstance(config, FewShotConfig):
            raise UserError(f"{name} is a few-shot backbone. Use it with --config cub_fewshot.")
        return cls(ConvNet(int(name[-1]), name.startswith("attn"), **config.network.model_dump()))

    @property
    def attention_kind(self) -> Literal["local"] | None:
        return "local" if self.network.attention else None

    def list_traits(self) -> list[Requirement]:
        layer = "local_attention" if self.network.attention else "convolution"
        return [Trait.NETWORK_FIELDS, Uses(layer), Uses("pooling")]

    @property
    def cost(self) -> Cost:
        network, flops = self.network, 0
        window_size = network.kernel_size**2
        for index in range(network.depth):
            pixel_count = (self.image_size >> min(index, POOLED_BLOCKS)) ** 2
            inputs = WIDTH if index else 3
            # An attention weight costs about 20 FLOPs.
            per_output = (
                6 * inputs + 20 * window_size if network.attention else 2 * window_size * inputs
            )
            flops += pixel_count * WIDTH * per_output
        # On a CPU the layers take one image at a time, so any batch stays in cache.
        return Cost(flops, inference_bytes=4096 * self.image_size**2, token_count=1)
