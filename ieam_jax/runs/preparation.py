"""From a config to its checked backbone and its data."""

from ieam_jax.config.requirements import Trait
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import apply_family_defaults, check_fields_are_used
from ieam_jax.data.dataset import Dataset
from ieam_jax.tasks.task import create_task
from ieam_jax.utils.console import logger
from ieam_jax.weights.backbone import Backbone
from ieam_jax.weights.initial import create_backbone, is_pretrained


def resolve_backbone[C: Config](config: C) -> tuple[C, Backbone]:
    """The untrained backbone, and the config with the defaults of its family."""
    backbone = create_backbone(config)
    return apply_family_defaults(config, backbone.family), backbone


def check_new_run(config: Config, backbone: Backbone) -> None:
    """Refuses the fields that the run would ignore."""
    traits = [*create_task(config).list_traits(), *backbone.list_traits()]
    traits += [Trait.NAMES] * config.uses_names
    if Trait.TRAINING in traits or not is_pretrained(config, backbone):
        traits.append(Trait.RANDOMNESS)
    check_fields_are_used(config, traits)


def check_config(config: Config, backbone: Backbone) -> None:
    """Refuses what can be refused without the data."""
    create_task(config).check(backbone)
    names = set(config.kernels.model_dump().values())
    if names != {"auto"} or getattr(backbone.network, "fused", False):
        # Tracing raises the error of a named implementation that the device or network rules out.
        backbone.get_variable_shapes()


def prepare_dataset(config: Config) -> Dataset:
    """Downloads, checks and stores the config's data, unless that was done before."""
    dataset = create_task(config).open_dataset()
    image_count, classes = len(dataset.splits.images), dataset.splits.describe_classes()
    if not dataset.is_user_data:
        note = "" if dataset.official else " This is not a published benchmark's official data."
        logger.info(f"Data: {dataset.name}, {image_count:,} images of {classes}.{note}")
    else:
        logger.info(
            f"Data: {image_count:,} images. The final model learns from "
            f"{len(dataset.splits.final_train):,} of them."
        )
    return dataset
