"""The feed of each stage of a zero-shot run."""

from collections.abc import Callable, Sequence

import numpy as np
from jax import Array

from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.training import feeds
from ieam_jax.training.step import TrainState
from ieam_jax.weights.backbone import Backbone
from ieam_jax.zsl import batches, residency
from ieam_jax.zsl.classifier import AttributeClassifier
from ieam_jax.zsl.rotation_sources import RotationSources
from ieam_jax.zsl.stages import StageSplit


class StageFeeds:
    """All stages read one table, so it is computed once and they share a compiled step.

    `step_count` is the whole run's, so that a resumed run makes the same choice of table.
    """

    def __init__(
        self,
        config: ZeroShotConfig,
        dataset: Dataset,
        backbone: Backbone,
        sources: RotationSources,
        splits: Sequence[StageSplit],
        step_count: int,
    ) -> None:
        self._config, self._dataset = config, dataset
        self._pools = {
            split.name: sources.create_pool(split.train, split.unseen_images) for split in splits
        }
        train_splits, pools = [split.train for split in splits], list(self._pools.values())
        self._preprocessor = AttributeClassifier.get_preprocessor(backbone)
        self._images = batches.ImageIndex(self._preprocessor, dataset, train_splits, pools)
        counts = len(self._images), self._images.rotated_count, step_count
        self._table = residency.choose_table(config, backbone, *counts)
        self._examples: dict[str, Array] = {}

    def get_feed(
        self, split: StageSplit, embeddings: np.ndarray
    ) -> feeds.Feed | Callable[[TrainState], feeds.Feed]:
        """A value for `Stage.feed`. Every stage starts with the same frozen parameters."""
        pool = self._pools[split.name]
        arguments = self._dataset, split.train, pool, embeddings
        if (table := self._table) is None:
            return feeds.Streamed(
                batches.stream_batches(self._config, self._preprocessor, *arguments)
            )
        selections = self._images.get_selections(
            batches.sample_batches(self._config, *arguments), pool, table.first_rows
        )

        def build_feed(state: TrainState) -> feeds.Feed:
            if not self._examples:
                self._examples = table.build(self._images.load_pixels, state.variables)
            return feeds.Resident(self._examples, selections)

        return build_feed
