"""The fields of both tasks. A default is the zero-shot `paper` recipe's; `recipes` has the rest."""

import dataclasses
import functools
from typing import Any, Literal, Self

import pydantic

from ieam_jax.config.fields import FieldSpec, Role, Section, flatten, iterate_fields, setting
from ieam_jax.config.requirements import Differs, Equals, Trait, Uses
from ieam_jax.errors import UserError

MAX_IMAGE_SIZE = 2048
MAX_SEED = 2**31 - 1
ZERO_SHOT, FEW_SHOT = "zero_shot", "few_shot"
TRAINING = (Trait.TRAINING,)
_NAMES = (Trait.NAMES,)
_COSINE = (Equals("optimizer.schedule", "cosine"),)

Options = dict[str, Any]


def transductive_setting() -> Any:
    description = "[Adapt](predict.md#adapting-to-a-batch) to the unlabelled test images"
    return setting(False, description, evaluable_in=(ZERO_SHOT, FEW_SHOT))


def options_for(component: str) -> Any:
    return setting({}, f"Settings of a {component} that has no fields here, as `options.NAME`")


class Data(Section):
    name: str = setting("cub", "[A benchmark](data.md), `demo`, `custom` or a registered name")
    source: str = setting(
        "",
        "A directory, an archive or [a manifest](own-data.md#images). Empty downloads a benchmark",
        role=Role.PATH,
        evaluable_in=(ZERO_SHOT,),
    )
    class_depth: int | None = setting(
        None,
        "How many directory levels form a [class name](own-data.md#images). None is 1",
        gt=0,
        requires=[Equals("data.name", "custom")],
    )
    class_names: str = setting(
        "",
        "[Classes in words](class-names.md#with-examples-or-attributes): descriptions of the "
        "data's classes, and further classes. It implies `names.from_labels`",
        role=Role.PATH,
    )
    reader_version: Literal[1, 2] = setting(
        2,
        "The rules for reading images, tables and checkpoint files. Runs of release 0.1 keep 1, "
        "which knows no split directories or ICC profiles",
    )
    split_version: Literal[1, 2] = setting(
        2,
        "The rules for splitting your own data. Runs from before cross-validation keep 1, which "
        "ignores near-duplicates, follows the classes' names and chooses γ on one split",
        requires=[Equals("data.name", "custom")],
    )
    options: Options = options_for("data set")


class Model(Section):
    backbone: str = setting(
        "vit_large_patch16_224.augreg_in21k_ft_in1k", "A [backbone's](backbones.md) name or path"
    )
    pretrained: bool = setting(True, "False starts a ViT or a ResNet from random weights")
    image_size: int | None = setting(
        224,
        "The network's input. None is 84 for the Conv and AttnConv networks, and otherwise 224",
        ge=1,
        le=MAX_IMAGE_SIZE,
    )
    lora_rank: int | None = setting(
        None,
        "Train only [LoRA adapters](training.md#lora) of this rank in a transformer",
        gt=0,
        le=1024,
        requires=[*TRAINING, Uses("attention")],
    )
    options: Options = options_for("backbone")


class Names(Section):
    from_labels: bool = setting(False, "Also compare images with their classes' names")
    model: str = setting(
        "", "[A CLIP or SigLIP model](class-names.md#models). Empty is SigLIP", requires=_NAMES
    )
    prompts: str = setting(
        "", "Texts with `{}` for the class, separated by vertical bars", requires=_NAMES
    )


class ParameterGroup(Section):
    rate: float = setting(1e-4, "The learning rate", ge=0)
    l2: float = setting(0.0, "The L2 penalty, which is added to the gradient", ge=0)


