"""Which backbone a timm checkpoint file holds."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors

from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils import files
from ieam_jax.weights.backbone import BACKBONES, find_family
from ieam_jax.weights.tensor_names import map_tensor_names
from ieam_jax.weights.timm_backbone import Shape, TimmBackbone, parse_architecture

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
PICKLE_ADVICE = (
    "Pickled checkpoints are never loaded: save the model with timm's save_for_hf(model, "
    "directory, safe_serialization=True), or its state_dict with safetensors.torch.save_file."
)
_ADVICE = "Give a complete timm checkpoint of a ViT, DeiT, DINOv2, DINOv3, ResNet or ConvNeXt."


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A safetensors file whose tensors fit `backbone`.

    Attributes:
        stored_names: the name in the file, for each of timm's tensor names.
        notes: what was assumed or ignored, to be shown to the user.
    """

    path: Path
    backbone: TimmBackbone
    stored_names: Mapping[str, str]
    notes: list[str]


def open_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"model.backbone is {path}, which is not a file or a directory.")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{path} is not a complete safetensors file ({error}). {PICKLE_ADVICE}"
        ) from None


def inspect_checkpoint(path: Path, reader_version: int = 2) -> TimmBackbone:
    return read_checkpoint(path, reader_version).backbone


def read_checkpoint(path: Path, reader_version: int = 2) -> Checkpoint:
    """Finds the backbone in a file or its directory, and checks that every tensor fits it.

    `reader_version` 1 takes any square grid, and ignores a config's top-level settings.
    """
    if path.is_dir():
        path /= WEIGHTS_FILE
        if not path.is_file():
            raise UserError(f"{path.parent} has no {WEIGHTS_FILE}. {PICKLE_ADVICE}")
    with open_checkpoint(path) as file:
        all_shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    names = map_tensor_names(path, all_shapes, {x.marker_tensor for x in _list_timm_families()})
    shapes = {
        name: all_shapes[stored_name]
        for name, stored_name in names.items()
        if not TimmBackbone.ignored_tensors.fullmatch(name)
    }
    config_path, notes = path.with_name(CONFIG_FILE), []
    config = _read_config(config_path) if config_path.is_file() else {}
    if config and reader_version == 1:
        config = {"pretrained_cfg": None} | files.read_json(config_path) | {"global_pool": None}
    if "architecture" in config:
        architecture, backbone = config["architecture"], _create_fitting_backbone(config, shapes)
    else:
        architecture, arguments = _recognize(path, shapes)
        backbone = _create_backbone(config | {"architecture": architecture}, arguments)
        if reader_version > 1:
            backbone.check_assumptions()
        assumptions = ", ".join([architecture, *backbone.list_assumptions()])
        notes.append(f"{path} has no timm {CONFIG_FILE}, so this is assumed: {assumptions}.")
    check_tensors(f"{path} does not fit {architecture}", shapes, backbone.list_tensor_shapes())
    if outside := sorted(all_shapes.keys() - names.values()):
        notes.append(f"Ignoring tensors outside the backbone: {format_truncated_list(outside)}.")
    return Checkpoint(path, backbone, names, notes)


def inspect_config(path: Path) -> TimmBackbone:
    """The backbone that a config.json describes, without its weights."""
    if "architecture" not in (config := _read_config(path)):
        raise UserError(f"{path} is not a timm config: it has no architecture. {_ADVICE}")
    return _create_backbone(config, {})


def find_timm_family(name: str) -> type[TimmBackbone]:
    if not issubclass(family := find_family(name), TimmBackbone):
        raise UserError(f"{name} is not a timm model, and has no weights to port.")
    return family


def _list_timm_families() -> list[type[TimmBackbone]]:
    return [x for x in BACKBONES.get_all().values() if issubclass(x, TimmBackbone)]


def _read_config(path: Path) -> dict[str, Any]:
    config = files.read_json(path)
    if not isinstance(config, dict):
        raise UserError(f"{path} must hold a JSON object.")
    for key in ("model_args", "pretrained_cfg"):
        if not isinstance(config.get(key) or {}, dict):
            raise UserError(f"{key} in {path} must be a JSON object, not {config[key]!r}.")
    # In timm's older format, the whole file is the pretrained_cfg.
    return {"pretrained_cfg": config} | config if "architecture" in config else config


def _create_backbone(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> TimmBackbone:
    """`defaults` holds values for the config's model_args."""
    architecture = parse_architecture(str(config["architecture"]))
    family = find_timm_family(architecture)
    # Older exports record the pooling only at the top level.
    pooling = {"global_pool": config.get("global_pool")}
    arguments = {**defaults, **pooling, **(config.get("model_args") or {})}
    mean, std = family.get_default_normalization(architecture)
    preprocessing = config.get("pretrained_cfg") or {}
    return family(
        family.create_network(architecture, arguments),
        tuple(preprocessing.get("mean", mean)),
        tuple(preprocessing.get("std", std)),
    )


def _create_fitting_backbone(
    config: Mapping[str, Any], shapes: Mapping[str, Shape]
) -> TimmBackbone:
    """As in timm, a fixed input_size is the default img_size."""
    backbone, preprocessing = _create_backbone(config, {}), config["pretrained_cfg"] or {}
    match preprocessing:
        # Where the architecture's own square size fits, stored fingerprints hold that size.
        case {"fixed_input_size": True, "input_size": [_, height, width]} if (
            height != width or backbone.list_tensor_shapes() != shapes
        ):
            return _create_backbone(config, {"img_size": [height, width]})
    return backbone


def _recognize(path: Path, shapes: Mapping[str, Shape]) -> tuple[str, dict[str, Any]]:
    for family in _list_timm_families():
        if recognized := family.recognize(shapes):
            return recognized
    raise UserError(
        f"{path} has the tensors of no supported family: {format_truncated_list(list(shapes), 3)}. "
        + _ADVICE
    )


def check_tensors(
    message: str, actual: Mapping[str, Shape], expected: Mapping[str, Shape], advice: str = _ADVICE
) -> None:
    faults = {
        "missing": [name for name in expected if name not in actual],
        "unexpected": [name for name in actual if name not in expected],
        "shape mismatch": [
            f"{name} is {actual[name]} and should be {shape}"
            for name, shape in expected.items()
            if actual.get(name, shape) != shape
        ],
    }
    if lines := [f"  {kind}: {format_truncated_list(x)}" for kind, x in faults.items() if x]:
        raise UserError("\n".join([f"{message}.", *lines, advice]))
