"""Runs the GPU tests, the benchmarks beside their peers and a profile of each step.

It needs no network, and writes its results as it goes. See docs/gpu.md.

example: uv run --extra cuda --group peers python -m benchmarks.gpu --output gpu-results
"""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import gpu_report, harness, suite
from benchmarks.scheduler import BackgroundProcess, Job, Limits, Scheduler


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a benchmark of the suite runs on a GPU.

    Attributes:
        memory_gib: an allowance for all of its contenders, with their CUDA contexts.
        tiny_flags: replace the sizes and peers under --tiny.
    """

    memory_gib: float
    flags: str
    tiny_flags: str


_TINY_TIMM = "--backbone=vit_tiny_patch16_224 --image-size=32 --batch-size=8 --peers fp32-eager"
_TINY_SASA = "--backbone=attnconv4 --image-size=16 --batch-size=2 --peers eager"
_TINY_LOOP = "--steps=2 --set model.backbone=vit_demo_patch8_32 model.image_size=32"
_SASA_VARIANTS = "--variants kernels.local_attention=xla kernels.local_attention=pallas"
# In order of priority. CUDA graphs are for the peers whose steps are short enough to gain.
PLANS = {
    "vit_l_train": Plan(54, "--fast --fp8 --peers bf16-compiled", _TINY_TIMM),
    "attnconv6_train": Plan(11, f"{_SASA_VARIANTS} --peers graphed", _TINY_SASA),
    "attnconv6_bf16_train": Plan(5, "--peers graphed", _TINY_SASA),
    "vit_l_inference": Plan(
        25, "--fast --fp8 --batch-size=512 --peers bf16-compiled-256", _TINY_TIMM
    ),
    "vit_s_train": Plan(18, "--fp8 --peers bf16-graphed bf16-graphed+fast", _TINY_TIMM),
    "resnet101_train": Plan(20, "--peers bf16-graphed", f"{_TINY_TIMM} --backbone=resnet18"),
    "latency": Plan(3, "--peers bf16-graphed", _TINY_TIMM),
    "attnconv6_loop": Plan(
        4, "--steps=4000 --rounds=2", "--steps=2 --set model.backbone=conv4 model.image_size=16"
    ),
    "episodes": Plan(
        6,
        "--rounds=2 --seconds=0 --peer-episodes=2 --peers gpu one-thread",
        "--episodes=2 --features=8 --peers one-thread",
    ),
    "loop": Plan(11, "--steps=220 --set model.backbone=vit_small_patch16_224", _TINY_LOOP),
    "vit_l_first_epoch": Plan(26, "--steps=80 --rounds=1", _TINY_LOOP),
}
_TEST_MEMORY_GIB_PER_WORKER = 1.5
_SHUTDOWN_SECONDS = 10  # Of the timeout: for starting Python, killing processes and the report.
_BUILD_TIMEOUT_FRACTION = 0.6  # Of the timeout. A hanging contender then releases its job's memory.
_REQUEST_TIMEOUT_FRACTION = 0.1


def define_job(name: str, tiny: bool, has_peers: bool) -> Job:
    plan = PLANS[name]
    flags = f"--rounds=3 --seconds=0.5 {plan.flags}"
    if tiny:
        flags += f" --rounds=2 --seconds=0 {plan.tiny_flags}"
    benchmark = suite.define_benchmark(name, *flags.split(), *([] if has_peers else ["--peers"]))
    return Job(name, benchmark, plan.memory_gib)


def start_tests(paths: list[str], core_count: int, log_path: Path) -> BackgroundProcess:
    worker_count = max(core_count // 4, 1)
    flags = f"-m gpu -n {worker_count} --dist load -v --tb=short --color=no -p no:cacheprovider"
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-m", "pytest", *flags.split(), *paths],
            cwd=Path(__file__).parent.parent,
            env=os.environ | harness.SHARED_GPU_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    return BackgroundProcess(process, worker_count, worker_count * _TEST_MEMORY_GIB_PER_WORKER)


class Output:
    """The four files in the output directory."""

    def __init__(self, directory: Path, jobs: list[Job], start: float) -> None:
        self._directory, self._jobs, self._start = directory, jobs, start
        self.log_path, self.test_log_path = directory / "benchmarks.log", directory / "tests.log"
        self.test_process: subprocess.Popen | None = None
        directory.mkdir(parents=True, exist_ok=True)
        self.log_path.write_text("")
        self.test_log_path.unlink(missing_ok=True)

    def summarize_tests(self) -> dict[str, Any] | None:
        if self.test_process is None:
            return None
        exit_code = self.test_process.poll()
        log = self.test_log_path.read_text(errors="replace")
        return gpu_report.summarize_tests(log, None if exit_code == -signal.SIGKILL else exit_code)

    def record_progress(self, message: str) -> None:
        elapsed_seconds, tests = time.monotonic() - self._start, self.summarize_tests()
        line = f"[{elapsed_seconds:5.1f} s] {message}"
        print(line.partition("\n")[0], flush=True)
        with self.log_path.open("a") as log:
            print(line, file=log)
        results = gpu_report.build_results(self._jobs, tests, elapsed_seconds)
        (self._directory / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        (self._directory / "report.md").write_text(gpu_report.format_report(self._jobs, tests))


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.gpu", description=__doc__)
    parser.add_argument("--output", type=Path, required=True, metavar="DIRECTORY")
    parser.add_argument("--only", nargs="*", choices=PLANS, default=list(PLANS))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--tests", nargs="+", default=["tests"], metavar="PATH")
    parser.add_argument("--timeout", type=float, default=480, help="in seconds, for everything")
    parser.add_argument("--memory-gib", type=float, default=78, help="of the GPU")
    parser.add_argument("--cores", type=int, default=os.cpu_count(), help="processes that build")
    parser.add_argument("--tiny", action="store_true", help="use tiny models, which a CPU can run")
    args = parser.parse_args(argv)
    if args.timeout <= _SHUTDOWN_SECONDS:
        parser.error(f"--timeout must exceed {_SHUTDOWN_SECONDS} seconds, got {args.timeout:g}")
    if harness.get_machine_kind() != "cuda" and not args.tiny:
        parser.error("no NVIDIA GPU: nvidia-smi is not on PATH. Add --tiny to run on a CPU")
    return args


def main(argv: list[str] | None = None) -> int:
    start = time.monotonic()
    args = parse_arguments(argv)
    os.environ["HF_HUB_OFFLINE"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the children are killed.
    jobs = [define_job(name, args.tiny, not args.no_peers) for name in dict.fromkeys(args.only)]
    limits = Limits(
        deadline=start + args.timeout - _SHUTDOWN_SECONDS,
        core_count=args.cores,
        memory_gib=args.memory_gib,
        build_timeout=_BUILD_TIMEOUT_FRACTION * args.timeout,
        request_timeout=max(_REQUEST_TIMEOUT_FRACTION * args.timeout, 30),
    )
    output, background = Output(args.output, jobs, start), None
    if not args.no_tests:
        background = start_tests(args.tests, args.cores, output.test_log_path)
        output.test_process = background.process
    try:
        Scheduler(jobs, limits, output.log_path, output.record_progress, background).run()
    finally:
        output.record_progress("done")
        tests = output.summarize_tests()
        print(f"\n{gpu_report.format_summary(jobs, tests)}")
    return int(bool(gpu_report.list_failures(jobs) or (tests and tests["exit_code"] != 0)))


if __name__ == "__main__":
    sys.exit(main())