class Optimizer(Section):
    backbone: ParameterGroup
    kind: Literal["adam", "adamw", "sgd"] = setting("adam", "[The optimizer](training.md)")
    weight_decay: float = setting(
        0.0,
        "For `adamw`, the decoupled decay of all matrices. For `sgd`, an L2 penalty on everything",
        ge=0,
        requires=[Differs("optimizer.kind", "adam")],
    )
    momentum: float = setting(
        0.9, "Nesterov's momentum", ge=0, lt=1, requires=[Equals("optimizer.kind", "sgd")]
    )
    clip_norm: float | None = setting(None, "The maximum norm of all gradients together", gt=0)
    layer_decay: float = setting(
        1.0,
        "Each transformer block has this times the next one's learning rate",
        gt=0,
        le=1,
        requires=[Uses("attention")],
    )
    schedule: Literal["constant", "cosine", "step"] = setting(
        "constant", "`cosine` falls to 1% at the horizon. `step` repeats the decay below"
    )
    warmup_steps: int = setting(0, "The rates rise linearly over this many steps", ge=0)
    horizon_epochs: int | None = setting(
        None, "The cosine's length. None is the run's first length", gt=0, requires=_COSINE
    )
    horizon_steps: int | None = setting(None, "Caps that length", gt=0, requires=_COSINE)
    decay_epoch: int | None = setting(None, "All learning rates decay after this epoch", gt=0)
    decay_factor: float = setting(
        0.1, "The factor of that decay", ge=0, requires=[Differs("optimizer.decay_epoch", None)]
    )

    @pydantic.model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "step" and self.decay_epoch is None:
            raise UserError("optimizer.schedule=step needs its period, as optimizer.decay_epoch.")
        return self


class Select(Section):
    length: bool = setting(
        True, "Choose the number of epochs on validation classes", requires=TRAINING
    )


class Train(Section):
    epochs: int = setting(
        50, "The maximum length of a stage", ge=0, role=Role.LENGTH, requires=[Trait.TRAINABLE]
    )
    steps: int | None = setting(None, "Caps every stage", gt=0, role=Role.LENGTH, requires=TRAINING)
    batch_size: int = setting(
        64,
        "Images per step on all devices together, rotated copies included. A multiple of the "
        "device count, times 8 with rotation",
        gt=0,
        requires=[*TRAINING, Trait.BATCHES],
    )
    micro_batch: int | None = setting(
        None,
        "Images that a device takes through the network at once; gradients are accumulated. None "
        "takes what is estimated to fit in an accelerator's memory, or in a CPU's cache. Batch "
        "norm and episodes refuse it",
        gt=0,
        role=Role.EXECUTION,
        requires=TRAINING,
    )
    precision: Literal["auto", "bf16", "tf32", "fp32"] = setting(
        "auto",
        "`auto` is bf16 on TPUs, NVIDIA GPUs from Ampere on and CPUs with AVX-512 BF16. `tf32` is "
        "fp32 with faster matmuls: TF32 on a GPU, three bf16 passes on a TPU, and no change on a "
        "CPU. Parameters are always fp32",
        evaluable_in=(ZERO_SHOT,),
    )
    strategy: Literal["pmap", "shard_map", "fsdp"] = setting(
        "pmap",
        "All compute the same step. `fsdp` [shards the state](scaling.md#sharded-state)",
        role=Role.EXECUTION,
        evaluable_in=(ZERO_SHOT, FEW_SHOT),
    )
    remat: bool = setting(
        False,
        "Recompute each block of a ViT or a ResNet in the backward pass, to save memory",
        role=Role.EXECUTION,
        requires=TRAINING,
    )
    profile: bool = setting(
        False,
        "Trace three dispatches of each stage into `profile/`, for XProf or Perfetto",
        role=Role.EXECUTION,
        requires=TRAINING,
    )
    checkpoint_minutes: float = setting(
        10.0, "The interval between checkpoints", ge=0, role=Role.EXECUTION, requires=TRAINING
    )
    checkpoint_count: int | None = setting(
        None,
        "Write only this many checkpoints per stage, evenly spaced, for storage such as Google "
        "Drive that counts deleted files",
        gt=0,
        role=Role.EXECUTION,
        requires=TRAINING,
    )


