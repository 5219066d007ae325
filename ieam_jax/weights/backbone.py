"""The interface of a backbone family: a network, its preprocessing and its cost."""

import abc
import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, UInt8

from ieam_jax import kernels
from ieam_jax.config.options import apply_options
from ieam_jax.config.requirements import Requirement, Uses
from ieam_jax.config.schema import Config, Fast
from ieam_jax.config.zero_shot_schema import Features
from ieam_jax.data.preprocessing import Preprocessor, ResizeMethod
from ieam_jax.errors import UserError, suggest_name
from ieam_jax.registry import Registry
from ieam_jax.runtime import devices
from ieam_jax.runtime.precision import get_compute_dtype

Variables = dict[str, dict[str, Any]]  # Flax's collections.
Normalization = tuple[tuple[float, ...], tuple[float, ...]]  # Mean and std of pixels in [0, 1].

IMAGENET_NORMALIZATION: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_IMAGE_SIZE = 224

# These change how a network runs, and not its function or its variables.
_RUNTIME_FIELDS = ("dtype", "remat", "kernel_settings", "axis_name", "parent", "name")
# Fingerprints and cache keys hold these only where they differ from these defaults.
_ADDED_SETTINGS = {"resize_filter": "bicubic", "flattens_map": False}


@dataclasses.dataclass(frozen=True)
class Readout:
    """What the pooled features hold. `ViT.__call__` explains `blocks` and `patches`.

    Attributes:
        zoom: whether a second pass, on the region that the first attended to, is averaged in. The
            images then have twice the backbone's size, so that the region has its detail.
    """

    blocks: int = 1
    patches: bool = False
    zoom: bool = False

    @classmethod
    def from_config(cls, features: Features) -> Self:
        return cls(features.blocks, features.patches, features.zoom)

    @property
    def part_count(self) -> int:
        return self.blocks + self.patches

    def to_dict(self) -> dict[str, int]:
        return {"blocks": self.blocks, "patches": self.patches} | (
            {"zoom": True} if self.zoom else {}  # Cache keys from before it stay valid.
        )

    def adjust_preprocessor(self, preprocessor: Preprocessor) -> Preprocessor:
        return dataclasses.replace(preprocessor, size=preprocessor.size * (1 + self.zoom))


DEFAULT_READOUT = Readout()


@dataclasses.dataclass(frozen=True)
class Cost:
    """Estimates for one image, from which batch sizes are chosen.

    Attributes:
        flops: of the forward pass.
        inference_bytes: the activations that are alive at once in inference.
        training_bytes: those kept for the backward pass. With 0, micro-batches have no limit.
        parameter_count: counts only with `training_bytes`.
        token_count: that of a ViT whose activations fill as much of a CPU's cache.
    """

    flops: int
    inference_bytes: int
    training_bytes: int = 0
    parameter_count: int = 0
    token_count: int = 197


