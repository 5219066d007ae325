"""ResNet's sizes, and fine-tuning it. tests/weights compares it with timm's."""

import dataclasses
import pickle
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.models import resnet
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.weights import pretrained
from ieam_jax.weights.families.resnet import ResNetBackbone
from ieam_jax.weights.initial import create_backbone
from ieam_jax.zsl import objective
from tests import reference
from tests.helpers import (
    EMBEDDINGS,
    ToyCub,
    read_stdout,
    relative_error,
    start_python,
    stream_seen_batches,
    train,
)


def save_random_checkpoint(directory, without=()):
    rng = np.random.default_rng(0)
    tensors = {
        name: rng.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        for name, shape in ResNetBackbone(resnet.ResNet(18)).list_tensor_shapes().items()
        if name not in without
    }
    return reference.save_checkpoint(directory, tensors), tensors


@pytest.mark.parametrize(
    ("depth", "width", "parameters", "multiplications"),
    [(18, 512, 11_176_512, 1.81e9), (101, 2048, 42_500_160, 7.80e9)],
)
def test_known_sizes(depth, width, parameters, multiplications):
    network, image = resnet.ResNet(depth), jnp.zeros((1, 224, 224, 3))
    features, variables = jax.eval_shape(
        lambda: network.init_with_output(jax.random.key(0), image, train=False)
    )
    assert features.shape == (1, width)
    assert sum(x.size for x in jax.tree.leaves(variables["params"])) == parameters
    assert ResNetBackbone(network).cost.flops == pytest.approx(2 * multiplications, rel=5e-3)


def test_missing_statistic_is_named(small_resnets, tmp_path):
    with pytest.raises(UserError, match=r"missing: layer2\.0\.bn1\.running_var"):
        pretrained.port(save_random_checkpoint(tmp_path, without=["layer2.0.bn1.running_var"])[0])


@pytest.mark.slow
def test_run_starts_from_the_statistics_and_keeps_its_own(small_resnets, toy, tmp_path):
    path, tensors = save_random_checkpoint(tmp_path)
    fields = {"select__length": False, "score__gamma": 0, "train__steps": 1}
    config = toy.config(model__backbone=path, model__pretrained=True, **fields)
    results = train(config, tmp_path / "run")
    stored = load_classifier(tmp_path / "run" / "model").variables["batch_stats"]
    error = relative_error(stored["backbone"]["stem"]["norm"]["mean"], tensors["bn1.running_mean"])
    assert 0.01 < error < 0.3
    assert ieam_jax.evaluate(tmp_path / "run")["test"] == results["test"]


@mock.patch.dict(resnet.STAGES, {18: (1, 1)})
def compute_sgd_changes(directory):
    path = save_random_checkpoint(directory)[0]
    config = ToyCub(directory).config(
        model__backbone=path, train__batch_size=32, model__zero_attribute_head=False
    )
    dataset, backbone = prepare_dataset(config), create_backbone(config)
    learner = objective.create_learner(config, backbone, EMBEDDINGS, 1)
    trainer = dataclasses.replace(learner.trainer, optimizer=optax.sgd(0.01))
    start = jax.device_get(learner.init_state(pretrained.load(path)[1]).variables)
    batch = stream_seen_batches(config, dataset, dataset.splits.train)[0]
    state, _ = trainer.compile("pmap")(trainer.init(start, jax.random.key(1)), batch)
    return jax.tree.map(np.subtract, jax.device_get(state.variables), start)


@pytest.mark.slow
def test_fine_tuning_is_the_same_on_1_and_4_devices(tmp_path):
    process = start_python("-m", "tests.models.test_resnet", tmp_path / "four", devices=4)
    one = compute_sgd_changes(tmp_path / "one")
    read_stdout(process)
    four = pickle.loads((tmp_path / "four" / "changes").read_bytes())
    for name in ("params", "batch_stats"):
        assert relative_error(*(ravel_pytree(x[name]["backbone"])[0] for x in (four, one))) < 1e-3


if __name__ == "__main__":
    Path(sys.argv[1], "changes").write_bytes(pickle.dumps(compute_sgd_changes(Path(sys.argv[1]))))
