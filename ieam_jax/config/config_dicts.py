"""The mutable ml-collections configs that config files build from the schema."""

from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict, FieldReference

from ieam_jax.config import recipes
from ieam_jax.config.fields import unflatten
from ieam_jax.config.schema import FEW_SHOT, ZERO_SHOT


class TrackedConfigDict(ConfigDict):
    """Records assignments, since an explicit value means more than a default that equals it."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.__dict__["_assigned"] = set()
        super().__init__(*arguments, **options)

    def __setitem__(self, key: str, value: object) -> None:
        super().__setitem__(key, value)
        self.__dict__["_assigned"].add(key)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _fields=dict(state["_fields"]), _assigned={*state["_assigned"]})


def zero_shot(recipe: str = "paper") -> ConfigDict:
    """A locked config with every field at the recipe's value."""
    return _create_config_dict(ZERO_SHOT, recipe)


def few_shot(recipe: str = "paper") -> ConfigDict:
    """A locked config with every field at the recipe's value."""
    return _create_config_dict(FEW_SHOT, recipe)


def list_explicit_fields(config: ConfigDict, prefix: str = "") -> Iterator[str]:
    """The assigned fields. In a plain ConfigDict, that is all of them."""
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            yield from list_explicit_fields(value, f"{prefix}{name}.")
        elif name in vars(config).get("_assigned", config):
            yield prefix + name


def mark_as_defaults(config: ConfigDict) -> None:
    vars(config).get("_assigned", set()).clear()
    for value in config.values():
        if isinstance(value, ConfigDict):
            mark_as_defaults(value)


def _create_config_dict(task: str, recipe: str) -> ConfigDict:
    defaults, specs = recipes.get_defaults(task, recipe), recipes.get_schema(task).get_fields()
    # A reference keeps its type while it holds None.
    references = {name: FieldReference(x, specs[name].value_type) for name, x in defaults.items()}
    option_fields = [name for name in specs if name not in defaults]
    config = _convert(unflatten(references | {name: {} for name in option_fields})).lock()
    for name in option_fields:
        config[name].unlock()
    mark_as_defaults(config)
    return config


def _convert(section: dict[str, Any]) -> ConfigDict:
    return TrackedConfigDict(
        {name: _convert(x) if isinstance(x, dict) else x for name, x in section.items()}
    )
