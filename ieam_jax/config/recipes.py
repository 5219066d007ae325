"""Each recipe's values, where they differ from the schema's defaults.

To change a default here or in a shipped config, record the change in `history`.
"""

from typing import Any

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.config.schema import FEW_SHOT, ZERO_SHOT, Config
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.errors import UserError

DINOV2 = "vit_small_patch14_dinov2.lvd142m"
SCHEMAS: dict[str, type[Config]] = {ZERO_SHOT: ZeroShotConfig, FEW_SHOT: FewShotConfig}

# The authors' code has these for each of its two architectures. Other families take the ViT's.
RELEASED_BY_FAMILY: dict[str, dict[str, float]] = {
    "train.batch_size": {"vit": 32, "resnet": 64},
    "optimizer.backbone.rate": {"vit": 1e-5, "resnet": 1e-4},
    "optimizer.backbone.l2": {"vit": 1e-4, "resnet": 1e-5},
    "optimizer.attribute_head.rate": {"vit": 1e-3, "resnet": 1e-2},
    "optimizer.rotation_head.rate": {"vit": 1e-3, "resnet": 1e-4},
}
_RELEASED = dict.fromkeys(RELEASED_BY_FAMILY) | {
    "data.balanced": True,
    "data.replacement": True,
    "data.resize_filter": "bilinear",
    "rotation.all_angles": False,
    "model.head_bias": False,
    "model.zero_attribute_head": False,
    "model.attribute_scaling": "unit_norm",
    "loss.kind": "cross_entropy",
    "optimizer.attribute_head.l2": 1e-5,
    "optimizer.rotation_head.l2": 1e-5,
    "optimizer.decay_epoch": 10,
    "score.kind": "softmax",
    "select.length": False,
}
_FROZEN = {
    "model.backbone": DINOV2,
    "head.kind": "gaussian",
    "rotation.sources": "none",
    "train.epochs": 0,
}
_BEST = _FROZEN | {
    "features.blocks": 2,
    "features.patches": True,
    "features.zoom": True,
    "head.evenness": None,
    "head.crowding": None,
}
_FEW_SHOT_PAPER = {
    "model.backbone": "attnconv6",
    "model.image_size": None,
    "optimizer.backbone.rate": 1e-3,
    "optimizer.classifier.rate": 1e-3,
    "train.epochs": 400,
    "train.batch_size": 16,
    "train.precision": "fp32",
}
_FEW_SHOT_FROZEN = _FEW_SHOT_PAPER | {
    "model.backbone": DINOV2,
    "head.kind": "cosine",
    "train.epochs": 0,
    "train.precision": "auto",
    # With more epochs, these suit fine-tuning.
    "optimizer.backbone.rate": 1e-5,
    "augment.crop_area": 0.35,
}
# Chen et al.'s own code, which keeps the last epoch.
_CLOSER_LOOK = _FEW_SHOT_PAPER | {
    "model.backbone": "conv4",
    "network.dropout": 0.0,
    "train.epochs": 200,
    "select.length": False,
    "loss.class_count": 200,
    "head.smoothing": 0.0,
}
# Wertheimer et al.'s settings for Conv4.
_FRN = _FEW_SHOT_PAPER | {
    "model.backbone": "conv4",
    "network.dropout": 0.0,
    "loss.kind": "frn",
    "loss.ways": 20,
    "head.kind": "frn",
    "optimizer.kind": "sgd",
    "optimizer.backbone.rate": 0.1,
    "optimizer.classifier.rate": 0.1,
    "optimizer.weight_decay": 5e-4,
    "optimizer.schedule": "step",
    "optimizer.decay_epoch": 400,
    "train.epochs": 800,
}
_PROTONET = _FEW_SHOT_PAPER | {
    "model.backbone": "conv4",
    "network.dropout": 0.0,
    "loss.kind": "prototypical",
    "loss.ways": 20,
    "head.kind": "prototypes",
}
RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    ZERO_SHOT: {
        "paper": {},
        "released": _RELEASED,
        "frozen": _FROZEN,
        "best": _BEST,
        "named": _BEST | {"names.from_labels": True},
    },
    FEW_SHOT: {
        "paper": _FEW_SHOT_PAPER,
        "frozen": _FEW_SHOT_FROZEN,
        "closer_look": _CLOSER_LOOK,
        "frn": _FRN,
        "protonet": _PROTONET,
    },
}


def get_schema(task: object) -> type[Config]:
    if task not in SCHEMAS:
        raise UserError("A config must start from ieam_jax.config.zero_shot() or few_shot().")
    return SCHEMAS[str(task)]


def get_defaults(task: str, recipe: str) -> dict[str, Any]:
    """The recipe's flattened values. Those that it leaves to the backbone's family are None."""
    specs = get_schema(task).get_fields()
    if recipe not in RECIPES[task]:
        raise UserError(
            f"There is no recipe '{recipe}'. The recipes are {', '.join(RECIPES[task])}."
        )
    values = {name: x.info.default for name, x in specs.items() if x.value_type is not dict}
    return values | RECIPES[task][recipe] | {"task": task, "recipe": recipe}


def get_family_defaults(recipe: str, family: str = "vit") -> dict[str, Any]:
    by_family = RELEASED_BY_FAMILY if recipe == "released" else {}
    return {name: values.get(family, values["vit"]) for name, values in by_family.items()}
