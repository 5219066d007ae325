"""Gathering one ViT block at a time, against the replicated step and a gather of all blocks."""

import dataclasses
import json
import sys

import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from ieam_jax.models.vit import ViT
from ieam_jax.tools import synthetic
from ieam_jax.training import fsdp
from ieam_jax.weights.families.vit import ViTBackbone
from ieam_jax.zsl import objective
from tests.helpers import load_config, read_stdout, relative_error, start_python

pytestmark = pytest.mark.slow

WIDTH, DEPTH = 128, 6


def measure_step(strategy, precision, *, by_block):
    """One SGD step's parameter change, temporary memory and matmul count."""
    fields = {"train.strategy": strategy, "train.batch_size": "32", "model.image_size": "8"}
    config = load_config("cub", fields | {"model.zero_attribute_head": "False"})
    backbone = ViTBackbone(ViT(WIDTH, DEPTH, 2, 4 * WIDTH, 8, 8))
    with pytest.MonkeyPatch.context() as patch:
        if not by_block:
            patch.setattr(fsdp, "shard_blocks", lambda _, backbone: backbone.network)
        learner = objective.create_learner(
            config, backbone.with_precision(precision), synthetic.create_embeddings(), 1
        )
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: rng.normal(0, 0.1, x.shape).astype("f"), learner.get_state_shapes().params
    )
    trainer = dataclasses.replace(learner.trainer, optimizer=optax.sgd(1.0))
    state = jax.device_get(trainer.init({"params": params}, jax.random.key(0)))
    if strategy == "fsdp":
        trainer = dataclasses.replace(trainer, specs=fsdp.get_specs(state))
    batch = synthetic.create_batch(config)
    traced = trainer.compile(strategy).trace(state, batch)
    step = traced.lower().compile()
    change = ravel_pytree(jax.device_get(step(state, batch)[0].params))[0] - ravel_pytree(params)[0]
    return {
        "change": np.asarray(change),
        "temp_bytes": step.memory_analysis().temp_size_in_bytes,
        "matmul_count": step.as_text().count(" dot("),
    }


def compare_steps(precision):
    """In fp32 the baseline is the replicated step, and in bf16 it gathers the blocks in fp32."""
    results = {"by_block": measure_step("fsdp", precision, by_block=True)}
    if precision == "fp32":
        results["at_once"] = measure_step("fsdp", precision, by_block=False)
        results["baseline"] = measure_step("shard_map", precision, by_block=False)
    else:
        gather = fsdp.all_gather_params
        fsdp.all_gather_params = lambda shards, specs, *_: gather(shards, specs)
        results["baseline"] = measure_step("fsdp", precision, by_block=True)
    expected = results["baseline"]["change"]
    for result in results.values():
        result["error"] = relative_error(result.pop("change"), expected)
    return results


def compare_on_four_devices(precision):
    return json.loads(
        read_stdout(start_python("-m", "tests.training.test_fsdp", precision, devices=4))
    )


def test_gathering_by_block_gives_the_same_update_in_less_memory():
    results = compare_on_four_devices("fp32")
    by_block, at_once = results["by_block"], results["at_once"]
    assert max(by_block["error"], at_once["error"]) < 1e-5
    assert by_block["temp_bytes"] < at_once["temp_bytes"] / 2
    assert 0 < by_block["matmul_count"] <= at_once["matmul_count"]


def test_gathering_in_bf16_changes_no_update():
    assert compare_on_four_devices("bf16")["by_block"]["error"] < 1e-6


if __name__ == "__main__":
    print(json.dumps(compare_steps(sys.argv[1])))
