"""Dispatch by the compile target, autotuning, and a run's record of its choices."""

import dataclasses
import json
import sys
import types

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.kernels import autotuning, choices
from ieam_jax.kernels.operation import Operation
from ieam_jax.models.sasa import SASA
from ieam_jax.runs.naming import get_default_path
from ieam_jax.runtime import targets
from ieam_jax.runtime.targets import Target
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.tools import synthetic
from tests.helpers import ROOT, load_config, train

ACCELERATOR = Target("cuda", "Model A", targets.HOPPER, is_attached=True, is_training=True)
X = np.linspace(0, 1, 8, dtype=np.float32)


def raise_error(x):
    raise RuntimeError("no such instruction")


@pytest.fixture
def toy_operation(monkeypatch, tmp_path):
    """An operation on the CPU, with a scripted duration for each candidate that gets timed."""
    functions = {
        "broken": raise_error,
        "wrong_value": lambda x: jnp.sin(x) + 0.01,
        "wrong_gradient": lambda x: jnp.sin(x) + x - jax.lax.stop_gradient(x),
        "not_finite": lambda x: jnp.sin(x).at[3].set(jnp.nan),
        "slow": lambda x: jnp.cos(x - np.pi / 2),
        "fast": lambda x: -jnp.sin(-x),
        "reference": jnp.sin,
    }
    operation = Operation("toy", {"default": list(functions)})
    modules = {name: types.SimpleNamespace(apply=x) for name, x in functions.items()}
    modules[""] = types.SimpleNamespace(OPERATION=operation)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"ieam_jax.kernels.toy.{name}".rstrip("."), module)
    durations = []
    monkeypatch.setattr(autotuning, "_measure_seconds", lambda loop: durations.pop(0))
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path / "cache"))

    def select(new_durations, target=ACCELERATOR, **options):
        durations[:] = new_durations
        with targets.trace_for(target):
            text = str(jax.make_jaxpr(lambda x: operation(x, **options))(X))
        assert not durations
        return next(name for name in functions if f"toy_{name}" in text)

    return select


def test_fastest_correct_candidate_wins_and_the_others_are_logged(toy_operation, capsys):
    assert toy_operation([3, 1, 2]) == "fast"
    skipped = [line for line in capsys.readouterr().err.splitlines() if "Skipping" in line]
    assert [line.split()[2] for line in skipped] == [
        *("broken", "wrong_value", "wrong_gradient", "not_finite")
    ]
    assert "no such instruction" in skipped[0]


def test_choice_is_cached_for_its_kind_of_device(toy_operation):
    assert toy_operation([3, 2, 1]) == "reference"
    assert toy_operation([]) == "reference"
    assert toy_operation([1.01, 1, 2], dataclasses.replace(ACCELERATOR, kind="Model B")) == "slow"


def test_inference_needs_no_correct_gradient(toy_operation):
    target = dataclasses.replace(ACCELERATOR, is_training=False)
    assert toy_operation([1, 2, 2, 2], target) == "wrong_gradient"


def test_record_overrides_the_cache_on_the_same_kind_of_device(
    toy_operation, tmp_path, monkeypatch
):
    with choices.record_in(tmp_path / "kernels.json"):
        assert toy_operation([1, 2, 3]) == "slow"
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path / "another_cache"))
    assert toy_operation([2, 1, 3]) == "fast"
    with choices.record_in(tmp_path / "kernels.json"):
        assert toy_operation([]) == "slow"
        assert toy_operation([3, 2, 1], dataclasses.replace(ACCELERATOR, kind="B")) == "reference"
        assert toy_operation([], implementation="fast") == "fast"
        assert toy_operation([]) == "fast"


def test_reference_that_does_not_fit_leaves_the_portable_candidate(
    toy_operation, monkeypatch, capsys
):
    monkeypatch.setattr(targets, "get_memory_bytes", lambda: 1)
    assert toy_operation([]) == "fast"
    assert "does not fit in memory" in capsys.readouterr().err


def test_device_that_is_not_attached_gets_the_first_preference(toy_operation):
    with pytest.raises(RuntimeError, match="no such instruction"):
        toy_operation([], ACCELERATOR.detach())


@pytest.mark.slow
def test_autotuning_times_real_candidates(monkeypatch, tmp_path, capsys):
    """The CPU stands in for an accelerator."""
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path))
    layer, images = SASA(8, 1), np.ones((2, 4, 4, 8), np.float32)
    variables = jax.jit(layer.init)(jax.random.key(0), images)
    with targets.trace_for(ACCELERATOR):
        actual = jax.jit(layer.apply)(variables, images)
    np.testing.assert_allclose(actual, jax.jit(layer.apply)(variables, images), atol=1e-5)
    log = capsys.readouterr().err
    assert "Skipping" not in log
    assert "Tuned local_attention for (2, 4, 4, 8): xla" in log


