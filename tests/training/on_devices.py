"""Computes SGD updates and predictions on however many devices this process has."""

import dataclasses
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from ieam_jax.config.validation import replace_values
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.inference.batched import Inference
from ieam_jax.training import fsdp
from ieam_jax.zsl import objective
from tests.helpers import (
    EMBEDDINGS,
    ToyCub,
    create_timm_backbone,
    open_zero_shot_dataset,
    stream_seen_batches,
)


def set_up(directory):
    toy = ToyCub(directory)
    # SGD, because Adam would hide a gradient that is too large by a constant factor.
    config = toy.config(train__batch_size=32, model__zero_attribute_head=False)
    dataset = open_zero_shot_dataset("cub", config.data.source, config.data.splits)
    backbone = create_timm_backbone(config.model.backbone)
    learner = objective.create_learner(config, backbone, EMBEDDINGS, 1)
    trainer = dataclasses.replace(learner.trainer, optimizer=optax.sgd(0.1))
    params = jax.device_get(learner.init_state().params)
    stream = stream_seen_batches(config, dataset, dataset.splits.train)
    return config, dataset, backbone, trainer, params, stream


def compute(directory):
    config, dataset, backbone, trainer, params, stream = set_up(directory)
    results = {}
    for strategy, micro_batch in (
        ("pmap", 4),
        ("shard_map", 32 // jax.device_count()),
        ("fsdp", 4),
    ):
        state = trainer.init({"params": params}, jax.random.key(1))
        changes = {}
        if strategy == "fsdp":
            config = replace_values(config, {"train.strategy": strategy})
            sharded = objective.create_learner(config, backbone, EMBEDDINGS, 1).trainer
            changes = {
                "loss_fn": sharded.loss_fn,
                "gathers_blocks": True,
                "specs": fsdp.get_specs(state),
            }
        step = dataclasses.replace(trainer, micro_batch=micro_batch, **changes).compile(strategy)
        first, _ = step(state, stream[0])
        second, metrics = step(first, stream[1])
        split = np.arange(3, 40)
        corner = Inference(
            lambda _, x: x[:, 0, 0], backbone, backbone.get_preprocessor("stretch"), strategy
        )
        corners = []
        for size in (4, 12, 64):
            corner.batch_sizes = [size]
            corners.append(corner({}, dataset, split))
        results[strategy] = {
            "params": jax.device_get(second.params),
            "replicas": [
                np.asarray(s.data)
                for s in second.params["rotation_head"]["bias"].addressable_shards
            ],
            "kept_rows": len(second.params["rotation_head"]["kernel"].addressable_data(0)),
            "loss": float(metrics["loss"]),
            "donated": all(x.is_deleted() for x in jax.tree.leaves(first.params)),
            "corners": corners,
            "true_corners": [
                Preprocessor("stretch", 16)(dataset.read_image(n))[0, 0] for n in split
            ],
        }
    return results


if __name__ == "__main__":
    Path(sys.argv[1], "results").write_bytes(pickle.dumps(compute(Path(sys.argv[1]))))
