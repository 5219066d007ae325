"""The step on 1 and 4 devices, under each strategy, against one plain gradient."""

import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from ieam_jax.errors import UserError
from ieam_jax.runtime.precision import get_compute_dtype
from ieam_jax.training.batch_sizes import choose_micro_batch_size
from tests.helpers import read_stdout, relative_error, start_python
from tests.training import on_devices


@pytest.fixture(scope="module")
def computed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("four")
    four = start_python("-m", "tests.training.on_devices", directory, devices=4)
    one = on_devices.compute(tmp_path_factory.mktemp("one"))
    read_stdout(four)
    return {1: one, 4: pickle.loads((directory / "results").read_bytes())}


@pytest.fixture(scope="module")
def plain_sgd(tmp_path_factory):
    *_, trainer, start, stream = on_devices.set_up(tmp_path_factory.mktemp("plain"))
    params = start
    loss_and_gradient = jax.jit(
        jax.value_and_grad(lambda p, x: trainer.loss_fn({"params": p}, x)[0])
    )
    for step in range(2):
        rows = trainer.preprocess_fn(stream[step], jax.random.fold_in(jax.random.key(1), step), 0)
        loss, gradients = loss_and_gradient(params, rows)
        params = jax.tree.map(lambda value, gradient: value - 0.1 * gradient, params, gradients)
    return ravel_pytree(start)[0], ravel_pytree(params)[0], float(loss)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["pmap", "shard_map", "fsdp"])
@pytest.mark.parametrize("count", [1, 4])
class TestOnDevices:
    def test_sgd_updates_are_equal(self, computed, plain_sgd, count, strategy):
        start, end, loss = plain_sgd
        actual = computed[count][strategy]
        assert relative_error(ravel_pytree(actual["params"])[0] - start, end - start) < 1e-4
        assert actual["loss"] == pytest.approx(loss, rel=1e-4)
        assert len(actual["replicas"]) == count
        assert all((replica == actual["replicas"][0]).all() for replica in actual["replicas"])

    def test_only_fsdp_splits_matrices(self, computed, count, strategy):
        complete = computed[1]["pmap"]["kept_rows"]
        assert computed[count][strategy]["kept_rows"] == complete // count ** (strategy == "fsdp")

    def test_state_is_donated(self, computed, count, strategy):
        assert computed[count][strategy]["donated"]

    def test_inference_counts_every_image_once(self, computed, count, strategy):
        actual = computed[count][strategy]
        for corners in actual["corners"]:
            np.testing.assert_array_equal(corners, actual["true_corners"])


def test_micro_batches():
    assert choose_micro_batch_size(64, token_count=197, requested=None) == 4
    assert choose_micro_batch_size(64, token_count=17, requested=None) == 64
    assert choose_micro_batch_size(7, token_count=1370, requested=None) == 1
    assert choose_micro_batch_size(64, token_count=197, requested=None, max_batch_size=20) == 16
    with pytest.raises(UserError, match="Use one of 1, 2, 4, 8"):
        choose_micro_batch_size(8, token_count=197, requested=3)


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("gpu", "7.5", jnp.float32),
        ("gpu", "9.0", jnp.bfloat16),
        ("gpu", "12.0", jnp.bfloat16),
        ("tpu", None, jnp.bfloat16),
    ],
)
def test_bf16_is_used_where_it_is_fast(monkeypatch, platform, capability, expected):
    device = types.SimpleNamespace(platform=platform, device_kind="", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert get_compute_dtype("auto") == expected
    assert get_compute_dtype("fp32") == jnp.float32