@pytest.mark.parametrize(
    ("platform", "expected"), [("cpu", "cpu"), ("cuda", "xla"), ("tpu", "xla")]
)
def test_plain_flax_code_gets_the_implementation_for_its_lowering_platform(platform, expected):
    layer, images = SASA(8), jax.ShapeDtypeStruct((2, 4, 4, 3), jnp.float32)
    variables = jax.eval_shape(layer.init, jax.random.key(0), images)
    text = (
        jax.jit(layer.apply)
        .trace(variables, images)
        .lower(lowering_platforms=(platform,))
        .as_text()
    )
    assert [name for name in ("cpu", "xla") if f"local_attention_{name}" in text] == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(16, 84, 84, 3), (16, 42, 42, 64), (8, 224, 224, 64)])
def test_tpu_kernels_blocks_fit_a_v5e(shape):
    def list_block_bytes(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "pallas_call":
                shapes = [x.aval.shape for x in equation.params["jaxpr"].invars]
                # VMEM holds tiles of 8 × 128, and two copies of each block.
                yield sum(
                    2 * 4 * np.prod(x[:-2]) * -(-x[-2] // 8) * 8 * -(-x[-1] // 128) * 128
                    for x in shapes
                )
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from list_block_bytes(inner)

    layer, images = SASA(fused=True), jax.ShapeDtypeStruct(shape, jnp.float32)
    with targets.trace_for(Target("tpu")):
        variables = jax.eval_shape(layer.init, jax.random.key(0), images)
        gradient = jax.jit(jax.grad(lambda *inputs: jnp.square(layer.apply(*inputs)).sum()))
        traced = gradient.trace(variables, images)
    assert traced.lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call") == 2
    assert 2**20 < max(list_block_bytes(traced.jaxpr.jaxpr)) < 12 * 2**20


@pytest.mark.slow
def test_run_records_its_choices_and_resumes_with_them(toy, tmp_path, monkeypatch):
    fields = {"select__length": False, "score__gamma": 0, "train__steps": 1}
    config = toy.config(kernels__attention="reference", **fields)
    train(config, tmp_path)
    (record,) = json.loads((tmp_path / "kernels.json").read_text())["devices"].values()
    assert {name for key, name in record.items() if "attention(" in key} == {"reference"}
    assert {name for key, name in record.items() if "dense(" in key} == {"xla"}

    resumed = toy.config(**fields | {"train__steps": 2})
    assert get_default_path(resumed) == get_default_path(config)
    train(resumed, tmp_path)
    assert list(json.loads((tmp_path / "kernels.json").read_text())["devices"].values()) == [record]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("demo", {"kernels.dense": "fastest"}, "kernels.dense must be one of auto, reference, xla"),
        ("demo", {"kernels.attention": "cudnn"}, "'cudnn' does not support attention.* on cpu"),
        ("demo_fewshot", {"network.fused": "True", "kernels.local_attention": "xla"}, "means"),
        (
            "demo_fewshot",
            {"network.similarity": "matmul", "kernels.local_attention": "pallas"},
            "'pallas' does not support",
        ),
    ],
)
def test_invalid_implementation_is_refused_before_any_work(tmp_path, name, overrides, message):
    with pytest.raises(UserError, match=message):
        train(load_config(name, overrides), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("precision", "expected"), [("fp32", "HIGHEST"), ("tf32", "HIGH")])
def test_precision_reaches_the_matmuls_of_both_passes(toy, precision, expected):
    config = toy.config(train__precision=precision)
    learner = synthetic.create_learner(config)
    text = learner.step.lower(learner.get_state_shapes(), synthetic.create_batch(config)).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert sum(f"[{expected}, {expected}]" in line for line in matmuls) > len(matmuls) / 2
    assert not any("DEFAULT" in line for line in matmuls)


@pytest.mark.slow
def test_model_keeps_fp8_and_tf32(toy, tmp_path):
    config = toy.config(fast__on=True, fast__fp8=True, train__precision="tf32", train__steps=2)
    results = train(config, tmp_path)
    backbone = load_classifier(tmp_path / "model").backbone
    assert (backbone.network.fp8, backbone.precision) == (True, "tf32")
    assert results["devices"]["precision"] == "tf32"
    assert ieam_jax.evaluate(tmp_path)["test"] == results["test"]


def test_models_know_no_backend():
    for path in (ROOT / "ieam_jax" / "models").glob("*.py"):
        for word in "backend", "barrier", "targets", "hardware", "custom_vjp", "lax.map":
            assert word not in path.read_text(), path
