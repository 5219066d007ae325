"""The fields of zero-shot configs."""

import re
from typing import Literal, Self

import pydantic

from ieam_jax.config import schema
from ieam_jax.config.fields import Role, Section, setting
from ieam_jax.config.requirements import Differs, Equals, Trait
from ieam_jax.config.schema import TRAINING, ZERO_SHOT, Options, ParameterGroup, options_for
from ieam_jax.errors import UserError

ANGLES = 4
ROTATION_SOURCES = ("pascal", "seen", "unseen", "folder")

_ROTATION = (*TRAINING, Differs("rotation.sources", "none"))
_GAUSSIAN = (Equals("head.kind", "gaussian"),)


class Data(schema.Data):
    splits: str = setting(
        "",
        "xlsa17, as a directory or an archive. Empty downloads it",
        role=Role.PATH,
        evaluable_in=(ZERO_SHOT,),
    )
    attributes: str = setting(
        "",
        "[An attribute table](attribute-tables.md). It replaces a benchmark's own attributes",
        role=Role.PATH,
        evaluable_in=(ZERO_SHOT,),
    )
    flip: bool = setting(True, "Flip training images horizontally at random", requires=TRAINING)
    balanced: bool = setting(False, "Sample every class equally often", requires=TRAINING)
    replacement: bool = setting(
        False,
        "Draw each class and image independently, and not in shuffled rounds",
        requires=[*TRAINING, Equals("data.balanced", True)],
    )
    resize_filter: Literal["bicubic", "bilinear"] = setting("bicubic", "How images are stretched")


class Augment(Section):
    crop_area: float = setting(
        1.0, "The minimum fraction of a labelled image that a random crop covers", gt=0, le=1
    )
    jitter: float = setting(
        0.0, "Its brightness, contrast and saturation factors lie within this of 1", ge=0, lt=1
    )

    @property
    def is_on(self) -> bool:
        return self.crop_area < 1 or self.jitter > 0


class Model(schema.Model):
    head_bias: bool = setting(True, "Whether the two heads have a bias", requires=TRAINING)
    zero_attribute_head: bool = setting(
        True, "Initialize the attribute head with zeros", requires=TRAINING
    )
    attribute_scaling: Literal["centred", "unit_norm"] = setting(
        "centred", "How class attributes become targets", requires=TRAINING
    )


class Loss(Section):
    kind: str = setting(
        "squared_error", "The class loss: `squared_error`, `cross_entropy` or a registered name"
    )
    weight: float = setting(1.0, "λ₂, the class loss's weight", gt=0)
    options: Options = options_for("loss")


class Rotation(Section):
    sources: str = setting(
        "seen", "[The images to rotate](zero-shot.md#what-is-rotated), or `none`", requires=TRAINING
    )
    pascal: str = setting(
        "", "VOC2012, as a directory or an archive. Empty downloads it", role=Role.PATH
    )
    folder: str = setting(
        "", "Your own unlabelled images, as a directory or an archive", role=Role.PATH
    )
    weight: float = setting(1.0, "λ₁, the rotation loss's weight", ge=0, requires=_ROTATION)
    all_angles: bool = setting(
        True, "Show each image at all four angles. False draws one per image", requires=_ROTATION
    )

    @property
    def angle_count(self) -> int:
        return ANGLES if self.all_angles else 1

    @property
    def source_names(self) -> list[str]:
        return split_rotation_sources(self.sources)

    @pydantic.field_validator("sources")
    @classmethod
    def _normalize_sources(cls, sources: str) -> str:
        """One spelling, so that equal sets give equal configs."""
        names = split_rotation_sources(sources)
        if not set(names) <= set(ROTATION_SOURCES):
            raise UserError(
                f"rotation.sources must be none, or any of {', '.join(ROTATION_SOURCES)} joined "
                f"by +, not {sources!r}."
            )
        return "+".join(name for name in ROTATION_SOURCES if name in names) or "none"

    @pydantic.model_validator(mode="after")
    def _check_paths(self) -> Self:
        if "folder" in self.source_names and not self.folder:
            raise UserError("rotation.sources has folder. Give its path as rotation.folder.")
        for name, path in ("pascal", self.pascal), ("folder", self.folder):
            if path and name not in self.source_names:
                raise UserError(
                    f"rotation.{name} is set but not used. Add {name} to rotation.sources."
                )
        return self


