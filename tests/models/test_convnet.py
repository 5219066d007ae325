"""The few-shot networks against the paper's sizes and against plain Flax layers."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from ieam_jax.models.convnet import Block, ConvNet, lp_pool
from ieam_jax.models.convolution import Convolution
from tests.helpers import relative_error


@pytest.mark.parametrize(
    ("network", "parameters"),
    [
        (ConvNet(4), 38_720),
        (ConvNet(4, similarity="priority"), 51_200),
        (ConvNet(6), 63_936),
        (ConvNet(6, similarity="matmul"), 63_936),
        (ConvNet(6, similarity="priority"), 84_608),
        (ConvNet(4, attention=False), 113_088),
        (ConvNet(6, attention=False), 187_200),
    ],
)
def test_sizes(network, parameters):
    features, variables = jax.eval_shape(
        lambda: network.init_with_output(jax.random.key(0), jnp.zeros((2, 84, 84, 3)), train=False)
    )
    assert features.shape == (2, 1600)
    assert sum(x.size for x in jax.tree.leaves(variables["params"])) == parameters


@pytest.mark.parametrize(("name", "variance"), [("default", 1 / (3 * 64)), ("kaiming", 2 / 64)])
def test_initial_weights(name, variance):
    network = ConvNet(2, similarity="priority", priority_init=name)
    init = jax.jit(lambda key: network.init(key, jnp.zeros((1, 4, 4, 3)), train=False))
    first, second = (block["layer"] for block in init(jax.random.key(0))["params"].values())
    assert second["priority"].var() == pytest.approx(variance, rel=0.1)
    assert first["query"].var() == pytest.approx(2 / 64, rel=0.3)  # By fan-out, not fan-in.
    assert first["rows"].var() == pytest.approx(1, rel=0.4)


@pytest.mark.parametrize("kind", ["max", "lp", None])
def test_block_equals_plain_layers(kind):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 7, 4, 2), np.float32)
    params = {"norm": {name: rng.standard_normal(64, np.float32) for name in ("scale", "bias")}}
    params["layer"] = {"kernel": rng.standard_normal((3, 3, 2, 64), np.float32)}
    params["layer"]["bias"] = rng.standard_normal(64, np.float32)
    stats = {"mean": np.ones(64, np.float32), "variance": np.full(64, 2, np.float32)}
    block = Block(Convolution(64, 3), kind, None)

    def plain(params, x, train):
        y = nn.Conv(64, (3, 3)).apply({"params": params["layer"]}, x)
        mean, variance = (y.mean((0, 1, 2)), y.var((0, 1, 2))) if train else stats.values()
        new = {"mean": 0.9 + 0.1 * mean, "variance": 1.8 + 0.1 * y.var((0, 1, 2), ddof=1)}
        scale, bias = params["norm"]["scale"], params["norm"]["bias"]
        y = nn.relu((y - mean) / jnp.sqrt(variance + 1e-5) * scale + bias)
        if kind == "max":
            y = nn.max_pool(y, (2, 2), (2, 2))
        if kind == "lp":
            y = jnp.sqrt(4 * nn.avg_pool(y**2, (2, 2), (2, 2)) + 1e-30)
        return y, new if train else stats

    def ours(params, x, train):
        variables = {"params": params, "batch_stats": {"norm": stats}}
        y, new = block.apply(variables, x, train=train, mutable="batch_stats")
        return y, new["batch_stats"]["norm"]

    def everything(function):
        y, vjp_fn, new = jax.vjp(lambda *inputs: function(*inputs, True), params, x, has_aux=True)
        return y, new, *vjp_fn(jnp.cos(y)), function(params, x, False)

    for actual, expected in zip(
        *(jax.jit(lambda f=f: everything(f))() for f in (ours, plain)), strict=True
    ):
        assert relative_error(ravel_pytree(actual)[0], ravel_pytree(expected)[0]) < 1e-5


def test_lp_pooling_by_hand():
    assert lp_pool(jnp.array([[[[3.0], [4]], [[5], [0]]]]), 3).item() == pytest.approx(6)


@pytest.mark.parametrize("dropout_at", ["end", "blocks"])
def test_dropout(dropout_at):
    x = np.random.default_rng(0).standard_normal((8, 16, 16, 3), np.float32)

    @jax.jit
    def features(key):
        networks = [ConvNet(2, False, dropout=rate, dropout_at=dropout_at) for rate in (0, 0.3)]
        variables = networks[0].init(key, x, train=False)
        return [
            network.apply(variables, x, train=train, rngs={"dropout": key}, mutable="batch_stats")[
                0
            ]
            for train in (True, False)
            for network in networks
        ]

    complete, dropped, *at_test_time = features(jax.random.key(0))
    np.testing.assert_array_equal(*at_test_time)
    assert 0.27 < np.mean(dropped[complete > 1] == 0) < 0.35
    kept = dropped > 0
    assert np.allclose(dropped[kept], complete[kept] / 0.7, atol=1e-5) == (dropout_at == "end")
