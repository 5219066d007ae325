"""Compiles the shipped steps for GPUs. That shows that they compile, not that they run."""

import json
import re

import pytest

from benchmarks import cross_compilation
from tests.helpers import read_stdout, start_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.skipif(
        not cross_compilation.has_cuda_plugin(), reason="needs JAX's CUDA plugin: the cuda extra"
    ),
]

SMALL_VIT = "model.backbone=vit_demo_patch8_32 model.image_size=32"
SMALL_ATTNCONV = "model.backbone=attnconv4 model.image_size=16"


def estimate_steps(directory, flags):
    """Each step's JSON entry, with its HLO."""
    path = directory / "estimates.json"
    command = "-m", "benchmarks.gpu_estimate", "--json", path, "--hlo", directory
    assert "estimated" in read_stdout(start_python(*command, *flags.split()))
    entries = json.loads(path.read_text())
    return {
        name: entry | {"hlo": (directory / f"{name}.hlo").read_text()}
        for name, entry in entries.items()
    }


def list_collectives(text):
    return set(re.findall(r" (all-gather|all-reduce|reduce-scatter)(?:-start)?\(", text))


def test_vit_steps_compile_for_one_gpu(tmp_path):
    names = "vit_l_train vit_l_train_approximate vit_l_inference"
    train, approximate, inference = estimate_steps(
        tmp_path, f"--only {names} --set {SMALL_VIT}"
    ).values()
    for entry in train, approximate, inference:
        assert entry["estimated_seconds"] > entry["kernel_count"] * entry["launch_seconds"] > 0
        assert entry["estimated_seconds"] > entry["traffic_bytes"] / 2.8e12 > 0
        assert entry["peak_bytes"] > 0
        assert not list_collectives(entry["hlo"])
    # The backward pass has two matmuls for each one of the forward pass, but for the patches'.
    train_flops, inference_flops = (
        entry["work"]["bf16_matmul_flops"] / entry["batch_size"] for entry in (train, inference)
    )
    assert 2.5 < train_flops / inference_flops < 3.1
    assert "fp8_matmul_flops" in approximate["work"].keys() - train["work"].keys()


@pytest.mark.parametrize("strategy", ["pmap", "fsdp"])
def test_vit_train_step_compiles_for_eight_gpus(tmp_path, strategy):
    flags = f"--only vit_l_train --devices 8 --set {SMALL_VIT} train.strategy={strategy}"
    text = estimate_steps(tmp_path, flags)["vit_l_train"]["hlo"]
    assert "all-reduce" in list_collectives(text)
    gathered_blocks = set(re.findall(r" all-gather(?:-start)?\(.*op_name=\S*(block_\d)", text))
    assert gathered_blocks == ({"block_0", "block_1"} if strategy == "fsdp" else set())


@pytest.mark.parametrize(
    ("name", "device_count"),
    [("attnconv6_xla", 1), ("attnconv6_kernel", 1), ("attnconv6_kernel", 8)],
)
def test_attnconv_compiles(tmp_path, name, device_count):
    flags = f"--only {name} --devices {device_count} --set {SMALL_ATTNCONV}"
    text = estimate_steps(tmp_path, flags)[name]["hlo"]
    assert ('custom_call_target="mosaic_gpu' in text) == (name == "attnconv6_kernel")
    assert ("all-reduce" in list_collectives(text)) == (device_count > 1)
    assert "c64[" not in text  # Only the CPU's implementation packs pairs as complex numbers.


def test_vit_l_as_shipped_fits_a_t4():
    script = """
from benchmarks import cross_compilation as gpus
from ieam_jax.config import load
from ieam_jax.config.validation import validate_config
with gpus.target_gpu(gpus.T4):
    traced, _ = gpus.trace_train_step(validate_config(load("cub")))
    print(gpus.get_peak_bytes(traced.lower().compile()))
"""
    peak_bytes = int(read_stdout(start_python("-c", script)).split()[-1])
    state_bytes = 3 * 4 * 303e6  # The parameters and Adam's two moments.
    assert state_bytes < peak_bytes < 0.75 * 15 * 2**30
