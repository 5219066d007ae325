"""The loop on a simulated accelerator, whose steps take a known time on a simulated clock."""

import os
import signal
import types

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ieam_jax.config.schema import Train
from ieam_jax.errors import UserError
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runtime import targets
from ieam_jax.training import duration, loop
from ieam_jax.training.checkpoints import get_latest_step
from ieam_jax.training.interrupts import Interrupted
from ieam_jax.training.step import TrainState
from tests.helpers import load_config, read_metrics

COMPILE_SECONDS = 500


class Simulation:
    """A learner and a feed. Step n has the loss n, and its input holds `input_steps` steps."""

    def __init__(self, monkeypatch, directory, step_seconds, input_steps=1):
        self.workdir, self.step_seconds = RunDirectory(directory), step_seconds
        self.input_steps, self.now, self.step = input_steps, 0.0, 0
        self.dispatch_lengths, self.read_count = [], 0
        self.nan_step = self.signal_step = None
        device_get = jax.device_get

        def count_reads(tree):
            self.read_count += isinstance(tree, list)
            return device_get(tree)

        monkeypatch.setattr(jax, "device_get", count_reads)
        monkeypatch.setattr(targets, "is_cpu", lambda: False)
        monkeypatch.setattr(loop, "time", types.SimpleNamespace(monotonic=lambda: self.now))

    def init_state(self, _):
        return TrainState(jnp.int32(0), {"weight": jnp.ones(1)}, {}, {}, jnp.zeros(2, jnp.uint32))

    def list_dispatches(self, start, stop, steps_per_epoch):
        return grain.MapDataset.source([(self.input_steps, None)] * (stop // self.input_steps))

    def run(self, learner, state, inputs, steps):
        numbers = np.arange(self.step + 1, self.step + 1 + len(steps))
        assert steps.start == self.step % self.input_steps
        self.now += len(steps) * self.step_seconds + COMPILE_SECONDS * (self.step == 0)
        self.step += len(steps)
        self.dispatch_lengths.append(len(steps))
        if self.signal_step in numbers:
            os.kill(os.getpid(), signal.SIGTERM)
        losses = np.where(numbers == self.nan_step, np.nan, numbers)
        return state.replace(step=jnp.int32(self.step).block_until_ready()), {"loss": losses}

    def fit(self, steps, steps_per_epoch=10**6, checkpoint_minutes=1e6, **fields):
        stage = loop.Stage("stage", steps, steps_per_epoch, 8, self, lambda: None, self, **fields)
        train = Train(checkpoint_minutes=checkpoint_minutes)
        return loop.fit(stage, self.workdir, train)[1]


def test_metrics_are_read_at_an_interval_and_every_step_is_logged(monkeypatch, tmp_path):
    simulation = Simulation(monkeypatch, tmp_path, step_seconds=0.05)
    history = simulation.fit(200)
    assert [(x["step"], x["loss"]) for x in read_metrics(tmp_path)] == [
        (n, n) for n in range(1, 201)
    ]
    assert 10 <= simulation.read_count <= 25  # About twice in each of the 10 seconds.
    assert history.timed_images == 199 * 8


@pytest.mark.parametrize(("step_seconds", "expected"), [(1e-4, 100), (0.05, 2), (1.2, 1)])
def test_length_of_a_dispatch_follows_the_step_time(monkeypatch, tmp_path, step_seconds, expected):
    simulation = Simulation(monkeypatch, tmp_path, step_seconds, input_steps=100)
    simulation.fit(200)
    assert max(simulation.dispatch_lengths) == expected
    assert [x["loss"] for x in read_metrics(tmp_path)] == list(range(1, 201))


@pytest.mark.parametrize("input_steps", [1, 100])
def test_no_checkpoint_follows_a_non_finite_loss(monkeypatch, tmp_path, input_steps):
    simulation = Simulation(monkeypatch, tmp_path, 0.05, input_steps)
    simulation.nan_step = 47
    with pytest.raises(UserError, match="The loss is nan at step 47 "):
        simulation.fit(200, checkpoint_minutes=0.75 / 60)
    assert 30 <= get_latest_step(simulation.workdir.checkpoints / "stage") < 47
    assert read_metrics(tmp_path)[-1]["step"] == 46


def test_non_finite_loss_is_noticed_within_two_intervals(monkeypatch, tmp_path):
    simulation = Simulation(monkeypatch, tmp_path, 0.05, input_steps=100)
    simulation.nan_step = 47
    with pytest.raises(UserError, match="at step 47 "):
        simulation.fit(200)
    assert (simulation.step - 47) * 0.05 <= 1.2


def test_signal_stops_after_the_current_dispatch(monkeypatch, tmp_path):
    simulation = Simulation(monkeypatch, tmp_path, 0.05, input_steps=100)
    simulation.signal_step = 47
    with pytest.raises(Interrupted, match=r"saved step 4[78] "):
        simulation.fit(200)
    assert read_metrics(tmp_path)[-1]["step"] == simulation.step


def list_estimates(capsys):
    lines = capsys.readouterr().err.split("will take up to about ")[1:]
    return [float(line.split()[0]) for line in lines]


@pytest.mark.parametrize(("step_seconds", "expected"), [(15, []), (72, [1.9])])
def test_estimate_is_the_measured_step_time_times_the_remaining_steps(
    monkeypatch, tmp_path, capsys, step_seconds, expected
):
    """100 steps take 25 minutes or 2 hours. The estimate follows step 3, without compilation."""
    estimate = duration.estimate_training(load_config("cub"), 8, 100, 0, 0, 0)
    simulation = Simulation(monkeypatch, tmp_path, step_seconds)
    simulation.fit(100, duration=estimate)
    assert list_estimates(capsys) == expected


def test_estimate_is_corrected_for_a_slow_validation(monkeypatch, tmp_path, capsys):
    simulation = Simulation(monkeypatch, tmp_path, step_seconds=72)

    def validate(_):
        simulation.now += 1800
        return {"accuracy": 0.0}

    estimate = duration.estimate_training(load_config("cub"), 8, 100, 10, 24, 0)
    simulation.fit(100, 10, validate=validate, duration=estimate)
    # At first, 24 images count as one step. Later, 78 steps and 8 validations remain.
    assert list_estimates(capsys) == [round(107 * 72 / 3600, 1), round(78 * 72 / 3600 + 4, 1)]


def test_estimate_of_feature_extraction(monkeypatch, capsys):
    times = iter([COMPILE_SECONDS + 36 * n for n in range(301)])
    monkeypatch.setattr(duration, "time", types.SimpleNamespace(monotonic=times.__next__))
    assert len(list(duration.time_batches([np.zeros(4)] * 301, 4 * 301))) == 301
    assert list_estimates(capsys) == [3.0]
