"""Two processes of two devices each, on the loopback address, against one process."""

import json
import socket
import time

import pytest

from ieam_jax import hosts
from ieam_jax.config.validation import replace_values
from ieam_jax.training.checkpoints import get_latest_step
from tests.helpers import ToyCub, read_metrics, read_stdout, start_python, train

pytestmark = pytest.mark.slow


def start_hosts(config, run):
    """Both hosts of a run."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = [
        *ToyCub.format_flags(config),
        "--workdir",
        run,
        "--coordinator",
        address,
        "--host-count",
        2,
    ]
    return [
        start_python("-m", "ieam_jax.main", *flags, "--host-index", n, devices=2) for n in (0, 1)
    ]


def assert_like_one_process(config, run, alone):
    config = replace_values(config, {"train.strategy": "pmap"})
    expected, actual = train(config, alone), json.loads((run / "results.json").read_text())
    assert (actual["devices"]["count"], actual["devices"]["hosts"]) == (4, 2)
    assert (run / "report.html").exists()
    curves = read_metrics(run), read_metrics(alone)
    for actual_entry, expected_entry in zip(*curves, strict=True):
        for name in "stage", "split":
            assert actual_entry.pop(name) == expected_entry.pop(name)
        assert actual_entry == pytest.approx(expected_entry, rel=2e-3, abs=2e-3)
    return actual["test"], expected["test"]


def test_few_shot(toy, tmp_path):
    config = toy.few_shot(train__epochs=2, optimizer__backbone__rate=1e-5)
    printed = [read_stdout(host).splitlines()[-1] for host in start_hosts(config, tmp_path / "run")]
    assert printed[0] == printed[1]
    actual, expected = assert_like_one_process(config, tmp_path / "run", tmp_path / "alone")
    assert actual["1"] == pytest.approx(expected["1"], abs=0.01)


def test_zero_shot_with_sharded_state_survives_a_killed_host(toy, tmp_path):
    fields = {"train__batch_size": 32, "train__epochs": 4, "train__checkpoint_minutes": 0}
    config, run = toy.config(train__strategy="fsdp", **fields), tmp_path / "run"
    first, second = start_hosts(config, run)
    try:
        while not get_latest_step(run / "checkpoints/select"):
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.02)
        second.kill()
        first.communicate(timeout=2 * hosts.HEARTBEAT_TIMEOUT_SECONDS)
        assert first.returncode != 0
    finally:
        first.kill()
        second.kill()

    first, second = start_hosts(config, run)
    assert "Resuming the select stage" in first.communicate(timeout=600)[1]
    read_stdout(second)
    assert first.returncode == 0
    actual, expected = assert_like_one_process(config, run, tmp_path / "alone")
    assert actual == pytest.approx(expected, abs=0.01)


def test_zero_shot_from_cached_tokens(toy, tmp_path):
    config = toy.config(
        fast__on=True, train__strategy="fsdp", train__batch_size=32, train__epochs=5
    )
    first, second = start_hosts(config, tmp_path / "run")
    assert "Keeping the frozen blocks' outputs" in first.communicate(timeout=600)[1]
    read_stdout(second)
    assert first.returncode == 0
    actual, expected = assert_like_one_process(config, tmp_path / "run", tmp_path / "alone")
    assert actual == pytest.approx(expected, abs=0.01)
