"""SIGKILL at random moments. IEAM_JAX_TEST_KILLS sets how many each kind of run gets."""

import json
import os

import pytest

from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference
from tests.helpers import read_metrics, start_python

KILLS = int(os.environ.get("IEAM_JAX_TEST_KILLS", "1"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zero_shot", "few_shot", "frozen"])
def test_same_command_ends_as_an_uninterrupted_run(toy, tmp_path, kind):
    tensors = reference.random_tensors(ViTBackbone.create_network("vit_demo_patch8_16"))
    weights = reference.save_checkpoint(tmp_path, tensors, '{"architecture": "vit_demo_patch8_16"}')
    fields = {"model__backbone": weights, "model__pretrained": True, "train__steps": 4}
    flags = toy.flags(**fields, train__checkpoint_minutes=0)
    if kind == "few_shot":
        flags = toy.format_flags(toy.few_shot(**fields, train__checkpoint_minutes=0))
    if kind == "frozen":
        flags = ["--config", "cub:frozen", *flags[2:7]]
    root = tmp_path / "trials"
    process = start_python("-m", "tests.killing", root, KILLS, *flags)
    killed_before, errors = process.communicate()
    print(killed_before)
    assert process.returncode == 0, errors[-3000:]

    def outcome(trial):
        run = root / str(trial) / "run"
        results = json.loads((run / "results.json").read_text())
        curves = kind != "frozen" and read_metrics(run)
        model = [path.read_bytes() for path in sorted((run / "model").iterdir())]
        return results["test"], results["chosen"], curves, model

    for trial in range(1, KILLS + 1):
        assert outcome(trial) == outcome(0)