@dataclasses.dataclass(frozen=True)
class Backbone[N: nn.Module](abc.ABC):
    """A family subclasses this, and gives at least `network_class` and `cost`.

    The network is called as `network(images, train=..., pooled=True)` on normalized images, and
    returns fp32 features, or without `pooled` a feature map. It has the fields `image_size` and
    `dtype`. Its fields `remat`, `axis_name` and `kernel_settings` are set too, if it has them.

    Attributes:
        frozen_block_count: the first blocks, which are not trained. Above 0, the network takes
            `start_block` and `stop_block` as a ViT does.
        decoding_version: the rules by which image files become pixels.
        resize_filter: that of the method "stretch".
        flattens_map: whether the features are the whole feature map, and not pooled.
    """

    network: N
    mean: tuple[float, ...] = IMAGENET_NORMALIZATION[0]
    std: tuple[float, ...] = IMAGENET_NORMALIZATION[1]
    frozen_block_count: int = 0
    decoding_version: int = 2
    resize_filter: str = dataclasses.field(default="bicubic", kw_only=True)
    flattens_map: bool = dataclasses.field(default=False, kw_only=True)

    network_class: ClassVar[type[nn.Module]]
    # The network's fields that models, fingerprints and cache keys hold. None is all of them.
    stored_fields: ClassVar[tuple[str, ...] | None] = None
    # Fields added later are held only where they differ from their defaults.
    added_fields: ClassVar[tuple[str, ...]] = ()
    resize_method: ClassVar[ResizeMethod | None] = None  # None takes the task's.
    operations: ClassVar[tuple[str, ...]] = ()  # Those of `kernels` that the network calls.
    takes_options: ClassVar[bool] = True  # Whether `create` reads `model.options`.
    example_names: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def matches(cls, name: str) -> bool:
        """Whether `model.backbone=name` means this family."""
        return name == BACKBONES.get_name(cls)

    @classmethod
    def create(cls, name: str, config: Config) -> Self:
        """The untrained backbone, before `configure`. It downloads nothing."""
        return cls(cast(N, apply_options(cls.network_class, "model", config.model.options)))

    @classmethod
    def from_checkpoint(cls, name: str) -> Self | None:
        """The backbone in a directory or Hub repository that is not timm's, if of this family."""
        return None

    @property
    @abc.abstractmethod
    def cost(self) -> Cost: ...

    @property
    def family(self) -> str:
        return BACKBONES.get_name(type(self))

    @property
    def image_size(self) -> int:
        return self.network.image_size

    @property
    def default_image_size(self) -> int:
        return self.image_size

    @property
    def min_image_size(self) -> int:
        return 1

    @property
    def dtype(self) -> DTypeLike:
        return self.network.dtype

    @property
    def kernel_dtype(self) -> DTypeLike:
        """The dtype to which inference may cast all "kernel" parameters in advance."""
        return jnp.float32

    @property
    def precision(self) -> str:
        if self.dtype == jnp.bfloat16:
            return "bf16"
        return "tf32" if self._kernel_settings.tf32 else "fp32"

    @property
    def has_batch_norm(self) -> bool:
        return "batch_stats" in self.get_variable_shapes()

    @property
    def attention_kind(self) -> Literal["global", "local"] | None:
        """Whether each "block_N" puts attention in "intermediates" as a ViT's or SASA's does."""
        return None

    @property
    def frozen_parameter_names(self) -> tuple[str, ...]:
        return ()

    def list_traits(self) -> list[Requirement]:
        return [Uses(operation) for operation in self.operations]

    def load_pretrained_variables(self) -> Variables | None:
        """None starts from random ones."""
        return None

    def init_variables(self, key: Array) -> Variables:
        image = jnp.zeros((1, self.image_size, self.image_size, 3))
        return cast(Variables, self.network.init(key, image, train=False))

    def get_variable_shapes(self) -> Variables:
        return jax.eval_shape(self.init_variables, jax.random.key(0))

    def get_preprocessor(self, default_method: ResizeMethod) -> Preprocessor:
        method = self.resize_method or default_method
        if (method, self.resize_filter) == ("stretch", "bilinear"):
            method = "stretch_bilinear"
        return Preprocessor(method, self.image_size, self.decoding_version)

    def normalise(self, images: UInt8[Array, "*image 3"]) -> Float[Array, "*image 3"]:
        return (images / 255 - jnp.array(self.mean)) / jnp.array(self.std)

    def compute_features(
        self,
        variables: Variables,
        images: UInt8[Array, "batch size size 3"],
        readout: Readout = DEFAULT_READOUT,
    ) -> Float[Array, "batch features"]:
        if self.flattens_map:
            return self.compute_feature_map(variables, images).reshape(len(images), -1)
        options = {} if readout == DEFAULT_READOUT else readout.to_dict()
        return self.apply_network(variables, images, **options)

    def compute_feature_map(
        self, variables: Variables, images: UInt8[Array, "batch size size 3"]
    ) -> Float[Array, "batch rows columns channels"]:
        return self.apply_network(variables, images, pooled=False)

    def count_map_channels(self) -> int | None:
        """The feature map's, if the features are all of it."""
        image = jnp.zeros((1, self.image_size, self.image_size, 3), jnp.uint8)
        features, feature_map = (
            jax.eval_shape(function, self.get_variable_shapes(), image)
            for function in (self.compute_features, self.compute_feature_map)
        )
        return feature_map.shape[-1] if features.size == feature_map.size else None

    def apply_network(self, variables: Variables, images: Array, **options: Any) -> Array:
        outputs = self.network.apply(variables, self.normalise(images), train=False, **options)
        return cast(Array, outputs)

    def check_readout(self, readout: Readout) -> None:
        if readout != DEFAULT_READOUT:
            raise UserError(
                "This backbone needs features.blocks=1, features.patches=False and "
                "features.zoom=False."
            )

    def configure(self, config: Config) -> Self:
        """The backbone at the config's size and precision, for a batch on all devices."""
        implementations = tuple(config.kernels.model_dump().items())
        for operation, name in implementations:
            kernels.check_implementation(operation, name)
        if config.train.remat and not self.has_field("remat"):
            raise UserError(f"{config.model.backbone} does not support train.remat. Leave it out.")
        backbone = self.with_image_size(config.model.image_size or self.default_image_size)
        backbone = dataclasses.replace(
            backbone,
            decoding_version=config.data.reader_version,
            resize_filter=config.resize_filter,
            flattens_map=config.uses_feature_maps,
        )
        backbone = backbone.with_optional_fields(
            kernel_settings=kernels.Settings(implementations),
            remat=config.train.remat,
            axis_name=devices.AXIS,
        ).with_precision(config.train.precision)
        return backbone.with_fast_options(config.fast) if config.fast.on else backbone

    def with_fast_options(self, fast: Fast) -> Self:
        raise UserError("The fast options are for ViTs. Leave out fast.on.")

    def with_image_size(self, image_size: int) -> Self:
        if image_size < self.min_image_size:
            raise UserError(
                f"model.image_size is {image_size}, and this backbone needs at least "
                f"{self.min_image_size}."
            )
        return self.with_fields(image_size=image_size)

    def with_precision(self, precision: str) -> Self:
        settings = dataclasses.replace(self._kernel_settings, tf32=precision == "tf32")
        backbone = self.with_optional_fields(kernel_settings=settings)
        return backbone.with_fields(dtype=get_compute_dtype(precision))

    def with_fields(self, **fields: Any) -> Self:
        return dataclasses.replace(self, network=self.network.clone(**fields))

    def has_field(self, name: str) -> bool:
        return name in self.network.__dataclass_fields__

    def to_dict(self) -> dict[str, Any]:
        fields = self.network.__dataclass_fields__
        names = [*(self.stored_fields or (x for x in fields if x not in _RUNTIME_FIELDS))]
        names += [x for x in self.added_fields if getattr(self.network, x) != fields[x].default]
        network = {name: getattr(self.network, name) for name in names}
        stored = {"family": self.family, "network": network, "mean": self.mean, "std": self.std}
        changed = (x for x, default in _ADDED_SETTINGS.items() if getattr(self, x) != default)
        return stored | {name: getattr(self, name) for name in changed}

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> "Backbone":
        family = BACKBONES.get(stored["family"])
        fields = {x: tuple(y) if isinstance(y, list) else y for x, y in stored["network"].items()}
        arguments = family.network_class(**fields), tuple(stored["mean"]), tuple(stored["std"])
        return family(*arguments, **{x: stored[x] for x in stored.keys() & _ADDED_SETTINGS})

    def with_optional_fields(self, **fields: object) -> Self:
        return self.with_fields(**{name: x for name, x in fields.items() if self.has_field(name)})

    @property
    def _kernel_settings(self) -> kernels.Settings:
        return getattr(self.network, "kernel_settings", None) or kernels.Settings()


BACKBONES = Registry[type[Backbone]]("backbone family", "ieam_jax.weights.families")


def find_family(name: str) -> type[Backbone]:
    families = BACKBONES.get_all()
    for family in families.values():
        if family.matches(name):
            return family
    examples = {x: family.example_names or (x,) for x, family in families.items()}
    raise UserError(
        f"model.backbone: '{name}' is in none of the supported families, whose names look like "
        f"{', '.join(names[0] for names in examples.values())}."
        + suggest_name(name, itertools.chain(*examples.values()))
    )


def select_backbone_variables(variables: Variables) -> Variables:
    """The backbone's own variables, from those of a model that holds it."""
    return {collection: parts["backbone"] for collection, parts in variables.items() if parts}


def nest_backbone_variables(variables: Variables) -> Variables:
    return {collection: {"backbone": values} for collection, values in variables.items()}
