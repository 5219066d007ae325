import json

import jax
import pytest

from benchmarks import gpu, gpu_report, profiling
from tests.helpers import start_python

# One launch of a kernel takes 3 microseconds. The "XLA Ops" line repeats the stream's events.
GPU_PROFILE = """
planes {
  name: "/device:GPU:0"
  lines {
    id: 1 name: "Stream #13(Compute)"
    events { metadata_id: 1 duration_ps: 3000000 }
    events { metadata_id: 1 duration_ps: 3000000 }
    events { metadata_id: 2 duration_ps: 8000000 }
    events { metadata_id: 3 duration_ps: 10000000 }
  }
  lines { id: 2 name: "XLA Ops" events { metadata_id: 1 duration_ps: 3000000 } }
  event_metadata { key: 1 value { id: 1 name: "loop_fusion_1" } }
  event_metadata { key: 2 value { id: 2 name: "loop_fusion_2" } }
  event_metadata { key: 3 value { id: 3 name: "gemm" } }
}
"""


def test_profile_gives_each_gpu_kernels_time_per_step():
    kernels = profiling.summarize_profile(jax.profiler.ProfileData.from_text_proto(GPU_PROFILE), 2)
    assert [kernel["name"] for kernel in kernels] == ["gemm", "loop_fusion_2", "loop_fusion_1"]
    assert gpu_report.format_profile(kernels).splitlines()[2:] == [
        "| total | 12.0 | 2.0 |",
        "| loop_fusion | 7.0 | 1.5 |",
        "| gemm | 5.0 | 0.5 |",
    ]


def test_ratios_are_to_the_fastest_exact_peer():
    rates = {"ieam-jax": 6, "ieam-jax, approximate": 12, "slow": 2, "fast": 4, "fast+fast": 9}
    results = {name: {"rate": rate} for name, rate in rates.items()} | {"failed": {"error": "x"}}
    assert gpu_report.compute_ratios(results) == {
        "ieam-jax": {"peer": "fast", "ratio": 1.5},
        "ieam-jax, approximate": {"peer": "fast", "ratio": 3},
    }


@pytest.mark.parametrize("name", gpu.PLANS)
def test_every_plan_has_valid_flags(name):
    assert gpu.define_job(name, tiny=False, has_peers=False).benchmark.args.peers == []


@pytest.mark.parametrize(
    ("flags", "message"), [([], "nvidia-smi"), (["--tiny", "--timeout=5"], "--timeout must exceed")]
)
def test_invalid_arguments_are_rejected(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit):
        gpu.parse_arguments(["--output", str(tmp_path), *flags])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_command_runs_on_a_cpu_with_tiny_models(tmp_path):
    pytest.importorskip("timm")
    test_path, output = tmp_path / "test_example.py", tmp_path / "output"
    test_path.write_text(
        "import pytest\npytestmark = pytest.mark.gpu\n"
        "def test_passes(): pass\ndef test_fails(): assert False\n"
    )
    flags = ["--tiny", "--only", "latency", "attnconv6_loop", "--cores", "5", "--timeout", "550"]
    process = start_python("-m", "benchmarks.gpu", *flags, "--output", output, "--tests", test_path)
    _, stderr = process.communicate(timeout=600)
    assert process.returncode == 1, stderr

    names = {path.name for path in output.iterdir()}
    assert names == {"benchmarks.log", "report.md", "results.json", "tests.log"}
    results = json.loads((output / "results.json").read_text())
    assert results["failures"] == []
    assert results["tests"]["counts"] == {"passed": 1, "failed": 1}
    latency, loop = results["benchmarks"].values()
    expected = latency["ieam-jax"]["rate"] / latency["fp32-eager"]["rate"]
    assert results["ratios"]["latency"]["ieam-jax"]["ratio"] == expected
    assert latency["ieam-jax"]["profile"]
    assert 0 <= loop["ieam-jax"]["input_wait_fraction"] <= 1
    assert len(loop["bare-step"]["rates"]) == 2
    report = (output / "report.md").read_text()
    assert f"{expected:.2f}×" in report
    assert "::test_fails" in report
