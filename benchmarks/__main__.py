"""Runs benchmarks beside their peers. Other flags, such as --rounds 3, are passed on to each.

example: uv run --group peers python -m benchmarks --only vit_s_train episodes --json out.json
"""

import argparse
import json
from pathlib import Path

from benchmarks import harness, suite

# On a CPU, all peers of these at batch 64 would take an hour and more memory than a laptop has.
_LARGE = ("vit_l_train", "vit_l_inference", "resnet101_train")
_GPU_ONLY = ("attnconv6_bf16_train", "attnconv6_loop", "vit_l_first_epoch")


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suite.BENCHMARKS)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args, shared_flags = parser.parse_known_args()
    machine_kind, results = harness.get_machine_kind(), {}
    skipped = () if machine_kind == "cuda" else _GPU_ONLY
    for name in args.only or [name for name in suite.BENCHMARKS if name not in skipped]:
        print(f"\n## {name}\n", flush=True)
        flags = []
        if name in _LARGE and machine_kind != "cuda":
            flags = ["--batch-size=8", "--peers", f"{machine_kind}-eager"]
        results[name] = harness.run_benchmark(suite.define_benchmark(name, *flags, *shared_flags))
        if args.json:
            args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
