"""Compares heads with easyfsl's on the same features and episodes: accuracy, and time.

Ours is timed with its compilation, and again without.

example: uv run --group peers python -m benchmarks.easyfsl_peer features.npz
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import easyfsl.methods
import jax
import numpy as np
import torch

from ieam_jax.fewshot.episodes import EpisodeShape
from ieam_jax.fewshot.evaluation import draw_episode_keys, episode_accuracies, run_episode
from ieam_jax.fewshot.heads import Prototypes


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def compare(features: np.ndarray, labels: np.ndarray, shape: EpisodeShape, count: int) -> str:
    head, peer = Prototypes(), easyfsl.methods.PrototypicalNetworks()
    draw = jax.jit(jax.vmap(run_episode, (None, None, None, None, 0)), static_argnums=(0, 1))
    episodes = map(np.array, draw(head, shape, features, labels, draw_episode_keys(0, count))[0])
    tensor, classes = torch.from_numpy(features), torch.arange(shape.ways)

    @torch.inference_mode()
    def run_peer_episode(support: np.ndarray, queries: np.ndarray) -> float:
        peer.process_support_set(tensor[support.ravel()], classes.repeat_interleave(shape.shots))
        predictions = peer(tensor[queries.ravel()]).argmax(dim=1)
        return 100 * (predictions == classes.repeat_interleave(shape.queries)).float().mean().item()

    theirs, peer_seconds = time_call(lambda: list(map(run_peer_episode, *episodes)))
    (ours, cold), (_, warm) = (
        time_call(lambda: episode_accuracies(head, features, labels, shape, count))
        for _ in range(2)
    )
    return (
        f"{shape.shots}-shot: {ours.mean():.2f} against {np.mean(theirs):.2f}, in {cold:.2f} s "
        f"({warm:.2f} s compiled) against {peer_seconds:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.easyfsl_peer", description=__doc__)
    parser.add_argument("features", type=Path, help="from `embed`, of a directory per class")
    parser.add_argument("--episodes", type=int, default=10_000)
    args = parser.parse_args()
    arrays = np.load(args.features)
    labels = np.unique([Path(x).parent.name for x in arrays["paths"]], return_inverse=True)[1]
    for shots in 1, 5:
        print(compare(arrays["features"], labels, EpisodeShape(5, shots, 15), args.episodes))


if __name__ == "__main__":
    main()
