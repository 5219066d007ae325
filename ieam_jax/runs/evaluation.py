"""Testing a finished run again."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ieam_jax import hosts
from ieam_jax.config.loading import parse_overrides
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import remove_options, replace_values
from ieam_jax.data.dataset import Dataset
from ieam_jax.errors import UserError
from ieam_jax.runs.directory import Fingerprints, RunDirectory
from ieam_jax.runs.metadata import get_run_metadata
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.runtime.compilation_cache import enable_compilation_cache
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.tasks.task import create_task
from ieam_jax.utils.console import logger


def evaluate(workdir: str | Path, overrides: Mapping[str, object] | None = None) -> dict[str, Any]:
    """On the run's own test images. `api.evaluate` describes the arguments."""
    directory = RunDirectory(workdir)
    config, fingerprints = directory.read_config()
    config = _apply_overrides(config, overrides or {})
    classifier = load_classifier(directory.find_tested_model())
    stored = directory.read_results() if directory.results.exists() else {}
    if reason := stored.get("unmeasured"):
        raise UserError(f"{directory.path} has no test images, so give --images. {reason}")
    enable_compilation_cache()
    logger.info(f"Run directory: {directory.path}")
    open_dataset = functools.partial(_open_same_dataset, config, fingerprints)
    results = create_task(config).evaluate(classifier, open_dataset) | get_run_metadata(config)
    return results | {name: stored[name] for name in stored.keys() & {"test_scope"}}


def _apply_overrides(config: Config, overrides: Mapping[str, object]) -> Config:
    changes = parse_overrides(type(config), {name: str(x) for name, x in overrides.items()})
    if fixed := [name for name in changes if not config.is_evaluable(name)]:
        evaluable = ", ".join(filter(config.is_evaluable, config.get_fields()))
        raise UserError(f"evaluate cannot change {fixed[0]}, only {evaluable}.")
    if changes.get("head.kind", kind := config.flatten()["head.kind"]) != kind:
        config = remove_options(config, "head")  # They belong to the run's own head.
    return replace_values(config, changes)


def _open_same_dataset(config: Config, fingerprints: Fingerprints) -> Dataset:
    dataset = hosts.run_primary_first(lambda: prepare_dataset(config))
    if dataset.fingerprints["data.splits"] != fingerprints["data.splits"]:
        fields = "data.source or data.attributes" if dataset.is_user_data else "data.splits"
        raise UserError(
            f"{fields} differs from what the run trained on, so its test images may have been "
            "training images. Give the same."
        )
    if dataset.fingerprints["data.source"] != fingerprints["data.source"]:
        logger.info("The images differ from those that the run used.")
    return dataset
