"""Which configs and inputs may continue the run in a directory."""

import json
import os

from ieam_jax.config.fields import Role
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import is_weights_file, replace_values, revert_config
from ieam_jax.errors import UserError
from ieam_jax.runs.directory import Fingerprints, RunDirectory
from ieam_jax.training.optimizer import get_horizon
from ieam_jax.utils.console import logger


def adopt_stored_defaults[C: Config](config: C, directory: RunDirectory) -> C:
    """The config that the same command gave when the directory's run began, if there is one."""
    if not directory.config.exists():
        return config
    reverted = revert_config(config, directory.read_config()[0].provenance.defaults_version)
    current = config.flatten()
    if kept := [f"{name}={x}" for name, x in reverted.flatten().items() if x != current[name]]:
        logger.info(f"This run keeps the defaults that it began with: {', '.join(kept)}.")
    return reverted


def fix_horizon[C: Config](config: C, directory: RunDirectory) -> C:
    """A cosine's horizon is by default the length that the run was first given."""
    settings = config.optimizer
    if settings.schedule != "cosine" or settings.horizon_epochs or settings.horizon_steps:
        return config
    first = directory.read_config()[0] if directory.config.exists() else config
    epochs, steps = get_horizon(first)
    horizon = {"optimizer.horizon_epochs": epochs or None, "optimizer.horizon_steps": steps}
    return replace_values(config, horizon)


def check_writable(directory: RunDirectory) -> None:
    nearest = next(filter(os.path.exists, (directory.path, *directory.path.parents)))
    if not nearest.is_dir():
        raise UserError(f"{nearest} is a file. --workdir takes a directory.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"{nearest} is read-only. Use another --workdir.")
    for path in () if directory.config.exists() else directory.list_entries():
        if path.exists():
            raise UserError(f"A run would overwrite {path}. Use another --workdir.")


def check_same_run(
    directory: RunDirectory, config: Config, fingerprints: Fingerprints | None = None
) -> None:
    """Refuses a config, or inputs, that would not continue what the directory holds."""
    if not directory.config.exists():
        return
    stored, stored_fingerprints = directory.read_config()
    if stored.task != config.task:
        raise UserError(f"{directory.path} holds a {stored.task} run. Use another --workdir.")
    old, new = stored.flatten(), config.flatten()
    mutable = config.list_fields(Role.LENGTH, Role.EXECUTION, Role.PATH)
    if is_weights_file(stored.model.backbone) or is_weights_file(config.model.backbone):
        mutable.append("model.backbone")
    differences = [
        f"{field}: {old.get(field)!r} there, {new.get(field)!r} here"
        for field in new | old
        # JSON has no tuples.
        if field not in mutable and json.dumps(old.get(field)) != json.dumps(new.get(field))
    ] + [
        f"the contents of {field}, which was {old.get(field) or 'the default'}"
        for field in (_list_changed(stored_fingerprints, fingerprints) if fingerprints else ())
    ]
    if differences:
        raise UserError(
            "\n  ".join([f"{directory.path} holds a different run:", *differences])
            + "\nUse another --workdir for this one."
        )


def has_only_new_data(directory: RunDirectory, config: Config, fingerprints: Fingerprints) -> bool:
    """Whether the files at the run's own paths have changed, and it has no training to lose."""
    if not directory.config.exists():
        return False
    check_same_run(directory, config)
    stored, stored_fingerprints = directory.read_config()
    changed = _list_changed(stored_fingerprints, fingerprints)
    is_refittable = stored.data.source == config.data.source and not directory.checkpoints.exists()
    return bool(changed) and "model.backbone" not in changed and is_refittable


def _list_changed(stored: Fingerprints, current: Fingerprints) -> list[str]:
    return [field for field in {**current, **stored} if stored.get(field) != current.get(field)]