def split_rotation_sources(sources: str) -> list[str]:
    names = re.findall(r"[^+,\s]+", sources.lower())
    return [] if names == ["none"] else names or [""]


class Optimizer(schema.Optimizer):
    attribute_head: ParameterGroup
    rotation_head: ParameterGroup = setting(..., "", requires=_ROTATION[1:])


def _gaussian_setting(default: float | None, description: str, **bounds: float) -> float | None:
    description = f"{description}. None leaves it to validation"
    return setting(default, description, requires=_GAUSSIAN, **bounds)  # type: ignore[arg-type]


class Head(Section):
    kind: str = setting(
        "attributes",
        "`attributes`, [`gaussian`](frozen.md#the-gaussian-head), [`eszsl`, `sae`, "
        "`ale`](frozen.md#baselines) or a registered name",
    )
    sharpness: float | None = _gaussian_setting(None, "The kernel's sharpness", gt=0)
    ridge: float | None = _gaussian_setting(None, "The regression's penalty", gt=0)
    shrinkage: float | None = _gaussian_setting(None, "The covariance's shrinkage", gt=0)
    evenness: float | None = _gaussian_setting(0.0, "Corrects for the means' norms", ge=0, lt=1)
    crowding: float | None = _gaussian_setting(0.0, "Corrects for nearby seen means", ge=0, lt=1)
    prior_classes: float = setting(
        0.0,
        "With about this many seen classes or fewer, the head is [regularized "
        "more](frozen.md#few-classes). `custom` has 25",
        requires=_GAUSSIAN,
        ge=0,
    )
    transductive: bool = schema.transductive_setting()
    options: Options = options_for("head")


class Features(Section):
    source: Literal["backbone", "xlsa17"] = setting(
        "backbone", "`xlsa17` takes a benchmark's from res101.mat, and needs no images"
    )
    blocks: int = setting(1, "How many of a ViT's last blocks give their class token", gt=0)
    patches: bool = setting(
        False,
        "Append the mean of the patch tokens that enter a ViT's last block, weighted by the class "
        "token's attention",
    )
    zoom: bool = setting(
        False, "Average in a second pass on [the region that a ViT attends to](frozen.md#zoom)"
    )


class Score(Section):
    kind: Literal["cosine", "softmax"] = setting(
        "cosine", "How predicted attributes score a class", requires=TRAINING
    )
    gamma: float | None = setting(
        None, "γ for that kind of score. None chooses it on validation classes"
    )


class Select(schema.Select):
    holdout: float = setting(
        0.2,
        "The fraction of each training class that the select stage validates on",
        gt=0,
        lt=1,
        requires=[Trait.VALIDATION],
    )


class ZeroShotConfig(schema.Config):
    data: Data
    model: Model
    optimizer: Optimizer = setting(..., "", requires=TRAINING)
    select: Select
    augment: Augment = setting(..., "", requires=TRAINING)
    loss: Loss = setting(..., "", requires=TRAINING)
    rotation: Rotation
    head: Head
    features: Features = setting(..., "", requires=[Trait.FEATURE_HEAD])
    score: Score

    @property
    def uses_images(self) -> bool:
        return self.features.source == "backbone"

    @property
    def resize_filter(self) -> str:
        return self.data.resize_filter

    @property
    def is_transductive(self) -> bool:
        return self.head.transductive or "unseen" in self.rotation.source_names

    @pydantic.model_validator(mode="after")
    def _check_data(self) -> Self:
        if not self.uses_images and (self.uses_names or self.data.source):
            raise UserError(
                "features.source=xlsa17 reads no images. Leave out data.source and names."
            )
        if self.data.name == "custom" and self.data.splits:
            raise UserError("data.splits is for benchmarks. Put your own splits in data.source.")
        if self.data.name == "custom" and "unseen" in self.rotation.source_names:
            raise UserError(
                "Your unseen classes have no images to rotate. Give unlabelled ones as "
                "rotation.folder."
            )
        return self
