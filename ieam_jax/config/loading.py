"""Configs from files and names, and overrides from the command line."""

import ast
import contextlib
import inspect
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ieam_jax.config import recipes
from ieam_jax.config.config_dicts import mark_as_defaults
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import get_field
from ieam_jax.errors import UserError

_executed_files: dict[Path, None] = {}


def list_shipped(pattern: str = "*.py") -> dict[str, Path]:
    """The configs, or sweeps, that come with the project, from a wheel or from a checkout."""
    package = Path(__file__).parent.parent
    directory = next(filter(Path.is_dir, (package / "shipped_configs", package.parent / "configs")))
    return {path.stem: path for path in sorted(directory.glob(pattern))}


def list_executed_files() -> list[Path]:
    """The config files that this process has run. A subprocess needs their registrations too."""
    return list(_executed_files)


def load(spec: str, overrides: Mapping[str, str] | None = None) -> ConfigDict:
    """Loads `file.py`, `name` or either with `:recipe`, and applies textual overrides."""
    name, colon, recipe = spec.rpartition(":")
    if not colon or Path(spec).is_file():
        name, recipe = spec, ""
    path, shipped = Path(name).expanduser(), list_shipped()
    if not path.is_file():
        if name not in shipped:
            raise UserError(
                f"There is no config '{name}'. Give a file, or one of {', '.join(shipped)}."
            )
        path = shipped[name]
    config = _run_config_file(path, recipe)
    if path.stem in shipped and path.read_bytes() == shipped[path.stem].read_bytes():
        mark_as_defaults(config)
    schema = recipes.get_schema(config.get("task"))
    for field, value in parse_overrides(schema, overrides or {}).items():
        section, _, key = field.rpartition(".")
        with config.ignore_type():  # An option's type is checked against its component.
            (config[section] if section else config)[key] = value
    return config


def parse_overrides(schema: type[Config], overrides: Mapping[str, str]) -> dict[str, Any]:
    """The values for the texts after `--config.FIELD=`."""
    if "recipe" in overrides:
        raise UserError(f"Name a recipe after a colon, as in --config cub:{overrides['recipe']}.")
    if "task" in overrides:
        raise UserError(f"The config decides the task. Use one of {', '.join(list_shipped())}.")
    return {name: _parse_value(schema, name, text) for name, text in overrides.items()}


def _run_config_file(path: Path, recipe: str) -> ConfigDict:
    try:
        get_config = runpy.run_path(str(path))["get_config"]
        if recipe and not inspect.signature(get_config).parameters:
            raise UserError(f"get_config in {path} takes no recipe. Leave out ':{recipe}'.")
        config = get_config(recipe) if recipe else get_config()
    except UserError:
        raise
    except Exception as error:  # The file is the user's own code.
        raise UserError(
            f"{path} must define get_config(), and it failed: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(config, ConfigDict):
        raise UserError(f"get_config in {path} must return a config. See configs/cub.py.")
    _executed_files[path.absolute()] = None
    return config


def _parse_value(schema: type[Config], name: str, text: str) -> Any:
    spec = get_field(schema, name)
    value_type = spec.value_type
    if value_type is dict:
        if name == spec.name:
            raise UserError(f"Set one option at a time, as in --config.{name}.NAME=VALUE.")
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(text)
    if value_type in (str, dict):
        return text
    try:
        if text.lower() == "none":
            return None
        if value_type is tuple:
            return tuple(int(part) for part in text.strip("()[], ").split(","))
        if value_type is bool:
            return {"true": True, "false": False}[text.lower()]
        return value_type(text)
    except (KeyError, ValueError):
        raise UserError(f"{name} must be {spec.describe_range()}, not '{text}'.") from None
