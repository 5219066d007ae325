"""Times a benchmark's contenders in alternating rounds."""

import argparse
import contextlib
import dataclasses
import functools
import json
import shutil
import signal
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.contender import Builder, Contender, ContenderError, Workload
from ieam_jax.runtime import allocator
from ieam_jax.runtime.cpu import get_cpu_flags
from ieam_jax.runtime.precision import BF16_FLAG

Results = dict[str, dict[str, Any]]  # By contender.

OURS = "ieam-jax"
APPROXIMATE = f"{OURS}, approximate"
# JAX would otherwise claim most of a GPU that the peers need too.
SHARED_GPU_ENVIRONMENT = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# The allocator settings that the package makes for itself. PyTorch gains as much from them.
_PEER_ENVIRONMENT = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Contenders that do the same work.

    Attributes:
        ours: a builder by name. Each name starts with `OURS`.
        build_peer: builds the peer with a given set-up. It must be picklable.
        args: the flags of `create_parser`.
        items_per_unit: the images or episodes in a workload's unit of work.
        warm_up: False if compilation is part of the timed work.
    """

    ours: Mapping[str, Builder]
    build_peer: Callable[[str], Workload]
    args: argparse.Namespace
    items_per_unit: int
    item_name: str = "images"
    warm_up: bool = True

    @property
    def contender_names(self) -> list[str]:
        return [*self.ours, *self.args.peers]

    def start_contender(self, name: str, log_path: Path | None = None) -> Contender:
        build, environment = self.ours.get(name), SHARED_GPU_ENVIRONMENT
        if build:
            build = functools.partial(_build_ours, build)
        else:
            build = functools.partial(self.build_peer, name)
            environment = environment | _PEER_ENVIRONMENT
        return Contender(build, environment, self.warm_up, log_path)


def _build_ours(build: Builder) -> Workload:
    allocator.retain_freed_memory()  # As every command and run does.
    return build()


def get_machine_kind() -> str:
    """One of "cuda", "bf16" and "fp32". The last two are CPUs."""
    if shutil.which("nvidia-smi"):
        return "cuda"

    return "bf16" if BF16_FLAG in get_cpu_flags() else "fp32"


def create_parser(
    description: str, peers: dict[str, list[str]], grammar: str
) -> argparse.ArgumentParser:
    """`peers` holds the default set-ups for "cpu" and for "cuda"."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", nargs="*", help=f"{grammar}; all stay in memory")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="a contender's minimum per round")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    setups = peers["cuda" if get_machine_kind() == "cuda" else "cpu"]
    if get_machine_kind() == "fp32":  # PyTorch would emulate bf16, many times slower.
        setups = [setup for setup in setups if not setup.startswith("bf16")]
    parser.set_defaults(peers=setups)
    return parser


def parse_override(text: str) -> tuple[str, str]:
    field, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected FIELD=VALUE, got {text!r}")
    return field, value


def add_override_flag(parser: argparse.ArgumentParser, flag: str, description: str) -> None:
    options = {"nargs": "+", "action": "extend", "default": [], "metavar": "FIELD=VALUE"}
    parser.add_argument(flag, type=parse_override, help=description, **options)


