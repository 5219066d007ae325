"""The shipped train steps: fast options, memory, and lowering for a TPU."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from ieam_jax.models.resnet import ResNet
from ieam_jax.models.vit import ViT
from ieam_jax.runtime import targets
from ieam_jax.tools import synthetic
from ieam_jax.tools.scaling import measure
from tests.helpers import load_config, relative_error


def test_frozen_blocks_are_unchanged_despite_an_l2_penalty(toy):
    config = toy.config("released", fast__on=True, fast__frozen_blocks=0.5)
    learner = synthetic.create_learner(config)
    state = learner.init_state()
    before = jax.tree.map(np.array, state.params["backbone"])
    after = learner.step(state, synthetic.create_batch(config))[0].params["backbone"]
    moved = {x for x in before if relative_error(*(ravel_pytree(y[x])[0] for y in (after, before)))}
    assert moved == {"block_1", "final_norm"}


@pytest.mark.parametrize("network", [ViT(16, 2, 2, 24, 4, 8), ResNet(18)])
@pytest.mark.slow
def test_remat_changes_no_gradient(small_resnets, network):
    images = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype(np.float32)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), images, train=False))
    rng = np.random.default_rng(1)
    variables = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), shapes)

    def traced(remat):
        def loss(variables):
            apply = network.clone(remat=remat).apply
            features, statistics = apply(variables, images, train=True, mutable="batch_stats")
            return jax.numpy.sin(features).sum(), statistics

        return jax.jit(jax.grad(loss, has_aux=True)).trace(variables)

    plain, again = traced(False), traced(True)
    results = (ravel_pytree(x.lower().compile()(variables))[0] for x in (again, plain))
    assert relative_error(*results) < 1e-5
    products = [sum(map(str(x.jaxpr).count, ("dot_general", "conv_gen"))) for x in (again, plain)]
    assert products[0] > products[1]


@pytest.mark.parametrize("name", ["demo", pytest.param("demo_fewshot", marks=pytest.mark.slow)])
def test_train_step_lowers_for_a_tpu(monkeypatch, name):
    monkeypatch.setattr(targets, "get_target", lambda: targets.Target("tpu"))
    config = load_config(name, {"train.precision": "bf16", "model.image_size": "16"})
    learner = synthetic.create_learner(config)
    traced = learner.step.trace(learner.get_state_shapes(), synthetic.create_batch(config))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "stablehlo.dot_general" in text
    assert "xf64" not in text
    assert ("tpu_custom_call" in text) == (name == "demo_fewshot")


@pytest.mark.slow
def test_vit_large_fits_12_gib_with_the_automatic_micro_batch(monkeypatch):
    monkeypatch.setattr(targets, "get_memory_bytes", lambda: 12 * 2**30)
    config = load_config("cub", {"train.precision": "fp32"})  # As on a T4.
    learner = synthetic.create_learner(config)
    step = learner.step.lower(learner.get_state_shapes(), synthetic.create_batch(config)).compile()
    print(learner.trainer.micro_batch, measure.get_memory_bytes(step) / 2**30)
    assert (config.train.batch_size, learner.trainer.micro_batch) == (64, 4)
    assert 4.5 < measure.get_memory_bytes(step) / 2**30 < 12
