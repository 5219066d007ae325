"""Whole runs at toy size: the directory, resuming, and what is refused."""

import json
import os
import shutil
import signal

import jax
import numpy as np
import pytest

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.inference import batched
from ieam_jax.inference.batched import Inference
from ieam_jax.runs import runner
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runs.locking import claim_directory
from ieam_jax.runs.preparation import check_config
from ieam_jax.training import duration
from ieam_jax.training.interrupts import Interrupted
from ieam_jax.training.metric_writer import MetricWriter
from ieam_jax.weights.backbone import Backbone
from ieam_jax.weights.families.vit import ViTBackbone
from ieam_jax.weights.initial import create_backbone
from ieam_jax.zsl.fine_tuning import FineTuningExperiment
from tests import reference
from tests.helpers import ToyCub, assert_same, encode_jpeg, read_metrics, read_params, train


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A toy data set, the directory of an uninterrupted run on it, and the run's results."""
    directory = tmp_path_factory.mktemp("finished")
    toy = ToyCub(directory)
    return toy, directory / "run", train(toy.config(), directory / "run")


def assert_like(finished, run, results):
    _, expected_run, expected = finished
    assert_same(read_params(run), read_params(expected_run))
    assert (results["test"], results["chosen"]) == (expected["test"], expected["chosen"])


def test_run_directory_contents(finished):
    _, run, results = finished
    assert json.loads((run / "results.json").read_text()) == results
    assert list(results["test"]) == ["seen", "unseen", "harmonic", "zsl", "ausuc"]
    assert results["test"]["seen"] > 30  # Chance is 12.5.
    assert results["throughput"]["train_images_per_second"] > 0
    assert results["data"]["official"] is False
    stored = json.loads((run / "config.json").read_text())
    assert (stored["format"], stored["config"]["train"]["epochs"]) == (2, 3)
    assert list(run.glob("tensorboard/select/events.*"))
    assert (run / "checkpoints" / "final" / str(results["chosen"]["steps"])).is_dir()


@pytest.mark.slow
def test_more_epochs_and_short_batches_trace_nothing_again(toy, tmp_path, monkeypatch):
    """A function's Python body runs once per trace, and every compilation follows a trace."""
    shapes, normalise = [], Backbone.normalise
    monkeypatch.setattr(
        Backbone, "normalise", lambda self, x: shapes.append(x.shape) or normalise(self, x)
    )
    monkeypatch.setattr(batched, "list_inference_batch_sizes", lambda _: [10])  # Of 24 and 32.
    train(toy.config(), tmp_path / "run")
    # The two stages' steps, validation and the test.
    assert [shape[0] for shape in shapes] == [16, 10, 16, 10]


def test_finished_run_is_not_trained_again(finished, monkeypatch):
    toy, run, results = finished
    monkeypatch.delattr(FineTuningExperiment, "fit")
    assert train(toy.config(train__strategy="shard_map"), run) == results


def test_evaluate_needs_only_the_model_and_accepts_moved_data(finished, tmp_path):
    toy, run, results = finished
    shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    moved = str(shutil.copytree(toy.source, tmp_path / "moved"))
    again = ieam_jax.evaluate(tmp_path / "run", {"data.source": moved})
    assert (again["test"], again["data"]) == (results["test"], results["data"])
    with pytest.raises(UserError, match=r"cannot change score\.gamma"):
        ieam_jax.evaluate(run, {"score.gamma": "0.5"})


class Crash(Exception):
    pass


@pytest.mark.slow
def test_resuming_is_exact(finished, tmp_path, monkeypatch):
    config = finished[0].config(train__checkpoint_minutes=0)
    write, predict = MetricWriter.write, Inference.compute_outputs
    stops = {("select", 2): "signal", ("select", 5): "crash", ("final", 4): "signal"}

    def write_then_stop(self, split, step, *rest):
        write(self, split, step, *rest)
        stop = stops.pop((self._stage, step), None)
        if stop == "crash":
            self.flush()
            self._file.write('{"stage": "sel')
            raise Crash
        if stop == "signal":
            os.kill(os.getpid(), signal.SIGTERM)

    def stop_in_first_validation(*arguments):
        monkeypatch.setattr(Inference, "compute_outputs", predict)
        os.kill(os.getpid(), signal.SIGINT)
        return predict(*arguments)

    monkeypatch.setattr(MetricWriter, "write", write_then_stop)
    monkeypatch.setattr(Inference, "compute_outputs", stop_in_first_validation)
    for error, message in [
        (Interrupted, "saved step 2 of the select stage"),
        (Interrupted, "saved step 3 of the select stage"),
        (Crash, None),
        (Interrupted, "saved step 4 of the final stage"),
    ]:
        with pytest.raises(error, match=message):
            train(config, tmp_path / "run")
    assert_like(finished, tmp_path / "run", train(config, tmp_path / "run"))
    assert read_metrics(tmp_path / "run") == read_metrics(finished[1])
    assert len(list((tmp_path / "run" / "checkpoints" / "select").iterdir())) == 2


@pytest.mark.slow
def test_extended_run_equals_an_uninterrupted_one(finished, tmp_path):
    toy = finished[0]
    short = train(toy.config(train__epochs=2, train__steps=4), tmp_path / "run")
    assert (short["chosen"]["steps"], short["chosen"]["epochs"]) == (4, 4 / 6)
    assert_like(finished, tmp_path / "run", train(toy.config(), tmp_path / "run"))


