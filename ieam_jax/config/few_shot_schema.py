"""The fields of few-shot configs."""

from typing import Literal, Self

import pydantic

from ieam_jax.config import schema
from ieam_jax.config.fields import Role, Section, setting
from ieam_jax.config.requirements import Differs, Equals, Trait, Uses
from ieam_jax.config.schema import FEW_SHOT, TRAINING, Options, ParameterGroup, options_for
from ieam_jax.errors import UserError

MAX_EPISODES = 1_000_000

_SASA = (Uses("local_attention"),)
_EPISODES = (Trait.EPISODES,)
_SELECTION = (*TRAINING, Equals("select.length", True))
_BASELINE = (Equals("head.kind", "baseline++"),)


class Data(schema.Data):
    test_name: str = setting("", "Test on this other data set's novel classes")
    test_source: str = setting(
        "", "Its `data.source`", role=Role.PATH, requires=[Differs("data.test_name", "")]
    )


class Augment(Section):
    crop_area: float = setting(
        0.08, "The minimum fraction of an image that a random crop covers", gt=0, le=1
    )
    jitter: float = setting(
        0.4, "Brightness, contrast and saturation factors lie within this of 1", ge=0, lt=1
    )
    flip: bool = setting(True, "Flip training images horizontally at random")
    longest_side: int = setting(
        512,
        "Larger training images are downscaled to this before they are cropped",
        ge=1,
        le=schema.MAX_IMAGE_SIZE,
    )


class Network(Section):
    kernel_size: Literal[1, 3, 5, 7, 9, 11, 13, 15] = setting(3, "The side of a layer's window")
    similarity: Literal["matmul", "scalar", "additive", "priority"] = setting(
        "additive", "[SASA's logit](few-shot.md#the-sasa-layer)", requires=_SASA
    )
    heads: Literal[1, 2, 4, 8, 16, 32] = setting(
        8, "The number of attention heads", requires=[Equals("network.similarity", "matmul")]
    )
    priority_init: Literal["default", "kaiming"] = setting(
        "default",
        "The priority projection's initializer. `default` is PyTorch's for a convolution",
        requires=[Equals("network.similarity", "priority")],
    )
    pooling: Literal["max", "lp"] = setting("max", "The pooling of the first four blocks")
    lp_power: int = setting(
        2, "The power of LP pooling", ge=1, le=8, requires=[Equals("network.pooling", "lp")]
    )
    dropout: float = setting(0.3, "The dropout rate", ge=0, lt=1, requires=TRAINING)
    dropout_at: Literal["end", "blocks"] = setting(
        "end",
        "Dropout follows the last block, or every block",
        requires=[*TRAINING, Differs("network.dropout", 0)],
    )
    fused: bool = setting(
        False, "The same as `kernels.local_attention=pallas`", role=Role.EXECUTION, requires=_SASA
    )


class Loss(Section):
    kind: str = setting(
        "baseline++", "`baseline++`, the episodic `prototypical` and `frn`, or a registered name"
    )
    class_count: int | None = setting(
        None,
        "The classifier's outputs, if more than the base classes",
        gt=0,
        le=100_000,
        requires=[Trait.BATCHES],
    )
    ways: int = setting(
        5,
        "The classes of a training episode, whose images must split evenly over the devices",
        ge=2,
        requires=_EPISODES,
    )
    shots: int = setting(5, "Its support images per class", gt=0, requires=_EPISODES)
    queries: int = setting(15, "Its queries per class", gt=0, requires=_EPISODES)
    options: Options = options_for("loss")


class Optimizer(schema.Optimizer):
    classifier: ParameterGroup = setting(..., "", requires=[Differs("loss.kind", "prototypical")])


class Head(Section):
    kind: str = setting(
        "baseline++",
        "[`baseline++`, `prototypes`, `cosine`, `whitened`, `logistic`, `frn`, "
        "`alpha_tim`](few-shot.md#heads) or a registered name. Validation and `predict` use it too",
    )
    epochs: int = setting(100, "The head's epochs", gt=0, requires=_BASELINE)
    smoothing: float = setting(0.1, "Its label smoothing", ge=0, lt=1, requires=_BASELINE)
    logistic_l2: float = setting(
        1.0,
        "The penalty's weight beside the summed loss",
        ge=1e-4,
        le=10_000,
        requires=[Equals("head.kind", "logistic")],
    )
    transductive: bool = schema.transductive_setting()
    options: Options = options_for("head")

    @property
    def is_transductive(self) -> bool:
        return self.transductive or self.kind == "alpha_tim"


class Select(schema.Select):
    shots: int = setting(
        5,
        "The shots of a validation episode. Its ways and queries are the test's",
        gt=0,
        requires=_SELECTION,
    )
    episodes: int = setting(
        200, "The number of validation episodes", ge=1, le=MAX_EPISODES, requires=_SELECTION
    )


class Test(Section):
    ways: int = setting(5, "The classes of a test episode", ge=2)
    shots: tuple[pydantic.PositiveInt, ...] = setting(
        (1, 5), "Each shot count gives one result", min_length=1
    )
    queries: int = setting(15, "The queries per class", gt=0)
    concentration: float | None = setting(
        None, "Share an episode's queries among its classes by this Dirichlet, such as 2", gt=0
    )
    episodes: int = setting(600, "The number of test episodes", ge=1, le=MAX_EPISODES)
    seed: int = setting(0, "Decides the test episodes", ge=0, le=schema.MAX_SEED)


class FewShotConfig(schema.Config):
    data: Data
    optimizer: Optimizer = setting(..., "", requires=TRAINING)
    select: Select
    augment: Augment = setting(..., "", requires=TRAINING)
    network: Network = setting(..., "", requires=[Trait.NETWORK_FIELDS])
    loss: Loss = setting(..., "", requires=TRAINING)
    head: Head = setting(..., "", evaluable_in=(FEW_SHOT,))
    test: Test = setting(..., "", evaluable_in=(FEW_SHOT,))

    @property
    def is_transductive(self) -> bool:
        return self.head.is_transductive

    @property
    def uses_feature_maps(self) -> bool:
        return "frn" in (self.loss.kind, self.head.kind)

    @pydantic.model_validator(mode="after")
    def _check_fused(self) -> Self:
        if self.network.fused and self.network.similarity == "matmul":
            raise UserError("network.fused needs a similarity per channel, unlike matmul.")
        if self.network.fused and self.kernels.local_attention not in ("auto", "pallas"):
            raise UserError(
                "network.fused means kernels.local_attention=pallas. Leave out one of them."
            )
        return self
