"""Computes few-shot SGD updates and episodes on however many devices this process has."""

import dataclasses
import pickle
import sys
from pathlib import Path

import jax
import numpy as np
import optax

from ieam_jax.fewshot import batches, evaluation, heads, objective
from ieam_jax.fewshot.episodes import EpisodeShape
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.weights.initial import create_backbone
from tests.helpers import ToyCub, encode_jpeg

CASES = [("baseline++", "pmap"), ("prototypical", "pmap"), ("prototypical", "shard_map")]


def compute(directory):
    toy, results = ToyCub(directory), {}
    for index in range(80):  # On classes that differ, the gradient would vanish.
        toy.write_image(index, encode_jpeg([128] * 3, index))
    (toy.images / toy.paths[0]).unlink()  # 39 base images do not split evenly over the devices.
    for kind, strategy in CASES:
        config = toy.few_shot(loss__kind=kind, network__dropout_at="blocks")
        backbone = create_backbone(config)
        network = backbone.network.clone(depth=2, attention=kind == "baseline++")
        learner = objective.create_learner(
            config, dataclasses.replace(backbone, network=network), 4, 1
        )
        trainer = dataclasses.replace(learner.trainer, optimizer=optax.sgd(0.01))
        start = jax.device_get(learner.init_state().variables)
        dataset = prepare_dataset(config)
        _, batch = batches.create_feed(
            config, backbone, dataset, dataset.splits.base
        ).list_dispatches(0, 1, 1)[0]
        state, metrics = trainer.compile(strategy)(trainer.init(start, jax.random.key(1)), batch)
        change = jax.tree.map(np.subtract, jax.device_get(state.variables), start)
        results[kind, strategy] = change | {"loss": float(metrics["loss"])}
    features, labels = np.random.default_rng(0).normal(size=(40, 16)), np.arange(40) % 4
    results["episodes"] = evaluation.episode_accuracies(
        heads.BaselinePlusPlus(epochs=5), features, labels, EpisodeShape(3, 2, 5), 10
    )
    return results


if __name__ == "__main__":
    Path(sys.argv[1], "results").write_bytes(pickle.dumps(compute(Path(sys.argv[1]))))
