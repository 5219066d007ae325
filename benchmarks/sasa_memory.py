"""Prints the memory that AttnConv6's train step needs by kernel size, as the compiler counts it.

example: uv run python -m benchmarks.sasa_memory
"""

import argparse

from benchmarks import workloads
from ieam_jax.tools import synthetic


def count_temporary_bytes(similarity: str, kernel_size: int) -> int:
    overrides = {"network.similarity": similarity, "network.kernel_size": str(kernel_size)}
    config = workloads.load_config("cub_fewshot", overrides)
    learner = synthetic.create_learner(config)
    step = learner.step.lower(learner.get_state_shapes(), synthetic.create_batch(config)).compile()
    return step.memory_analysis().temp_size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--similarity", default="additive")
    parser.add_argument("--kernel-sizes", type=int, nargs="+", default=[3, 5, 7])
    args = parser.parse_args()
    print("| kernel | MiB |\n| --- | --- |")
    for size in args.kernel_sizes:
        print(
            f"| {size} | {count_temporary_bytes(args.similarity, size) / 2**20:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()
