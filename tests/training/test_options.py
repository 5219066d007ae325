"""Training options in whole steps and runs."""

import os

import jax
import numpy as np
import pytest
from flax import traverse_util
from jax.flatten_util import ravel_pytree

from ieam_jax.runs.directory import RunDirectory
from ieam_jax.training import checkpoints
from ieam_jax.weights.initial import create_backbone
from ieam_jax.zsl import objective
from tests.helpers import (
    EMBEDDINGS,
    open_zero_shot_dataset,
    read_params,
    stream_seen_batches,
    train,
)

pytestmark = pytest.mark.slow


def take_steps(toy, count, **fields):
    """The variables before and after, and the last state."""
    config = toy.config(model__zero_attribute_head=False, **fields)
    dataset = open_zero_shot_dataset("cub", toy.source, toy.splits)
    learner = objective.create_learner(config, create_backbone(config), EMBEDDINGS, 1)
    state, stream = learner.init_state(), stream_seen_batches(config, dataset, dataset.splits.train)
    start = jax.tree.map(np.array, state.variables["params"])
    for step in range(count):
        state, _ = learner.step(state, stream[step])
    return start, jax.device_get(state.variables["params"]), state


@pytest.mark.parametrize("strategy", ["pmap", "fsdp"])
def test_clipped_update_has_the_norm(toy, strategy):
    fields = {f"optimizer__{x}__rate": 1 for x in ("backbone", "attribute_head", "rotation_head")}
    fields |= {"optimizer__kind": "sgd", "optimizer__momentum": 0, "optimizer__clip_norm": 0.25}
    start, end, _ = take_steps(toy, 1, train__strategy=strategy, **fields)
    norm = np.linalg.norm(ravel_pytree(end)[0] - ravel_pytree(start)[0])
    assert norm == pytest.approx(0.25, rel=1e-3)


def test_lora_changes_only_queries_and_values_by_its_rank(toy):
    start, end, state = take_steps(toy, 3, model__lora_rank=2, optimizer__backbone__rate=0.01)
    assert jax.tree.structure(start) == jax.tree.structure(end) and "lora" not in end
    changes = traverse_util.flatten_dict(jax.tree.map(np.subtract, end, start)["backbone"])
    changed = {name: x for name, x in changes.items() if x.any()}
    assert {name[1:] for name in changed} == {("query", "kernel"), ("value", "kernel")}
    assert {np.linalg.matrix_rank(x, tol=1e-5) for x in changed.values()} == {2}
    assert ravel_pytree(state.opt_state)[0].size < ravel_pytree(start)[0].size / 10


def test_extended_run_keeps_its_horizon_and_renames_no_directory(toy, tmp_path, monkeypatch):
    fields = {"optimizer__schedule": "cosine", "model__lora_rank": 2, "select__length": False}
    fields |= {"score__gamma": 0.1, "augment__crop_area": 0.5, "rotation__all_angles": False}
    train(toy.config(train__epochs=4, optimizer__horizon_epochs=2, **fields), tmp_path / "whole")

    def rename_file(source, destination, rename=os.rename, **options):
        assert not os.path.isdir(source), source  # noqa: PTH112
        return rename(source, destination, **options)

    saved, save = [], checkpoints.Checkpoints.save
    monkeypatch.setattr(os, "rename", rename_file)
    monkeypatch.setattr(os, "replace", rename_file)
    monkeypatch.setattr(checkpoints.Checkpoints, "save", lambda *x: [saved.append(x[1]), save(*x)])
    fields |= {"train__checkpoint_minutes": 0, "train__checkpoint_count": 2}
    for epochs in 2, 4:
        train(toy.config(train__epochs=epochs, **fields), tmp_path / "parts")
    assert saved == [6, 12, 24]
    assert RunDirectory(tmp_path / "parts").read_config()[0].optimizer.horizon_epochs == 2
    whole, parts = (ravel_pytree(read_params(tmp_path / x))[0] for x in ("whole", "parts"))
    np.testing.assert_array_equal(parts, whole)
