"""Times Baseline++ episodes at 1 and at 5 shots beside a PyTorch loop, from random features.

Ours traces and compiles again in every round.

example: uv run --group peers python -m benchmarks.episodes
"""

import dataclasses
import functools

import numpy as np

from benchmarks import harness, workloads
from benchmarks.contender import Workload

PEERS = {"cpu": ["one-thread", "all-threads"], "cuda": ["one-thread", "gpu"]}
_CLASSES, _IMAGES_PER_CLASS = 50, 59


def generate_features(width: int) -> np.ndarray:
    shape = _CLASSES, _IMAGES_PER_CLASS, width
    return np.maximum(np.random.default_rng(0).standard_normal(shape, np.float32), 0)


def build_ours(episodes: int, width: int) -> Workload:
    import jax

    from ieam_jax.fewshot import evaluation

    config = workloads.load_config("cub_fewshot", {"test.episodes": str(episodes)})
    features = generate_features(width).reshape(-1, width)
    labels = np.arange(_CLASSES).repeat(_IMAGES_PER_CLASS)

    def step() -> object:
        jax.clear_caches()
        return evaluation.evaluate_features(config, features, labels)

    return dataclasses.replace(workloads.wrap_jax_step(step, np.float32), profile=None)


def build_peer(episodes: int, width: int, max_episodes: int | None, setup: str) -> Workload:
    import torch

    from benchmarks import fewshot_peer

    if setup == "one-thread":
        torch.set_num_threads(1)
    test = workloads.load_config("cub_fewshot").test
    by_class = list(
        torch.from_numpy(generate_features(width)).to("cuda" if setup == "gpu" else "cpu")
    )

    timed = min(episodes, max_episodes or episodes)

    def step() -> None:
        for shots in test.shots:
            for _ in range(timed):
                fewshot_peer.episode_accuracy(by_class, test.ways, shots, test.queries)

    # One untimed episode loads the kernels, whose cost a few timed episodes would exaggerate.
    fewshot_peer.episode_accuracy(by_class, test.ways, 1, test.queries)
    return dataclasses.replace(
        workloads.wrap_torch_step(step), get_units_per_step=lambda: timed / episodes
    )


def define_benchmark(argv: list[str] | None = None) -> harness.Benchmark:
    parser = harness.create_parser(__doc__, PEERS, "one-thread or all-threads of the CPU, or gpu")
    parser.add_argument("--episodes", type=int, default=600, help="for each shot count")
    parser.add_argument("--features", type=int, default=1600)
    parser.add_argument("--peer-episodes", type=int, help="time the peer's loop on only this many")
    parser.set_defaults(rounds=3, seconds=0)
    args = parser.parse_args(argv)
    sizes = args.episodes, args.features
    ours = {harness.OURS: functools.partial(build_ours, *sizes)}
    peer = functools.partial(build_peer, *sizes, args.peer_episodes)
    return harness.Benchmark(ours, peer, args, 2 * args.episodes, "episodes", warm_up=False)


if __name__ == "__main__":
    harness.run_benchmark(define_benchmark())
