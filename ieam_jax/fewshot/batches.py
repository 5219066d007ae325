"""The batches that few-shot training reads. Images are cropped on the device."""

import functools
from typing import Any

import numpy as np

from ieam_jax import hosts
from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.data import images, loader
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.preprocessing import pad_to_canvas
from ieam_jax.data.splits import FewShotSplits
from ieam_jax.errors import UserError
from ieam_jax.fewshot import objective
from ieam_jax.runtime import devices, memory
from ieam_jax.training import feeds
from ieam_jax.utils.console import logger
from ieam_jax.weights.backbone import Backbone

MAX_RESIDENT_GIB = 16
# Per image. A larger network's step is slow enough to hide the transfer of its batch.
_MAX_RESIDENT_FLOPS = 10**9


def is_resident(backbone: Backbone, dataset_bytes: int) -> bool:
    """Whether training without episodes keeps its images on the devices."""
    is_small_network = backbone.cost.flops <= _MAX_RESIDENT_FLOPS
    return is_small_network and dataset_bytes <= memory.get_dataset_budget_bytes()


def create_feed(
    config: FewShotConfig, backbone: Backbone, dataset: Dataset[FewShotSplits], split: np.ndarray
) -> feeds.Feed:
    """Endless batches of the split. Labels count its own classes from 0."""
    classes = dataset.splits.get_classes(split)
    longest = max(images.get_longest_side(dataset.read_image(index)) for index in split)
    side = min(longest, config.augment.longest_side)
    preprocess_fn = functools.partial(
        pad_to_canvas, side=side, reader_version=backbone.decoding_version
    )
    device_count, byte_count = devices.get_device_count(), len(split) * side**2 * 3
    gib = byte_count / 2**30 / device_count

    def load_rows(rows: np.ndarray, decode: loader.BatchDecoder) -> dict[str, np.ndarray]:
        """This host's shard. Rows past the split's end are padding."""
        rows = hosts.get_process_shard(rows)
        indices = split[rows % len(split)]
        labels = np.searchsorted(classes, dataset.splits.labels[indices]).astype(np.int32)
        return decode(dataset, indices) | {"labels": np.where(rows < len(split), labels, -1)}

    def load_resident() -> Any:
        logger.info(f"Keeping the base images in memory: {gib:.2f} GiB per device.")
        rows = np.arange(len(split) + -len(split) % device_count)
        return devices.shard_batch(load_rows(rows, loader.BatchDecoder(preprocess_fn, cache=False)))

    if not objective.get_training_episode(config):
        selections = loader.sample_shuffled(np.arange(len(split)), config.seed).batch(
            config.train.batch_size
        )
        if is_resident(backbone, byte_count):
            return feeds.Resident(load_resident(), selections)
        decode = loader.BatchDecoder(preprocess_fn, cache=True)
        return feeds.Streamed(selections.map(lambda rows: load_rows(rows, decode)))

    if gib > MAX_RESIDENT_GIB:
        raise UserError(
            f"Episodic training would keep {gib:.0f} GiB of images on each device, and the limit "
            f"is {MAX_RESIDENT_GIB}. Lower augment.longest_side."
        )
    return feeds.Constant(load_resident())
