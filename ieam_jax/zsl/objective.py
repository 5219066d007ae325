"""The zero-shot training batch and loss, as pure functions for the train step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float

from ieam_jax.config.zero_shot_schema import ANGLES, ZeroShotConfig
from ieam_jax.runtime import prng
from ieam_jax.training import fsdp
from ieam_jax.training.augment import crop_and_jitter, random_flip
from ieam_jax.training.batch_sizes import get_micro_batch_size
from ieam_jax.training.device_tables import take_rows
from ieam_jax.training.learner import Learner
from ieam_jax.training.optimizer import create_optimizer
from ieam_jax.training.step import Metrics, Trainer
from ieam_jax.weights.backbone import Backbone, Variables
from ieam_jax.zsl import rotation
from ieam_jax.zsl.losses import create_loss
from ieam_jax.zsl.model import ZeroShotModel


@dataclasses.dataclass(frozen=True)
class Objective:
    """The class loss on labelled images plus the rotation loss on rotated ones.

    Both kinds are rows of one batch, which the step may slice anywhere. Each row has a weight for
    either loss, such that a mean over all rows is the mean over the rows that the loss is for.
    """

    config: ZeroShotConfig
    model: ZeroShotModel
    backbone: Backbone
    embeddings: Float[np.ndarray, "seen_classes attributes"]

    def select_batch(
        self, tables: dict[str, Array], selections: dict[str, Array]
    ) -> dict[str, Array]:
        """`selections` is a batch with each image replaced by its first row's index in a table."""
        if "tokens" in tables:  # The rows to read depend on the step's random flips.
            return selections | tables
        names = [name for name in ("images", "unlabelled") if name in selections]
        return selections | {name: take_rows(tables["pixels"], selections[name]) for name in names}

    def preprocess_batch(
        self, batch: dict[str, Array], key: Array, device: Array
    ) -> dict[str, Array]:
        name = "tokens" if "tokens" in batch else "images"
        augment = self._read_tokens if name == "tokens" else self._augment_images
        class_key, rotation_key = jax.random.split(key)
        inputs, quarter_turns = augment(batch, class_key, rotation_key, device)
        labels, labelled = batch["labels"], len(batch["labels"])
        total, is_labelled = len(inputs), jnp.arange(len(inputs)) < labelled
        return {
            name: inputs,
            "labels": jnp.pad(labels, (0, len(quarter_turns))),
            "targets": jnp.pad(batch["targets"], [(0, len(quarter_turns)), (0, 0)]),
            "quarter_turns": jnp.pad(quarter_turns, (labelled, 0)),
            "class_weights": is_labelled * (total / labelled),
            "rotation_weights": ~is_labelled * (total / max(len(quarter_turns), 1)),
        }

    def compute_loss(
        self, variables: Variables, rows: dict[str, Array]
    ) -> tuple[Array, Metrics, Any]:
        if "tokens" in rows:
            inputs = rows["tokens"]
            start_block = self.backbone.frozen_block_count
        else:
            inputs, start_block = self.backbone.normalise(rows["images"]), 0
        outputs: Any = self.model.apply(
            variables, inputs, train=True, start_block=start_block, mutable="batch_stats"
        )
        (predicted, rotation_logits), updated = outputs
        loss_fn = create_loss(self.config.loss)
        class_losses = loss_fn(predicted, rows["targets"], rows["labels"], self.embeddings)
        class_loss = jnp.mean(rows["class_weights"] * class_losses)
        loss, metrics = self.config.loss.weight * class_loss, {"class_loss": class_loss}
        if self.config.rotation.sources != "none":
            weights, quarter_turns = rows["rotation_weights"], rows["quarter_turns"]
            losses = optax.softmax_cross_entropy_with_integer_labels(rotation_logits, quarter_turns)
            metrics["rotation_loss"] = jnp.mean(weights * losses)
            metrics["rotation_accuracy"] = 100 * jnp.mean(
                weights * (rotation_logits.argmax(-1) == quarter_turns)
            )
            loss += self.config.rotation.weight * metrics["rotation_loss"]
        return loss, metrics, updated.get("batch_stats", {})

    def _augment_images(
        self, batch: dict[str, Array], class_key: Array, rotation_key: Array, device: Array
    ) -> tuple[Array, Array]:
        """The labelled and then the rotated images, and the latter's quarter turns."""
        flip, images = self.config.data.flip, batch["images"]
        if (settings := self.config.augment).is_on:
            class_key, crop_key = jax.random.split(class_key)
            keys = prng.split_per_image(crop_key, len(images), device * len(images))
            size, shapes = images.shape[1], jnp.full((len(images), 2), images.shape[1])
            images = crop_and_jitter(
                images, shapes, keys, size, settings.crop_area, settings.jitter
            )
        if flip:
            images = random_flip(images, class_key, device * len(images))
        if (unlabelled := batch.get("unlabelled")) is None:
            return images, jnp.zeros(0, int)
        if self.config.rotation.all_angles:
            rotated, quarter_turns = rotation.rotation_batch(
                unlabelled, rotation_key, flip=flip, first_index=device * len(unlabelled)
            )
        else:
            variants, quarter_turns = self._draw_variants(len(unlabelled), rotation_key, device)
            rotated = rotation.orient_images(unlabelled, variants, flip=flip)
        return jnp.concatenate([images, rotated]), quarter_turns

    def _read_tokens(
        self, batch: dict[str, Array], class_key: Array, rotation_key: Array, device: Array
    ) -> tuple[Array, Array]:
        """`_augment_images`, with each image replaced by the frozen blocks' cached output."""
        rows = batch["images"] + self._draw_flips(len(batch["images"]), class_key, device)
        quarter_turns = jnp.zeros(0, int)
        if (unlabelled := batch.get("unlabelled")) is not None:
            variants, quarter_turns = self._draw_variants(len(unlabelled), rotation_key, device)
            first_rows = unlabelled.repeat(self.config.rotation.angle_count)
            rows = jnp.concatenate([rows, first_rows + variants])
        return take_rows(batch["tokens"], rows), quarter_turns

    def _draw_variants(self, count: int, key: Array, device: Array) -> tuple[Array, Array]:
        """For each rotated row: its variant (see `rotation.orient_images`) and quarter turns."""
        if self.config.rotation.all_angles:
            quarter_turns = jnp.tile(jnp.arange(ANGLES), count)
        else:
            key, angle_key = jax.random.split(key)
            quarter_turns = rotation.draw_quarter_turns(count, angle_key, device * count)
        flips = self._draw_flips(count, key, device).repeat(self.config.rotation.angle_count)
        return flips + quarter_turns * rotation.count_flips(self.config.data.flip), quarter_turns

    def _draw_flips(self, count: int, key: Array, device: Array) -> Array:
        if not self.config.data.flip:
            return jnp.zeros(count, int)
        return rotation.draw_flips(count, key, device * count)


def create_learner(
    config: ZeroShotConfig, backbone: Backbone, embeddings: np.ndarray, steps_per_epoch: int
) -> Learner:
    """Learns the seen classes' `embeddings`, which are all that it knows of any class."""
    model = ZeroShotModel(
        fsdp.shard_blocks(config, backbone),
        attributes=embeddings.shape[1],
        head_bias=config.model.head_bias,
        zero_attribute_head=config.model.zero_attribute_head,
    )
    objective = Objective(config, model, backbone, embeddings)
    trainer = Trainer(
        objective.preprocess_batch,
        objective.compute_loss,
        create_optimizer(config, steps_per_epoch),
        get_micro_batch_size(config, backbone),
        select_fn=objective.select_batch,
    )
    return Learner(config, backbone, model, trainer)