def add_variant_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that `list_variants` reads."""
    add_override_flag(parser, "--set", "config overrides for all contenders")
    add_override_flag(parser, "--variants", "also time ours with each of these overrides")
    parser.add_argument("--fast", action="store_true", help="also time ours with fast.on")
    parser.add_argument("--fp8", action="store_true", help="add fast.fp8 to --fast")


def list_variants(
    build: Callable[[dict[str, str]], Workload],
    overrides: dict[str, str],
    args: argparse.Namespace,
) -> dict[str, Builder]:
    """Our contenders, where `build` takes config overrides."""
    variants = {OURS: {}} | {f"{OURS}, {field}={x}": {field: x} for field, x in args.variants}
    if args.fast:
        variants[APPROXIMATE] = {"fast.on": "True"} | ({"fast.fp8": "True"} if args.fp8 else {})
    return {name: functools.partial(build, overrides | x) for name, x in variants.items()}


def run_benchmark(benchmark: Benchmark) -> Results:
    """Builds the contenders one after another, times them, and prints a table."""
    contenders, results = {}, {}
    with contextlib.ExitStack() as cleanup:
        for name in benchmark.contender_names:
            print(f"starting {name}", file=sys.stderr)
            contenders[name] = benchmark.start_contender(name)
            cleanup.callback(contenders[name].kill)
            results[name] = contenders[name].receive()
            contenders[name].send_signal(signal.SIGSTOP)
        time_contenders(benchmark, contenders, results)
        for name, result in results.items():
            if "error" in result:
                raise ContenderError(f"{name}: {result['error']}")
            if flops := contenders[name].request("measure_flops"):
                unit_flops, matmul_rate = flops
                result["matmul_flops_per_second"] = matmul_rate
                units_per_second = result["rate"] / benchmark.items_per_unit
                result["matmul_fraction"] = unit_flops * units_per_second / matmul_rate
    print(format_table(results, benchmark.item_name), "", *format_metadata(results), sep="\n")
    if benchmark.args.json:
        benchmark.args.json.write_text(json.dumps(results, indent=2))
    return results


def time_contenders(
    benchmark: Benchmark,
    contenders: Mapping[str, Contender],
    results: Results,
    get_timeout: Callable[[], float | None] = lambda: None,
) -> None:
    """Completes `results`, which holds the first replies. A failure sets an "error"."""
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for _ in range(benchmark.args.rounds):
        for name, contender in contenders.items():
            if "error" in (result := results[name]):
                continue
            try:
                # A loader would otherwise refill its queue during the next contender's round.
                for other in contenders.values():
                    other.send_signal(signal.SIGCONT if other is contender else signal.SIGSTOP)
                seconds = benchmark.args.seconds
                rounds[name].append(contender.request("time_round", seconds, timeout=get_timeout()))
            except ContenderError as error:
                result["error"] = str(error)
            else:
                result |= _summarize_rounds(benchmark, rounds[name], result["first_step_seconds"])
    for contender in contenders.values():
        contender.send_signal(signal.SIGCONT)


def _summarize_rounds(
    benchmark: Benchmark, rounds: Sequence[dict[str, float]], first_step_seconds: float
) -> dict[str, Any]:
    summary: dict[str, Any] = {key: statistics.median(x[key] for x in rounds) for key in rounds[0]}
    summary["rates"] = [benchmark.items_per_unit / x["unit_seconds"] for x in rounds]
    summary["rate"] = statistics.median(summary["rates"])
    summary["peak_bytes"] = rounds[-1]["peak_bytes"]
    if benchmark.warm_up:
        summary["compile_seconds"] = max(first_step_seconds - summary["unit_seconds"], 0)
    return summary


def format_markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def format_table(results: Results, item_name: str) -> str:
    """A row for each contender that has been timed."""
    timed = {name: result for name, result in results.items() if "rate" in result}
    labels = {OURS: "", APPROXIMATE: "approximate "}
    rows = []
    for name, result in timed.items():
        ratios = [
            f"{label}{timed[ours]['rate'] / result['rate']:.2f}×"
            for ours, label in labels.items()
            if ours in timed
        ]
        rows.append(
            [
                name,
                f"{result['rate']:,.2f}",
                f"{min(result['rates']):,.2f} to {max(result['rates']):,.2f}",
                f"{1e3 * result['unit_seconds']:,.3f}",
                ", ".join(ratios),
                f"{result['matmul_fraction']:.0%}" if "matmul_fraction" in result else "",
                f"{result['compile_seconds']:.0f}" if "compile_seconds" in result else "included",
                f"{result['peak_bytes'] / 2**30:.1f}",
            ]
        )
    header = ["set-up", f"{item_name}/s", "range", "ms", "ours is", "of matmul rate", "compile s"]
    waits = [
        f"\n\n{name}: the device waits for input {result['input_wait_fraction']:.1%} of the time."
        for name, result in timed.items()
        if "input_wait_fraction" in result
    ]
    return format_markdown_table([*header, "peak GiB"], rows) + "".join(waits)


def format_metadata(results: Results) -> list[str]:
    lines = [json.dumps(result["metadata"]) for result in results.values() if "metadata" in result]
    return list(dict.fromkeys(lines))
