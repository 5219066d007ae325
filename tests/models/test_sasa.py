"""The SASA layer against a literal loop over pixels."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from ieam_jax import kernels
from ieam_jax.kernels.local_attention import cpu_loops
from ieam_jax.models.sasa import SASA, SIMILARITIES
from tests.helpers import relative_error

FEATURES, HEADS = 8, 2


def compute_literal_formula(params, image, similarity, softmaxes=None):
    """One image, in NumPy. It takes complex numbers too, which gives exact derivatives."""
    features = params["query"].shape[1]
    size, groups = len(params["rows"]), HEADS if similarity == "matmul" else 1
    padded = np.pad(image, [(size // 2, size // 2)] * 2 + [(0, 0)])
    y = np.zeros((*image.shape[:2], features), image.dtype)
    for i, j in np.ndindex(image.shape[:2]):
        q, logits, values = image[i, j] @ params["query"], [], []
        for a, b in np.ndindex(size, size):
            x = padded[i + a, j + b]
            k = x @ params["key"]
            halves = [
                params["rows"][a].reshape(groups, -1),
                params["columns"][b].reshape(groups, -1),
            ]
            r = np.concatenate(halves, axis=1).ravel()
            if similarity == "matmul":
                logit = (q * k + q * r).reshape(HEADS, -1).sum(axis=1).repeat(FEATURES // HEADS)
            elif similarity == "scalar":
                logit = q * k + q * r
            elif similarity == "additive":
                logit = q * (q + k) + q * r
            else:
                logit = q * (q + k) * (x @ params["priority"]) + q * r
            logits.append(logit)
            values.append(x @ params["value"])
        weights = np.exp(logits - np.real(logits).max(axis=0))
        if softmaxes is not None:
            softmaxes[:, :, i, j] = (weights / weights.sum(axis=0)).reshape(size, size, -1)
        y[i, j] = (weights * values).sum(axis=0) / weights.sum(axis=0)
    return y


def compute_errors(
    similarity, kernel_size=3, shape=(4, 5), dtype=jnp.float32, scale=1, fused=False
):
    """The relative errors of the output, and of each input's and parameter's gradient."""
    rng = np.random.default_rng(0)
    layer = SASA(
        64 if fused else FEATURES, kernel_size, similarity, HEADS, dtype=dtype, fused=fused
    )
    images = scale * rng.standard_normal((2, *shape, 3), np.float32)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), images)["params"]
    inputs = {name: 0.5 * rng.standard_normal(x.shape, np.float32) for name, x in shapes.items()}
    inputs["images"] = images
    dy = rng.standard_normal((2, *shape, layer.features), np.float32)

    @jax.jit
    def compute_actual(inputs):
        y, vjp_fn = jax.vjp(lambda x: layer.apply({"params": x}, x["images"]), inputs)
        return y, vjp_fn(dy.astype(dtype))[0]

    def expected(inputs):
        return np.stack(
            [
                compute_literal_formula(inputs, x.astype(complex), similarity)
                for x in inputs["images"]
            ]
        )

    y, gradients = compute_actual(inputs)
    assert y.dtype == dtype
    actual = {"output": relative_error(y, expected(inputs).real)}
    for name, gradient in gradients.items():
        directions = rng.normal(size=(3, *gradient.shape))
        slopes = [
            (expected(inputs | {name: inputs[name] + 1e-20j * step}).imag * dy).sum() / 1e-20
            for step in directions
        ]
        error = (directions * np.asarray(gradient)).reshape(3, -1).sum(axis=1) - slopes
        assert np.isfinite(error).all()
        actual[name] = np.linalg.norm(error) / max(np.linalg.norm(slopes), 1)
    return actual


@pytest.mark.parametrize("similarity", SIMILARITIES)
def test_values_and_gradients(similarity):
    assert max(compute_errors(similarity).values()) < 1e-5


@pytest.mark.parametrize(
    ("similarity", "kernel_size", "shape"),
    [
        ("scalar", 1, (2, 3)),
        ("scalar", 5, (6, 2)),
        pytest.param("priority", 5, (6, 2), marks=pytest.mark.slow),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in itertools.product(("scalar", "matmul"), (5, 7), [(1, 1), (3, 8)])
        ),
    ],
)
@pytest.mark.slow
def test_other_kernels_and_shapes(similarity, kernel_size, shape):
    assert max(compute_errors(similarity, kernel_size, shape).values()) < 1e-5


@pytest.mark.parametrize("similarity", ["additive", "matmul", "priority"])
@pytest.mark.slow
def test_bf16(similarity):
    assert max(compute_errors(similarity, dtype=jnp.bfloat16).values()) < 5e-2


@pytest.mark.parametrize("similarity", ["scalar", "priority", "matmul"])
def test_logits_that_overflow_exp(similarity):
    actual = compute_errors(
        similarity, scale=12
    )  # Logits reach several hundred, and exp ends at 88.
    assert actual.pop("output") < 1e-5
    assert max(actual.values()) < 5e-3


@pytest.mark.slow
@pytest.mark.parametrize("similarity", ["scalar", "priority"])
@pytest.mark.parametrize("scale", [1, 12])
def test_fused_kernels(similarity, scale):
    """On a CPU, Pallas interprets them."""
    actual = compute_errors(similarity, scale=scale, fused=True)
    assert actual.pop("output") < 1e-5
    assert max(actual.values()) < (1e-5 if scale == 1 else 5e-3)


@pytest.mark.parametrize(
    ("implementation", "similarity", "scale"),
    [
        ("reference", "priority", 1),
        ("reference", "matmul", 1),
        pytest.param("reference", "additive", 1, marks=pytest.mark.slow),
        pytest.param("xla", "priority", 12, marks=pytest.mark.slow),
    ],
)
def test_other_implementations_equal_the_literal_formula(implementation, similarity, scale):
    with kernels.use_settings(kernels.Settings((("local_attention", implementation),))):
        assert max(compute_errors(similarity, scale=scale).values()) < (
            1e-5 if scale == 1 else 5e-3
        )


@pytest.mark.parametrize("similarity", ["priority", "matmul"])
def test_sasa_returns_attention_weights(similarity):
    layer = SASA(FEATURES, 3, similarity, HEADS)
    image = np.random.default_rng(0).standard_normal((1, 2, 4, 3), np.float32)
    init = jax.jit(lambda key: layer.init(key, image, mutable=True))
    variables, expected = jax.device_get(init(jax.random.key(0))), np.zeros((3, 3, 2, 4, FEATURES))
    compute_literal_formula(variables["params"], image[0], similarity, expected)
    np.testing.assert_allclose(variables["intermediates"]["attention"][0][0], expected, atol=1e-5)


def test_additive_and_scalar_layers_compute_the_same_function():
    image = np.random.default_rng(0).standard_normal((1, 4, 5, 3), np.float32)
    layer = SASA(FEATURES, 3, "scalar")
    actual, variables = jax.jit(layer.init_with_output)(jax.random.key(0), image)
    expected = compute_literal_formula(jax.device_get(variables["params"]), image[0], "additive")
    assert relative_error(actual[0], expected) < 1e-5


def test_padding_takes_part_in_the_softmax():
    one = np.ones((1, 2))
    params = {"query": one, "key": one, "value": one}
    params |= {"rows": np.zeros((3, 1)), "columns": np.zeros((3, 1))}
    y = jax.jit(SASA(2).apply)({"params": params}, np.ones((1, 1, 1, 1)))
    np.testing.assert_allclose(y, scipy.special.softmax([1] + [0] * 8)[0], rtol=1e-6)


def test_exp_is_as_exact_as_fp32_allows():
    x = np.linspace(-20, 0.01, 100_001, dtype=np.float32)
    exp = jax.jit(cpu_loops.exp)
    np.testing.assert_allclose(exp(x), np.exp(x.astype(float)), rtol=2e-6)
    lowest, nothing = exp(jnp.array([-jnp.inf, jnp.nan]))
    assert 0 <= lowest < 1e-37
    assert np.isnan(nothing)


@pytest.mark.slow
@pytest.mark.parametrize("similarity", ["scalar", "priority", "matmul"])
def test_memory_does_not_grow_with_the_kernels_area(similarity):
    def count_temporary_bytes(kernel_size):
        layer, images = SASA(64, kernel_size, similarity), jnp.zeros((16, 42, 42, 64))
        params = jax.eval_shape(layer.init, jax.random.key(0), images)
        gradient = jax.grad(lambda *inputs: jnp.square(layer.apply(*inputs)).sum(), (0, 1))
        return (
            jax.jit(gradient).lower(params, images).compile().memory_analysis().temp_size_in_bytes
        )

    assert count_temporary_bytes(7) < 1.3 * count_temporary_bytes(3)  # The area grows 5.4 times.


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (SASA(kernel_size=2), "odd"),
        (SASA(8, fused=True), "multiple of 64"),
        (SASA(similarity="dot"), "one of"),
        (SASA(24, similarity="matmul"), "multiple of 16, not 24"),
    ],
)
def test_invalid_settings(layer, message):
    with pytest.raises(ValueError, match=message):
        layer.init(jax.random.key(0), jnp.zeros((1, 4, 4, 3)))