@pytest.mark.slow
def test_run_can_be_shortened_to_its_latest_checkpoint(finished, tmp_path, monkeypatch):
    def stop_twice(self, split, step, *rest):  # As a wrapper would, that passes signals on.
        write(self, split, step, *rest)
        if step == 2:
            os.kill(os.getpid(), signal.SIGINT)
            os.kill(os.getpid(), signal.SIGINT)

    write = MetricWriter.write
    with monkeypatch.context() as patch:
        patch.setattr(MetricWriter, "write", stop_twice)
        with pytest.raises(Interrupted, match="saved step 2"):
            train(finished[0].config(train__epochs=50), tmp_path / "run")
    assert_like(finished, tmp_path / "run", train(finished[0].config(), tmp_path / "run"))


def test_another_config_or_other_data_is_refused(finished, tmp_path):
    toy, run, _ = finished
    before = (run / "config.json").read_bytes()
    with pytest.raises(
        UserError, match=r"  data\.flip: True there, False here\n.*seed: 0 there, 1"
    ):
        train(toy.config(seed=1, data__flip=False), run)
    with pytest.raises(UserError, match=r"trained for 9 steps in its select stage, .* after 6"):
        train(toy.config(train__epochs=2), run)
    other = ToyCub(tmp_path)
    other.write_image(0, encode_jpeg(0))
    with pytest.raises(UserError, match=r"the contents of data\.source"):
        train(other.config(), run)
    other.attributes += 1
    other.write_splits()
    with pytest.raises(UserError, match=r"data\.splits differs"):
        ieam_jax.evaluate(run, {"data.splits": str(other.splits)})
    assert (run / "config.json").read_bytes() == before


def test_directory_in_use_is_refused(finished):
    toy, run, _ = finished
    directory = RunDirectory(run)
    with (
        claim_directory(directory, *directory.read_config()),
        pytest.raises(UserError, match="Another process"),
    ):
        train(toy.config(), run)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model", "mine", "would overwrite"),
        ("config.json", "{}", "not written by ieam-jax"),
        ("config.json", '{"format": 99}', "Upgrade"),
    ],
)
def test_foreign_files_are_not_modified(toy, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        train(toy.config(), tmp_path)
    assert (tmp_path / name).read_text() == content


@pytest.mark.slow
def test_training_starts_from_the_given_weights(toy, tmp_path):
    tensors = reference.random_tensors(ViTBackbone.create_network("vit_demo_patch8_32"))
    path = reference.save_checkpoint(tmp_path, tensors, '{"architecture": "vit_demo_patch8_32"}')
    config = toy.config(
        model__backbone=path,
        model__pretrained=True,
        optimizer__backbone__rate=0,
        train__precision="bf16",
        train__profile=True,
        train__steps=2,
        score__gamma=0,
        select__length=False,
    )
    train(config, tmp_path / "run")
    kernel = read_params(tmp_path / "run")["backbone"]["block_1"]["mlp_in"]["kernel"]
    np.testing.assert_array_equal(kernel, tensors["blocks.1.mlp.fc1.weight"].T, strict=True)
    assert list((tmp_path / "run" / "profile" / "final").rglob("perfetto_trace.json.gz"))


def test_directory_that_cannot_be_written_is_refused_before_the_data(toy, tmp_path, monkeypatch):
    monkeypatch.delattr(runner, "prepare_dataset")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="file is a file"):
        train(toy.config(), tmp_path / "file" / "run")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not bind root.
    with pytest.raises(UserError, match="is read-only"):
        train(toy.config(), tmp_path / "run")


def test_running_out_of_memory_names_the_settings(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(FineTuningExperiment, "fit", lambda *_: jax.numpy.zeros(2**50).sum().item())
    with pytest.raises(UserError, match=r"lower train\.micro_batch, or set train\.remat=True"):
        train(toy.config(), tmp_path / "run")


def test_published_gamma_with_cosine_scores_gives_a_warning(toy, capsys):
    config = toy.config(score__gamma=0.9)
    check_config(config, create_backbone(config))
    assert "score.kind=softmax" in capsys.readouterr().err


@pytest.mark.slow
def test_loss_that_is_not_finite_stops_the_run(toy, tmp_path):
    with pytest.raises(UserError, match=r"The loss is (nan|inf) at step 2"):
        train(toy.config(optimizer__attribute_head__rate=1e30), tmp_path / "run")


@pytest.mark.slow
def test_long_run_logs_its_estimated_duration(toy, tmp_path, monkeypatch, capsys):
    def record_steps(self, step_count, seconds):
        record(self, step_count, seconds and 3600 * step_count)
        if seconds:
            raise Crash

    record = duration.DurationEstimate.record_steps
    monkeypatch.setattr(duration.DurationEstimate, "record_steps", record_steps)
    with pytest.raises(Crash):
        train(toy.config(), tmp_path / "run")
    # 9 + 18 - 2 steps remain, and 3 · 24 + 32 images of inference at 48 per step.
    message = capsys.readouterr().err
    assert "about 27.2 hours on this hardware" in message
    assert "vit_tiny" in message
