"""Training from resident images and from cached tokens, against streamed batches."""

import json

import numpy as np
import pytest

from ieam_jax.runtime import memory, targets
from ieam_jax.tools import synthetic
from ieam_jax.training import metric_writer
from ieam_jax.weights.initial import create_backbone
from ieam_jax.zsl import residency, rotation
from ieam_jax.zsl.residency import PixelTable, TokenTable
from tests.helpers import (
    assert_same,
    load_config,
    read_metrics,
    read_params,
    read_stdout,
    relative_error,
    start_python,
    train,
    write_images,
)
from tests.zsl.on_devices import compare_with_streaming

H100_BYTES = int(0.75 * 80e9)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("table_class", "sources", "fields"),
    [
        (TokenTable, "unseen,folder", {"data__balanced": True}),
        slow(TokenTable, "seen", {"data__flip": False, "train__micro_batch": 4}),
        slow(TokenTable, "none", {}),
        slow(PixelTable, "seen,unseen,folder", {"data__balanced": True}),
        slow(PixelTable, "none", {}),
    ],
)
@pytest.mark.slow
def test_steps_from_a_table_equal_streamed_steps(toy, tmp_path, table_class, sources, fields):
    if "folder" in sources:
        directory = write_images(tmp_path / "unlabelled", ["a.jpg", "b.jpg", "c.jpg"])
        fields = fields | {"rotation__folder": directory}
    config = toy.config(fast__on=True, rotation__sources=sources, **fields)
    assert max(compare_with_streaming(config, table_class)) < 1e-5


@pytest.mark.slow
def test_steps_from_a_table_equal_streamed_steps_on_four_devices(tmp_path):
    errors = json.loads(
        read_stdout(start_python("-m", "tests.zsl.on_devices", tmp_path, devices=4))
    )
    assert np.max(errors) < 1e-5


def test_orient_images_mirrors_before_it_rotates():
    image = np.arange(27).reshape(3, 3, 3)
    expected = [np.rot90(x, turns) for turns in range(4) for x in (image, np.fliplr(image))]
    actual = rotation.orient_images(np.stack([image] * 8), np.arange(8), flip=True)
    np.testing.assert_array_equal(actual, expected)


def choose_cub_table(step_count=11_050, rotated_count=7057, **fields):
    config = load_config("cub", {"fast.on": "True", "train.precision": "bf16"} | fields)
    backbone = create_backbone(config)
    return residency.choose_table(config, backbone, 7057, rotated_count, step_count)


@pytest.mark.slow
def test_choice_of_table_follows_memory_and_run_length(monkeypatch):
    monkeypatch.setattr(targets, "is_cpu", lambda: False)
    monkeypatch.setattr(targets, "get_memory_bytes", lambda: H100_BYTES)
    table = choose_cub_table()
    assert table.name == "tokens"
    assert table.bytes_per_device == pytest.approx(7057 * 8 * 109 * 1024 * 2, rel=1e-3)
    assert choose_cub_table(rotated_count=0).first_rows[-1] == 2 * 7057
    assert choose_cub_table(step_count=500).name == "pixels"  # 32,000 uses of 56,456 rows.
    assert choose_cub_table(step_count=20) is None
    monkeypatch.setattr(targets, "get_memory_bytes", lambda: 24 * 2**30)
    assert choose_cub_table().name == "pixels"
    monkeypatch.setattr(targets, "get_memory_bytes", lambda: 8 * 2**30)
    assert choose_cub_table() is None  # The train state leaves too little.


@pytest.mark.parametrize(("host_bytes", "is_cached"), [(51e9, True), (50e9, False)])
def test_cpu_caches_tokens_within_a_quarter_of_its_memory(monkeypatch, host_bytes, is_cached):
    monkeypatch.setattr(memory, "get_host_memory_bytes", lambda: host_bytes)
    assert (choose_cub_table() is not None) == is_cached


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dispatch_does_not_copy_the_table(toy, precision):
    config = toy.config(fast__on=True, train__epochs=50, train__precision=precision)
    training = synthetic.build_training(config, abstract=True)
    table = training.feed.examples["tokens"]
    analysis = training.lower().compile().memory_analysis()
    assert analysis.temp_size_in_bytes < table.size * table.dtype.itemsize / 4


@pytest.mark.slow
def test_synthetic_training_runs_with_real_arrays(toy):
    for config in toy.config(fast__on=True, train__epochs=50), toy.few_shot():
        training = synthetic.build_training(config, image_count=16)
        step_count, inputs = training.feed.list_dispatches(0, 3, 3)[0]
        state = training.learner.init_state()
        state, metrics = training.feed.run(training.learner, state, inputs)
        assert int(state.step) == step_count == (3 if training.residency == "tokens" else 1)
        assert (np.ravel(metrics["loss"])[:step_count] > 0).all()


@pytest.mark.slow
def test_cached_run_resumes_exactly_and_equals_a_streamed_run(toy, tmp_path, monkeypatch, capsys):
    config = toy.config(fast__on=True, train__epochs=5, train__checkpoint_minutes=0)
    train(config, tmp_path / "cached")
    assert capsys.readouterr().err.count("Keeping the frozen blocks' outputs") == 1

    write = metric_writer.MetricWriter.write

    def write_then_crash(self, split, step, *values):
        write(self, split, step, *values)
        if step == 8:
            raise SystemError

    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(metric_writer.MetricWriter, "write", write_then_crash)
        train(config, tmp_path / "resumed")
    train(config, tmp_path / "resumed")
    assert "Resuming the select stage" in capsys.readouterr().err
    assert_same(read_params(tmp_path / "resumed"), read_params(tmp_path / "cached"))
    assert read_metrics(tmp_path / "resumed") == read_metrics(tmp_path / "cached")

    monkeypatch.setattr(memory, "get_host_memory_bytes", lambda: 0)
    train(config, tmp_path / "streamed")
    assert "Keeping the frozen" not in capsys.readouterr().err
    losses = (
        [x["loss"] for x in read_metrics(tmp_path / name) if "loss" in x]
        for name in ("cached", "streamed")
    )
    assert relative_error(*losses) < 1e-4
