"""Times the training loop, with its input and logging, beside the bare step that it repeats.

example: uv run python -m benchmarks.loop --set model.backbone=vit_small_patch16_224
"""

import dataclasses
import functools
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks import harness, photographs, workloads
from benchmarks.contender import Workload
from ieam_jax.config.schema import Config
from ieam_jax.tools import synthetic

PEERS = {"cpu": ["bare-step"], "cuda": ["bare-step"]}
_CUB_IMAGE_SIZE = 500, 375


def _build_training(config: Config, directory: Path | None) -> synthetic.Training:
    if directory is None:
        return synthetic.build_training(config)
    feed = photographs.build_feed(config, directory, first_epoch=True)
    return synthetic.Training(synthetic.create_learner(config), feed, "none")


def build_loop(config: Config, directory: Path | None, step_count: int) -> Workload:
    from ieam_jax.runs.directory import RunDirectory
    from ieam_jax.training import checkpoints, loop

    training = _build_training(config, directory)
    learner, feed, batch_size = training.learner, training.feed, config.train.batch_size

    def run_loop(step_count: int) -> dict[str, float]:
        # The loop leaves its first step out of its timing, and its checkpoints too.
        stage = loop.Stage("loop", step_count + 1, 10**9, batch_size, learner, lambda: None, feed)
        with (
            tempfile.TemporaryDirectory() as workdir,
            mock.patch.object(checkpoints.Checkpoints, "save"),
        ):
            history = loop.fit(stage, RunDirectory(workdir), config.train)[1]
        return {
            "unit_seconds": history.timed_seconds * batch_size / history.timed_images,
            "input_wait_fraction": history.input_seconds / history.timed_seconds,
        }

    workload = workloads.wrap_jax_step(
        lambda: run_loop(1), learner.backbone.dtype, residency=training.residency
    )
    return dataclasses.replace(workload, measure=lambda: run_loop(step_count), profile=None)


def build_bare_step(config: Config, directory: Path | None, setup: str) -> Workload:
    workload = workloads.wrap_training(config, _build_training(config, directory))
    return dataclasses.replace(workload, profile=None)


def define_benchmark(argv: list[str] | None = None) -> harness.Benchmark:
    parser = harness.create_parser(__doc__, PEERS, "bare-step")
    parser.add_argument("--config", default="cub")
    harness.add_override_flag(parser, "--set", "config overrides")
    parser.add_argument("--steps", type=int, default=5, help="of the loop, in each round")
    parser.add_argument(
        "--first-epoch", action="store_true", help="decode JPEG files of CUB's size for every step"
    )
    parser.set_defaults(rounds=3)
    args = parser.parse_args(argv)
    config = workloads.load_config(args.config, dict(args.set))
    directory = photographs.create_directory(64, *_CUB_IMAGE_SIZE) if args.first_epoch else None
    ours = {harness.OURS: functools.partial(build_loop, config, directory, args.steps)}
    peer = functools.partial(build_bare_step, config, directory)
    return harness.Benchmark(ours, peer, args, config.train.batch_size)


if __name__ == "__main__":
    harness.run_benchmark(define_benchmark())
