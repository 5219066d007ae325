"""Training on base classes, as pure functions for the train step."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.fewshot.episodes import EpisodeShape, sample_episode
from ieam_jax.fewshot.losses import EpisodicLoss, Loss, create_loss
from ieam_jax.runtime import devices, prng
from ieam_jax.training import augment, device_tables, fsdp
from ieam_jax.training.batch_sizes import get_micro_batch_size
from ieam_jax.training.learner import Learner
from ieam_jax.training.optimizer import create_optimizer
from ieam_jax.training.step import Metrics, Trainer
from ieam_jax.weights.backbone import Backbone, Variables

Rows = dict[str, Array]


class FewShotModel(nn.Module):
    """Maps normalized images to features. It also holds and returns the loss's parameters."""

    backbone: nn.Module
    loss: Loss | EpisodicLoss
    class_count: int

    @nn.compact
    def __call__(self, images: Array, *, train: bool) -> tuple[Array, dict[str, Array]]:
        options = {"pooled": False} if getattr(self.loss, "uses_feature_map", False) else {}
        features = self.backbone(images, train=train, **options)
        sizes = features.shape[-1], self.class_count
        if not jax.eval_shape(lambda: self.loss.init_params(jax.random.key(0), *sizes)):
            return features, {}
        return features, self.param("classifier", self.loss.init_params, *sizes)


@dataclasses.dataclass(frozen=True)
class Objective:
    """For an episodic loss, the batch is the whole base split, sharded over the devices.

    Its padding rows have the label -1.
    """

    config: FewShotConfig
    model: FewShotModel
    backbone: Backbone

    def preprocess_batch(self, batch: Rows, key: Array, device: Array) -> Rows:
        if episode_shape := get_training_episode(self.config):
            episode_key, key = jax.random.split(key)
            labels = lax.all_gather(batch["labels"], devices.AXIS, tiled=True)
            episode = sample_episode(episode_key, labels, *dataclasses.astuple(episode_shape))
            batch = device_tables.gather_rows(batch, jnp.concatenate(episode, axis=1).ravel())
        config, count = self.config.augment, len(batch["canvas"])
        image_key, flip_key, dropout_key = jax.random.split(key, 3)
        image_keys = prng.split_per_image(image_key, count, device * count)
        settings = self.backbone.image_size, config.crop_area, config.jitter
        images = augment.crop_and_jitter(batch["canvas"], batch["shape"], image_keys, *settings)
        if config.flip:
            images = augment.random_flip(images, flip_key, device * count)
        keys = jnp.tile(jax.random.key_data(dropout_key), (count, 1))
        return {"images": images, "labels": batch["labels"], "dropout_key": keys}

    def compute_loss(self, variables: Variables, rows: Rows) -> tuple[Array, Metrics, Any]:
        outputs: Any = self.model.apply(
            variables,
            self.backbone.normalise(rows["images"]),
            train=True,
            rngs={"dropout": jax.random.wrap_key_data(rows["dropout_key"][0])},
            mutable="batch_stats",
        )
        (features, params), updated = outputs
        if isinstance(self.model.loss, EpisodicLoss):
            features = lax.all_gather(features, devices.AXIS, tiled=True)
            by_class = features.reshape(self.config.loss.ways, -1, *features.shape[1:])
            loss, metrics = self.model.loss(
                params, *jnp.split(by_class, [self.config.loss.shots], 1)
            )
        else:
            loss, metrics = self.model.loss(params, features, rows["labels"])
        return loss, metrics, updated.get("batch_stats", {})


def get_training_episode(config: FewShotConfig) -> EpisodeShape | None:
    """None unless the loss is episodic."""
    shape = EpisodeShape(config.loss.ways, config.loss.shots, config.loss.queries)
    return shape if isinstance(create_loss(config.loss), EpisodicLoss) else None


def count_images_per_step(config: FewShotConfig) -> int:
    episode = get_training_episode(config)
    return episode.image_count if episode else config.train.batch_size


def choose_micro_batch(config: FewShotConfig, backbone: Backbone) -> int:
    """The images that a device takes at once. Refuses a batch that cannot be split."""
    episode = get_training_episode(config)
    name = "loss.ways × (loss.shots + loss.queries)" if episode else "train.batch_size"
    devices.check_batch_size(name, count_images_per_step(config))
    return get_micro_batch_size(config, backbone, episode.image_count if episode else None)


def create_learner(
    config: FewShotConfig, backbone: Backbone, class_count: int, steps_per_epoch: int
) -> Learner:
    class_count = max(class_count, config.loss.class_count or 0)
    model = FewShotModel(fsdp.shard_blocks(config, backbone), create_loss(config.loss), class_count)
    objective = Objective(config, model, backbone)
    trainer = Trainer(
        objective.preprocess_batch,
        objective.compute_loss,
        create_optimizer(config, steps_per_epoch),
        choose_micro_batch(config, backbone),
    )
    return Learner(config, backbone, model, trainer)
