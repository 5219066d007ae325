"""A run's default directory."""

from pathlib import Path

from ieam_jax.config import history, recipes
from ieam_jax.config.fields import Role
from ieam_jax.config.schema import FEW_SHOT, Config
from ieam_jax.config.validation import is_weights_file
from ieam_jax.utils import files


def get_default_path(config: Config) -> Path:
    """runs/DATA-RECIPE-BACKBONE-HASH, which is the same for the same command in every release.

    The hash covers the values that depart from the recipe, both as of the first release. So neither
    a new field nor a new default changes it.
    """
    first, provenance = history.FIRST_VERSION, config.provenance
    values = history.revert_defaults(config.flatten(), first, provenance.explicit)
    defaults = history.revert_defaults(recipes.get_defaults(config.task, config.recipe), first)
    ignored = {*config.list_fields(Role.LENGTH, Role.EXECUTION), *provenance.deferred}
    changed = {
        field: value
        for field, value in values.items()
        if field not in ignored and (field not in defaults or value != defaults[field])
    }
    name = values["model.backbone"]
    name = name if is_weights_file(name) else name.partition("@")[0]  # A revision may have slashes.
    backbone = Path(name).name.partition(".")[0]
    data = config.data.name + "_fewshot" * (config.task == FEW_SHOT)
    return Path("runs", f"{data}-{config.recipe}-{backbone}-{files.digest_json(changed)[:6]}")
