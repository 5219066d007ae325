"""From a user's ConfigDict, or from stored values, to a validated `Config`."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pydantic
from ml_collections import ConfigDict

from ieam_jax.config import history, recipes
from ieam_jax.config.config_dicts import list_explicit_fields
from ieam_jax.config.fields import FieldSpec, Role, flatten, unflatten
from ieam_jax.config.requirements import Requirement
from ieam_jax.config.schema import Config, Provenance
from ieam_jax.errors import UserError, suggest_name


def validate_config(config: ConfigDict, exempt: Collection[str] = ()) -> Config:
    """Makes paths absolute, and names the first invalid field in its error.

    Args:
        config: it must have started from `zero_shot` or `few_shot`.
        exempt: fields that a new run may ignore.
    """
    values = flatten(config)
    values = recipes.get_defaults(values.get("task", ""), values.get("recipe", "")) | values
    family_defaults = recipes.get_family_defaults(values["recipe"])
    deferred = {name: x for name, x in family_defaults.items() if values[name] is None}
    provenance = Provenance(
        defaults_version=history.get_current_version(),
        explicit=frozenset(list_explicit_fields(config)).difference(deferred),
        deferred=frozenset(deferred),
        exempt=frozenset(exempt),
    )
    return _create_config(_resolve_paths(values | deferred), provenance)


def restore_config(stored: Mapping[str, Any], defaults_version: int) -> Config:
    """A stored config. Fields that were added since take the values of `defaults_version`."""
    values = flatten(stored)
    defaults = recipes.get_defaults(values["task"], values["recipe"])
    values = history.revert_defaults(defaults | values, defaults_version, explicit=values)
    return _create_config(values, Provenance(defaults_version, explicit=frozenset(values)))


def replace_values[C: Config](config: C, changes: Mapping[str, object]) -> C:
    """A copy in which the flattened `changes` are explicit."""
    provenance = dataclasses.replace(
        config.provenance,
        explicit=config.provenance.explicit.union(changes),
        deferred=config.provenance.deferred.difference(changes),
    )
    return _update(config, _resolve_paths({"task": config.task, **changes}), provenance)


def remove_options[C: Config](config: C, section: str) -> C:
    emptied = getattr(config, section).model_copy(update={"options": {}})
    return config.model_copy(update={section: emptied})


def revert_config[C: Config](config: C, defaults_version: int) -> C:
    """The config that the same command gave under earlier defaults."""
    values = history.revert_defaults(config.flatten(), defaults_version, config.provenance.explicit)
    fixed = {change.field for change in history.CHANGES if change.version > defaults_version}
    deferred = config.provenance.deferred - fixed
    provenance = dataclasses.replace(
        config.provenance, defaults_version=defaults_version, deferred=deferred
    )
    return _update(config, values, provenance)


def apply_family_defaults[C: Config](config: C, family: str) -> C:
    """Sets the fields that the recipe leaves to the backbone's family."""
    defaults = recipes.get_family_defaults(config.recipe, family)
    changes = {name: defaults[name] for name in config.provenance.deferred}
    return _update(config, changes, config.provenance)


def check_fields_are_used(config: Config, traits: Collection[Requirement]) -> None:
    """Refuses an explicit value, other than the recipe's, that a run with `traits` would ignore."""
    values, defaults = config.flatten(), recipes.get_defaults(config.task, config.recipe)
    for name in sorted(config.provenance.explicit - config.provenance.exempt):
        if name not in defaults or values[name] != defaults[name]:
            for requirement in get_field(type(config), name).usage.requires:
                if not requirement.is_met(values, traits):
                    raise UserError(
                        f"{name}={values[name]} would have no effect in this run of the recipe "
                        f"{config.recipe}: it needs {requirement}. Leave it out."
                    )


def get_field(schema: type[Config], name: str) -> FieldSpec:
    if spec := schema.get_field(name):
        return spec
    raise UserError(f"There is no config field {name}.{suggest_name(name, schema.get_fields())}")


def is_weights_file(backbone: str) -> bool:
    """Whether `model.backbone` is a path. timm names have no slash, except the Hub's `timm/`."""
    if backbone.startswith(("hf-hub:", "hf_hub:")):
        return False
    # Pickles count as paths, so that the error says how to convert them.
    suffixes = ".safetensors", ".bin", ".pt", ".pth", ".ckpt", "/"
    return backbone.endswith(suffixes) or "/" in backbone.removeprefix("timm/")


def is_source_name(field: str, values: Mapping[str, Any]) -> bool:
    """Whether a source is a TFDS name, and not a path."""
    return field.endswith("source") and values.get(field.replace("source", "name")) == "tfds"


def _update[C: Config](config: C, changes: Mapping[str, object], provenance: Provenance) -> C:
    updated = _create_config(config.flatten() | dict(changes), provenance)
    assert isinstance(updated, type(config))
    return updated


def _create_config(values: Mapping[str, Any], provenance: Provenance) -> Config:
    schema = recipes.get_schema(values["task"])
    for name in values:
        get_field(schema, name)
    try:
        return schema.model_validate(unflatten(values) | {"provenance": provenance})
    except pydantic.ValidationError as error:
        name = ".".join(key for key in error.errors()[0]["loc"] if isinstance(key, str))
        expected = get_field(schema, name).describe_range()
        raise UserError(f"{name} must be {expected}, not {values.get(name)!r}.") from None


def _resolve_paths(values: dict[str, Any]) -> dict[str, Any]:
    fields = recipes.get_schema(values["task"]).list_fields(Role.PATH)
    fields = [name for name in fields if not is_source_name(name, values)]
    paths = {name: Path(values[name]).expanduser().resolve() for name in fields if values.get(name)}
    if is_weights_file(values.get("model.backbone") or ""):
        # The file may be a link, with its config.json beside the link.
        path = Path(values["model.backbone"]).expanduser()
        paths["model.backbone"] = path.parent.resolve() / path.name
    return values | {name: str(path) for name, path in paths.items()}
