"""How a zero-shot batch is composed, and the stream of batches that a stage trains on."""

import dataclasses
from collections.abc import Callable, Sequence

import grain
import jax
import numpy as np

from ieam_jax import hosts
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data import loader
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.data.unlabelled import Pool
from ieam_jax.runtime import devices


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    """Images per step on all devices together. An unlabelled one may give four rows."""

    labelled: int
    unlabelled: int

    @classmethod
    def from_config(cls, config: ZeroShotConfig) -> "BatchSizes":
        size, rotating = config.train.batch_size, config.rotation.sources != "none"
        multiple = 2 * config.rotation.angle_count if rotating else 1
        reasons = {
            1: "",
            2: "half of it is rotated images",
            8: "half of it is images at four angles",
        }
        devices.check_batch_size("train.batch_size", size, multiple, reasons[multiple])
        return cls(size // 2, size // multiple) if rotating else cls(size, 0)

    def count_steps_per_epoch(self, split: np.ndarray) -> int:
        """An epoch draws as many labelled images as the split has, rounded up to complete steps."""
        return -(-len(split) // self.labelled)


def sample_batches(
    config: ZeroShotConfig, dataset: Dataset, split: np.ndarray, pool: Pool, embeddings: np.ndarray
) -> grain.MapDataset:
    """Endless global batches, in which an image is its index in `dataset`, or to rotate, in `pool`.

    Labels count the split's classes from 0, and targets are their rows of `embeddings`. As part of
    the batch, those let stages with different classes share one compiled step.
    """
    sizes = BatchSizes.from_config(config)
    labels, classes = dataset.splits.labels, dataset.splits.get_classes(split)
    class_seed, rotation_seed = np.random.SeedSequence(config.seed).generate_state(2).tolist()
    if config.data.balanced:
        sample = (
            loader.sample_with_replacement if config.data.replacement else loader.sample_balanced
        )
        labelled = sample(split, labels, class_seed)
    else:
        labelled = loader.sample_shuffled(split, class_seed)
    if sizes.unlabelled:
        unlabelled = loader.sample_shuffled(pool.indices, rotation_seed).batch(sizes.unlabelled)

    def create_batch(step: int, indices: np.ndarray) -> dict[str, np.ndarray]:
        classes_in_batch = np.searchsorted(classes, labels[indices]).astype(np.int32)
        targets = embeddings[classes_in_batch].astype(np.float32)
        batch = {"images": indices, "labels": classes_in_batch, "targets": targets}
        return batch | ({"unlabelled": unlabelled[step]} if sizes.unlabelled else {})

    return labelled.batch(sizes.labelled).map_with_index(create_batch)


def stream_batches(
    config: ZeroShotConfig,
    preprocessor: Preprocessor,
    dataset: Dataset,
    split: np.ndarray,
    pool: Pool,
    embeddings: np.ndarray,
) -> grain.MapDataset:
    """This host's shard of `sample_batches`, with decoded images."""
    decode = loader.BatchDecoder(preprocessor, cache=True)
    batches = sample_batches(config, dataset, split, pool, embeddings)
    return batches.map(
        lambda batch: _map_images(
            decode, jax.tree.map(hosts.get_process_shard, batch), dataset, pool
        )
    )


class ImageIndex:
    """The distinct images of a run's stages, numbered from 0 with the rotated ones first."""

    def __init__(
        self,
        preprocessor: Preprocessor,
        dataset: Dataset,
        splits: Sequence[np.ndarray],
        pools: Sequence[Pool],
    ) -> None:
        self._dataset, self._preprocess_fn = dataset, preprocessor
        members: dict[str, tuple[Dataset | Pool, int]] = {
            pool.get_digest(index): (pool, index)
            for pool in pools
            for index in pool.indices.tolist()
        }
        self.rotated_count = len(members)
        members |= {dataset.get_digest(index): (dataset, index) for index in np.concatenate(splits)}
        self._members = list(members.values())
        self._indices = {digest: index for index, digest in enumerate(members)}

    def __len__(self) -> int:
        return len(self._members)

    def load_pixels(self, indices: np.ndarray) -> np.ndarray:
        members = (self._members[index] for index in indices)
        return np.stack([self._preprocess_fn(x.read_image(index)) for x, index in members])

    def get_selections(
        self, batches: grain.MapDataset, pool: Pool, first_rows: np.ndarray
    ) -> grain.MapDataset:
        """`sample_batches`, with each image replaced by its entry in `first_rows`."""

        def find_rows(source: Dataset | Pool, indices: np.ndarray) -> np.ndarray:
            return first_rows[[self._indices[source.get_digest(index)] for index in indices]]

        return batches.map(lambda batch: _map_images(find_rows, batch, self._dataset, pool))


def _map_images(
    function: Callable[[Dataset | Pool, np.ndarray], np.ndarray],
    batch: dict[str, np.ndarray],
    dataset: Dataset,
    pool: Pool,
) -> dict[str, np.ndarray]:
    sources: dict[str, Dataset | Pool] = {"images": dataset, "unlabelled": pool}
    return batch | {name: function(x, batch[name]) for name, x in sources.items() if name in batch}
