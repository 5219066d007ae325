"""The references and the special cases against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import scipy.special
import scipy.stats

from ieam_jax import kernels
from ieam_jax.kernels import autotuning
from ieam_jax.kernels.attention import attention, cudnn, cudnn_padded
from ieam_jax.kernels.dense import dense, xla
from ieam_jax.kernels.mlp import pallas
from ieam_jax.kernels.operation import get_operation
from ieam_jax.kernels.pooling import max_pool
from ieam_jax.models.vit import ViT
from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference
from tests.helpers import relative_error


def generate(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_vit_of_references_equals_numpy():
    names = "attention", "dense", "mlp", "normalization"
    settings = kernels.Settings(tuple((name, "reference") for name in names))
    vit = ViT(16, 2, 2, 24, 4, 8, kernel_settings=settings)
    tensors, images = reference.random_tensors(vit), generate(2, 8, 8, 3)
    traced = jax.jit(lambda x: vit.apply(x, images, train=False)).trace(
        variables := ViTBackbone(vit).convert(tensors.__getitem__)
    )
    assert all(f"{name}_reference" in str(traced.jaxpr) for name in names)
    expected = [reference.vit_features(tensors, image, heads=2) for image in images]
    assert relative_error(traced.lower().compile()(variables), expected) < 1e-5


@pytest.mark.parametrize("implementation", ["reference", "cpu", "xla"])
def test_attention_with_logits_that_overflow_exp(implementation):
    query, key, value = generate(3, 2, 4, 1, 8)
    run = autotuning.with_gradients(lambda *x: attention(*x, implementation=implementation))
    y, gradients = jax.jit(run)(value, 100 * query, 100 * key, value)
    assert all(np.isfinite(x).all() for x in gradients)
    indices = np.einsum("bqhd,bkhd->bqk", query, key).argmax(-1)[..., None, None]
    np.testing.assert_allclose(y, np.take_along_axis(value, indices, axis=1), atol=1e-5)


@pytest.mark.parametrize("module", [cudnn, cudnn_padded])
def test_cudnn_wrappers_with_xla_in_place_of_cudnn(monkeypatch, module):
    monkeypatch.setattr(cudnn, "call_cudnn", jax.nn.dot_product_attention)
    actual, expected = (
        jax.jit(autotuning.with_gradients(function))(*generate(4, 2, 5, 2, 8))
        for function in (
            lambda *x: module.apply(*x, precision=None),
            lambda *x: attention(*x, implementation="reference"),
        )
    )
    assert max(jax.tree.leaves(jax.tree.map(relative_error, actual, expected))) < 1e-5


@pytest.mark.parametrize("implementation", get_operation("pooling").implementations)
def test_pooling_by_hand(implementation):
    def pool(x):
        return max_pool(x, jnp.array([1.0, -1.0]), implementation=implementation)

    image = np.float32([[[[1, 5], [3, 2]], [[3, 2], [0, 7]]]])
    y, (gradient,) = autotuning.with_gradients(pool)(np.ones((1, 1, 1, 2), np.float32), image)
    assert y.ravel().tolist() == [3, 2]
    # Both channels have a tie, and its first element gets the gradient.
    assert gradient.reshape(4, 2).T.tolist() == [[0, 1, 0, 0]] * 2


def test_kernels_gelu_is_exact_in_fp32():
    x = np.linspace(-12, 12, 20_001, dtype=np.float32)
    y, slope = jax.jit(pallas.compute_gelu)(x)
    cdf = scipy.special.ndtr(x.astype(float))
    np.testing.assert_allclose(y, x * cdf, atol=1e-6)
    np.testing.assert_allclose(slope, cdf + x * scipy.stats.norm.pdf(x), atol=1e-6)


@pytest.mark.parametrize("gradient_scale", [2.0**-40, 2.0**20])
@pytest.mark.parametrize("is_emulated", [True, False])
def test_fp8_equals_matmuls_of_rounded_operands(gradient_scale, is_emulated):
    x, kernel, dy = generate(8, 16), 0.05 * generate(16, 4, seed=1), generate(8, 4, seed=2)
    x[0, 0] = 1000  # It saturates at 448, where a plain cast would give NaN.

    def run(x, kernel):
        bias = jnp.zeros(4)
        if is_emulated:
            return dense(x, kernel, bias, fp8=True, implementation="reference")
        return xla.apply(x, kernel, bias, precision=None, fp8=True)

    y, (dx, dkernel) = jax.jit(autotuning.with_gradients(run))(gradient_scale * dy, x, kernel)
    x8 = x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(float)
    kernel8 = (16 * kernel).astype(ml_dtypes.float8_e4m3fn).astype(float) / 16
    dy8 = gradient_scale * dy.astype(ml_dtypes.float8_e5m2).astype(float)
    for actual, expected in (y, x8 @ kernel8), (dx, dy8 @ kernel8.T), (dkernel, x8.T @ dy8):
        assert relative_error(actual, expected) < 1e-6
