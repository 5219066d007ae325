"""One runner for all tasks and heads: from a config to a trained model and its results."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ieam_jax import hosts
from ieam_jax.config.schema import Config
from ieam_jax.data.dataset import Dataset
from ieam_jax.errors import UserError, get_first_line
from ieam_jax.kernels import choices
from ieam_jax.names.fitting import NameRequest, fit_names
from ieam_jax.names.joint import merge_descriptions
from ieam_jax.runs.compatibility import (
    adopt_stored_defaults,
    check_same_run,
    check_writable,
    fix_horizon,
)
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runs.locking import claim_directory
from ieam_jax.runs.metadata import get_run_metadata
from ieam_jax.runs.names import add_names_for_test, get_labelled_images
from ieam_jax.runs.preparation import check_config, check_new_run, prepare_dataset, resolve_backbone
from ieam_jax.runtime import allocator, devices, memory
from ieam_jax.runtime.compilation_cache import enable_compilation_cache
from ieam_jax.storage import formats
from ieam_jax.storage.arrays import save_arrays
from ieam_jax.tasks.task import Experiment, Results, create_task
from ieam_jax.utils import files
from ieam_jax.utils.console import logger
from ieam_jax.weights.backbone import Backbone
from ieam_jax.weights.initial import prepare_weights


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    """`dataset` is the data as it was when the run began."""

    directory: RunDirectory
    dataset: Dataset
    results: dict[str, Any]


def train(config: Config, workdir: str | Path) -> FinishedRun:
    """Prepares, trains and evaluates, or resumes doing so."""
    directory = RunDirectory(workdir)
    allocator.retain_freed_memory()
    enable_compilation_cache()
    # Mistakes should surface before any download.
    check_writable(directory)
    config, backbone = resolve_backbone(adopt_stored_defaults(config, directory))
    config = fix_horizon(config, directory)
    check_same_run(directory, config)
    if not directory.config.exists():
        check_new_run(config, backbone)
    check_config(config, backbone)
    names = hosts.run_primary_first(lambda: NameRequest.from_config(config))

    dataset, weights = hosts.run_primary_first(
        lambda: (prepare_dataset(config), prepare_weights(config, backbone))
    )
    experiment = hosts.run_primary_first(
        lambda: create_task(config).create_experiment(dataset, weights)
    )
    fingerprints = experiment.fingerprints | {"model.backbone": weights.fingerprint}
    if names and config.data.class_names:
        descriptions = merge_descriptions(dataset.splits.class_names, names.descriptions)
        fingerprints["data.class_names"] = files.digest_json(list(descriptions.items()))
    with (
        claim_directory(directory, config, fingerprints, follows_data=dataset.is_user_data),
        _explain_out_of_memory(config, backbone),
        choices.record_in(directory.kernels),
    ):
        logger.info(f"Run directory: {directory.path}")
        if has_finished := directory.has_finished(config):
            logger.info("This run has finished.")
        else:
            experiment.plan(directory)
        # The length or the inputs' paths may have changed.
        hosts.run_on_primary(lambda: directory.write_config(config, fingerprints))
        if has_finished:
            return FinishedRun(directory, dataset, directory.read_results())
        results = _run_experiment(experiment, dataset, directory, names) | {
            "length_limit": config.length_limit,
            "data": dataset.describe(),
            "backbone_family": backbone.family,
            **get_run_metadata(config),
        }
        hosts.run_on_primary(lambda: formats.RESULTS.write(directory.results, results))
        return FinishedRun(directory, dataset, {"format": formats.RESULTS.version, **results})


def _run_experiment(
    experiment: Experiment, dataset: Dataset, directory: RunDirectory, names: NameRequest | None
) -> Results:
    tested, results = experiment.fit(directory)
    hosts.run_on_primary(directory.remove_results)  # They may be a shorter run's.
    if dataset.is_refitted:
        hosts.run_on_primary(lambda: tested.save(directory.measured))
    final = experiment.finalize(tested, directory)
    results |= final.results
    model, validation = final.classifier, final.cross_validation
    data = get_labelled_images(dataset)
    selection = data.select_examples(final.train, validation)
    hosts.run_on_primary(lambda: save_arrays(directory.examples, selection.to_arrays()))
    if names:
        model, validation = fit_names(model, names, data, selection, validation)
        results["names"] = model.summarize()
        if not dataset.is_refitted:
            tested = model
        elif experiment.tested_train is not None:
            tested = add_names_for_test(tested, model, dataset, experiment.tested_train)
            hosts.run_on_primary(lambda: tested.save(directory.measured))
    if dataset.is_user_data:
        model = model.with_learned_images(map(dataset.get_digest, dataset.splits.final_train))
        results = {"cross_validation": validation and validation.summary, **results}
        if validation:
            hosts.run_on_primary(lambda: save_arrays(directory.held_out, validation.to_arrays()))
    hosts.run_on_primary(lambda: model.save(directory.model))
    if dataset.unmeasured:
        results |= experiment.score_user_test(model)
        return {"test": None, "unmeasured": dataset.unmeasured, **results}
    if dataset.is_user_data:
        scope, lacks_names = dataset.splits.describe_test(), names and tested is tested.base
        results["test_scope"] = scope.replace(":", ", without names:") if lacks_names else scope
    return {"test": experiment.test(tested, directory), **results}


@contextlib.contextmanager
def _explain_out_of_memory(config: Config, backbone: Backbone) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        is_shardable = devices.get_device_count() > 1 and config.train.strategy != "fsdp"
        remedies = {
            "lower train.micro_batch": not backbone.has_batch_norm,
            "set train.remat=True": backbone.has_field("remat"),
            "set train.strategy=fsdp": is_shardable,
            "lower train.batch_size": backbone.has_batch_norm,
        }
        advice = [remedy for remedy, helps in remedies.items() if helps and config.train.epochs]
        raise UserError(
            f"Out of memory: {get_first_line(error)[:200]}\n"
            f"To need less, {', or '.join([*advice, 'lower model.image_size'])}."
        ) from None
