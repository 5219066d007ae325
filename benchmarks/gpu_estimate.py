"""Compiles the shipped steps for an H100, without one, and estimates their time. See docs/gpu.md.

example: python -m benchmarks.gpu_estimate --only attnconv6_xla --set train.precision=bf16
"""

import argparse
import collections
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import cross_compilation, harness, workloads
from benchmarks.roofline import hlo, pallas_kernels, work, xla_kernels
from benchmarks.roofline.work import Kernel


@dataclasses.dataclass(frozen=True)
class Step:
    config_name: str
    overrides: Mapping[str, str]
    trace_fn: Callable[[Any], tuple[jax.stages.Traced, int]] = cross_compilation.trace_train_step


STEPS = {
    "attnconv6_xla": Step("cub_fewshot", {"kernels.local_attention": "xla"}),
    "attnconv6_kernel": Step("cub_fewshot", {"network.fused": "True"}),
    "vit_l_train": Step("cub", {}),
    "vit_l_train_approximate": Step("cub", {"fast.on": "True", "fast.fp8": "True"}),
    "vit_l_inference": Step("cub", {}, cross_compilation.trace_inference_step),
}
METHOD = (
    "A roofline estimate, not a measurement. A kernel takes its launch plus the longest of its "
    "memory, matmul and elementwise times. Caches, occupancy and collectives are not modeled."
)


def estimate_step(
    step: Step, overrides: Mapping[str, str], device_count: int = 1, hlo_path: Path | None = None
) -> tuple[dict[str, Any], list[Kernel]]:
    """The step's JSON entry, and the kernels that one device launches."""
    overrides = {**step.overrides, **overrides}
    config = workloads.load_config(step.config_name, overrides)
    with cross_compilation.target_gpu(cross_compilation.H100, device_count):
        traced, batch_size = step.trace_fn(config)
        compiled = traced.lower().compile()
    text = compiled.as_text()
    if hlo_path:
        hlo_path.write_text(text)
    pallas = list(pallas_kernels.list_kernels(traced.jaxpr.jaxpr))
    kernels = xla_kernels.list_kernels(hlo.parse_module(text), pallas)
    total = sum((kernel.work for kernel in kernels), work.Work())
    entry = {
        "kernel_count": len(kernels),
        "traffic_bytes": round(total["bytes"]),
        "peak_bytes": cross_compilation.get_peak_bytes(compiled),
        "estimated_seconds": sum(kernel.seconds for kernel in kernels),
        "batch_size": batch_size,
        "work": {resource: round(amount) for resource, amount in sorted(total.items())},
        "config": step.config_name,
        "overrides": overrides,
        "device": cross_compilation.H100.name,
        "device_count": device_count,
        "jax": jax.__version__,
        "method": METHOD,
        "rates_per_second": work.RATES,
        "launch_seconds": work.LAUNCH_SECONDS,
        "attention_stand_in": cross_compilation.ATTENTION_STAND_IN,
    }
    return entry, kernels


def format_kernel_table(
    kernels: Sequence[Kernel], label_fn: Callable[[Kernel], str], row_count: int
) -> str:
    """The `row_count` slowest groups of kernels, where `label_fn` names a kernel's group."""
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups[label_fn(kernel)].append(kernel)
    rows = []
    for label, group in groups.items():
        total = sum((kernel.work for kernel in group), work.Work())
        times = [sum(x.seconds for x in group), *work.estimate_resource_seconds(total).values()]
        rows.append((times, len(group), total["bytes"], label))
    lines = ["estimate us    memory    matmul  elementwise  count        MB  kernel"]
    for (seconds, memory, matmul, elementwise), count, byte_count, label in sorted(rows)[::-1]:
        lines.append(
            f"{seconds * 1e6:11.1f} {memory * 1e6:9.1f} {matmul * 1e6:9.1f} "
            f"{elementwise * 1e6:12.1f} {count:6} {byte_count / 1e6:9.1f}  {label}"
        )
    return "\n".join(lines[: row_count + 1])


def _label_by_source(kernel: Kernel) -> str:
    return f"{kernel.name} {kernel.source[-90:]}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.gpu_estimate", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the estimates to this file")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS))
    harness.add_override_flag(parser, "--set", "config overrides for every step")
    parser.add_argument("--devices", type=int, default=1, help="the number of GPUs")
    parser.add_argument("--kernels", type=int, default=0, help="list this many, slowest first")
    parser.add_argument("--hlo", type=Path, help="write each step's HLO to this directory")
    args = parser.parse_args(argv)
    if not cross_compilation.has_cuda_plugin():
        parser.error("JAX's CUDA plugin is missing: install the `cuda` extra, on Linux")
    if args.hlo:
        args.hlo.mkdir(parents=True, exist_ok=True)
    overrides = dict(args.set)

    rates = ", ".join(f"{rate:.3g} {resource}" for resource, rate in work.RATES.items())
    print(METHOD, cross_compilation.ATTENTION_STAND_IN, sep="\n")
    print(f"Rates per second: {rates}. A launch takes {work.LAUNCH_SECONDS * 1e6:g} us.")
    entries = {}
    for name in args.only:
        hlo_path = args.hlo and args.hlo / f"{name}.hlo"
        entry, kernels = estimate_step(STEPS[name], overrides, args.devices, hlo_path)
        entries[name] = entry
        print(
            f"\n{name}: an estimated {entry['estimated_seconds'] * 1e3:.3f} ms for "
            f"{entry['batch_size']} images, {entry['kernel_count']} kernels, "
            f"{entry['traffic_bytes'] / 1e9:.2f} GB of traffic, "
            f"{entry['peak_bytes'] / 1e9:.2f} GB at the peak"
        )
        if work.UNKNOWN_LOOPS in entry["work"]:
            print("Underestimated: a Pallas loop has dynamic bounds, and counts as one iteration.")
        print(format_kernel_table(kernels, lambda kernel: kernel.category, 15), flush=True)
        if args.kernels:
            print(f"\n{format_kernel_table(kernels, _label_by_source, args.kernels)}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(entries, indent=2) + "\n")


if __name__ == "__main__":
    main()
