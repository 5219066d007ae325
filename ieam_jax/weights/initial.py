"""A config's backbone, and the weights that it starts from."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import jax

from ieam_jax.config.schema import Config
from ieam_jax.config.validation import is_weights_file
from ieam_jax.errors import UserError
from ieam_jax.storage.arrays import digest_arrays
from ieam_jax.utils import files
from ieam_jax.weights import hub, pretrained
from ieam_jax.weights.backbone import BACKBONES, Backbone, Variables, find_family
from ieam_jax.weights.timm_backbone import TimmBackbone
from ieam_jax.weights.timm_checkpoint import inspect_checkpoint


@dataclasses.dataclass(frozen=True)
class InitialWeights:
    """`load` gives the backbone's pretrained variables, or None for random ones."""

    backbone: Backbone
    fingerprint: str
    load: Callable[[], Variables | None]

    def load_or_initialize(self, seed: int) -> Variables:
        init = jax.jit(lambda key: self.backbone.init_variables(key))
        return self.load() or init(jax.random.key(seed))


def create_backbone(config: Config) -> Backbone:
    """The config's network, at its size and precision. No timm weights are downloaded."""
    name = config.model.backbone
    if hub.parse_repository(name) or is_weights_file(name):
        backbone = _inspect_weights(name, config.data.reader_version)
    else:
        backbone = find_family(name).create(name, config)
    if config.model.options and not backbone.takes_options:
        raise UserError(f"{name} takes no model.options. Leave them out.")
    return backbone.configure(config)


def _inspect_weights(name: str, reader_version: int) -> Backbone:
    try:
        if repository := hub.parse_repository(name):
            return pretrained.inspect_repository(repository)
        return inspect_checkpoint(Path(name), reader_version)
    except UserError:
        for family in BACKBONES.get_all().values():
            if backbone := family.from_checkpoint(name):
                return backbone
        raise


def is_pretrained(config: Config, backbone: Backbone) -> bool:
    return config.model.pretrained and isinstance(backbone, TimmBackbone)


def prepare_weights(config: Config, backbone: Backbone) -> InitialWeights:
    """Downloads and ports weights if necessary. Those bring their own pixel statistics."""
    if not config.uses_images:
        return InitialWeights(backbone, "none", lambda: None)
    if is_pretrained(config, backbone):
        ported = pretrained.port(config.model.backbone, config.data.reader_version)
        load = functools.partial(ported.load_variables, backbone.image_size)
        return InitialWeights(ported.backbone.configure(config), ported.fingerprint, load)
    variables = backbone.load_pretrained_variables() if config.model.pretrained else None
    identity = [digest_arrays(variables), backbone.to_dict()] if variables else backbone.to_dict()
    return InitialWeights(backbone, files.digest_json(identity), lambda: variables)
