"""Takes SGD steps from a table and from streamed images, on all devices of this process."""

import dataclasses
import json
import sys
import types
from pathlib import Path

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.runtime import devices
from ieam_jax.training import feeds
from ieam_jax.weights.initial import create_backbone
from ieam_jax.zsl import batches, objective, residency
from ieam_jax.zsl.rotation_sources import RotationSources
from tests.helpers import EMBEDDINGS, ToyCub, relative_error

STEP_COUNT = 5


def compare_with_streaming(config, table_class):
    """The relative errors of the losses and of the parameters' change."""
    dataset, backbone = prepare_dataset(config), create_backbone(config)
    split, unseen = dataset.splits.train, dataset.splits.val
    pool = RotationSources(config, dataset).create_pool(split, unseen)
    preprocessor = backbone.get_preprocessor("stretch")
    arguments = dataset, split, pool, EMBEDDINGS
    learner = objective.create_learner(config, backbone, EMBEDDINGS, 1)
    trainer = dataclasses.replace(learner.trainer, optimizer=optax.sgd(0.1))
    initial = jax.device_get(learner.init_state())
    # The default initialization gives all images nearly the same output.
    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f"), initial.params)
    initial = jax.device_get(trainer.init({"params": params}, jax.random.key(1)))

    step, expected, expected_losses = trainer.compile("shard_map"), initial, []
    for batch in batches.stream_batches(config, preprocessor, *arguments)[:STEP_COUNT]:
        expected, metrics = step(expected, devices.shard_batch(batch))
        expected_losses.append(metrics["loss"])

    images = batches.ImageIndex(preprocessor, dataset, [split], [pool])
    table = table_class(config, backbone, len(images), images.rotated_count)
    feed = feeds.Resident(
        table.build(images.load_pixels, initial.variables),
        images.get_selections(batches.sample_batches(config, *arguments), pool, table.first_rows),
    )
    compiled = types.SimpleNamespace(steps=trainer.compile(config.train.strategy, multi_step=True))
    (_, inputs), actual, losses = feed.list_dispatches(0, STEP_COUNT, 100)[0], initial, []
    for steps in range(2), range(2, STEP_COUNT):
        actual, metrics = feed.run(compiled, actual, inputs, steps)
        losses += metrics["loss"][: len(steps)].tolist()
    changes = (ravel_pytree(x.params)[0] - ravel_pytree(params)[0] for x in (actual, expected))
    return relative_error(losses, expected_losses), relative_error(*changes)


if __name__ == "__main__":
    config = ToyCub(Path(sys.argv[1])).config(
        fast__on=True, train__batch_size=32, rotation__sources="seen,unseen"
    )
    classes = residency.PixelTable, residency.TokenTable
    print(json.dumps([compare_with_streaming(config, x) for x in classes]))