class Fast(Section):
    on: bool = setting(
        False, "Use [layer freezing and token pruning](performance.md#fast-options) in a ViT"
    )
    frozen_blocks: float = setting(
        0.5,
        "The fraction of the blocks, rounded down, that is not trained",
        ge=0,
        lt=1,
        requires=[Equals("fast.on", True), *TRAINING],
    )
    kept_patches: float = setting(
        0.55,
        "The fraction of the patches that goes past the first third of the blocks",
        gt=0,
        le=1,
        requires=[Equals("fast.on", True)],
    )
    fp8: bool = setting(
        False,
        "The blocks' dense layers take fp8 operands. Devices below compute capability 8.9 emulate "
        "that, which is slower",
        requires=[Equals("fast.on", True)],
    )


def _implementation_of(operation: str) -> Any:
    description = "An [implementation's name](kernels.md), instead of the automatic choice"
    return setting("auto", description, role=Role.EXECUTION, requires=[Uses(operation)])


class Kernels(Section):
    attention: str = _implementation_of("attention")
    convolution: str = _implementation_of("convolution")
    dense: str = _implementation_of("dense")
    local_attention: str = _implementation_of("local_attention")
    mlp: str = _implementation_of("mlp")
    normalization: str = _implementation_of("normalization")
    pooling: str = _implementation_of("pooling")


@dataclasses.dataclass(frozen=True)
class Provenance:
    """Where a config's values came from.

    Attributes:
        defaults_version: the version of the defaults that it was built on.
        explicit: the fields that the user set, unlike a recipe or a shipped config.
        deferred: the fields that the recipe leaves to the backbone's family.
        exempt: the fields that a new run may ignore, since a whole sweep shares them.
    """

    defaults_version: int
    explicit: frozenset[str] = frozenset()
    deferred: frozenset[str] = frozenset()
    exempt: frozenset[str] = frozenset()


class Config(Section):
    """A validated, immutable config. Users write a ConfigDict, which `validate_config` converts."""

    task: str = setting(ZERO_SHOT, "Set by the config")
    recipe: str = setting("paper", "Set by the text after the config's colon")
    seed: int = setting(
        0,
        "Decides the initial weights, the order of images and the augmentation",
        ge=0,
        le=MAX_SEED,
        requires=[Trait.RANDOMNESS],
    )
    data: Data
    model: Model
    names: Names
    optimizer: Optimizer
    select: Select
    train: Train
    fast: Fast
    kernels: Kernels
    provenance: Provenance = pydantic.Field(exclude=True)

    @classmethod
    @functools.cache
    def get_fields(cls) -> dict[str, FieldSpec]:
        return {spec.name: spec for spec in iterate_fields(cls)}

    @classmethod
    def get_field(cls, name: str) -> FieldSpec | None:
        """An option has the declaration of its `options` field."""
        section, separator, _ = name.partition(".options.")
        return cls.get_fields().get(f"{section}.options" if separator else name)

    @classmethod
    def list_fields(cls, *roles: Role) -> list[str]:
        return [name for name, spec in cls.get_fields().items() if spec.usage.role in roles]

    def is_evaluable(self, name: str) -> bool:
        spec = self.get_field(name)
        return spec is not None and self.task in spec.usage.evaluable_in

    def flatten(self) -> dict[str, Any]:
        return flatten(self.model_dump())

    @property
    def length_limit(self) -> dict[str, int | None]:
        return {"epochs": self.train.epochs, "steps": self.train.steps}

    @property
    def uses_images(self) -> bool:
        return True

    @property
    def uses_feature_maps(self) -> bool:
        """Whether an image's features are the backbone's whole map."""
        return False

    @property
    def resize_filter(self) -> str:
        return "bicubic"

    @property
    def uses_names(self) -> bool:
        return self.names.from_labels or bool(self.data.class_names)

    @property
    def is_transductive(self) -> bool:
        return False
