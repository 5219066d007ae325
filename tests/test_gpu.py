"""The paths that only an NVIDIA GPU takes. Run them with -m gpu."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from ieam_jax import kernels
from ieam_jax.models.vit import ViT
from ieam_jax.runtime import memory, targets
from ieam_jax.runtime.precision import has_fast_bf16
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference
from tests.helpers import read_metrics, relative_error, train
from tests.models.test_sasa import compute_errors

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("scale", [1, 12])
def test_fused_sasa_kernels(scale):
    if targets.get_target().compute_capability < targets.HOPPER:
        pytest.skip("the kernels need compute capability 9.0")
    actual = compute_errors("scalar", scale=scale, fused=True)
    assert actual.pop("output") < 1e-5
    assert max(actual.values()) < (1e-5 if scale == 1 else 5e-3)


@pytest.mark.parametrize("similarity", ["scalar", "matmul"])
def test_sasa_without_the_kernels(similarity):
    assert max(compute_errors(similarity).values()) < 1e-5


@pytest.mark.parametrize("size", [12, 56])  # 10 tokens, and 197.
def test_vit_in_fp32_and_with_cudnn_attention(size):
    vit = ViT(width=128, depth=2, heads=2, mlp_width=64, patch_size=4, image_size=size)
    tensors = reference.random_tensors(vit)
    variables = ViTBackbone(vit).convert(tensors.__getitem__)
    images = np.random.default_rng(1).normal(size=(3, size, size, 3)).astype(np.float32)

    def run(dtype):
        attention = "cudnn" if dtype == jnp.bfloat16 and has_fast_bf16() else "auto"
        settings = kernels.Settings((("attention", attention),))

        def loss(variables):
            features = vit.clone(dtype=dtype, kernel_settings=settings).apply(
                variables, images, train=True
            )
            return jnp.sin(features).sum(), features

        with kernels.autotune(training=True):
            lowered = jax.jit(jax.grad(loss, has_aux=True)).lower(variables)
        gradients, features = lowered.compile()(variables)
        return features, ravel_pytree(gradients)[0], "cudnn" in lowered.as_text()

    exact, fast = run(jnp.float32), run(jnp.bfloat16)
    expected = [reference.vit_features(tensors, image, heads=2) for image in images]
    assert (exact[2], fast[2]) == (False, has_fast_bf16())
    assert relative_error(exact[0], expected) < 1e-5
    assert relative_error(fast[0], expected) < 2e-2
    assert relative_error(fast[1], exact[1]) < 5e-2


def test_run_from_resident_images_equals_a_streamed_one(toy, tmp_path, monkeypatch, capsys):
    config = toy.few_shot(train__epochs=2)
    assert train(config, tmp_path / "resident")["devices"]["platform"] == "gpu"
    assert "Keeping the base images" in capsys.readouterr().err
    monkeypatch.setattr(memory, "get_dataset_budget_bytes", lambda: 0)
    train(config, tmp_path / "streamed")
    actual, expected = (
        [entry["loss"] for entry in read_metrics(tmp_path / name) if "loss" in entry]
        for name in ("resident", "streamed")
    )
    assert relative_error(actual, expected) < 1e-3
    assert np.isfinite(load_classifier(tmp_path / "resident" / "model").features).all()
