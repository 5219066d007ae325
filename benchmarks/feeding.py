"""Times the input pipeline beside a PyTorch DataLoader with PIL, on generated JPEG files.

Both give the batches of a long training. Ours then decodes each image once, unless --first-epoch.

example: uv run --group peers python -m benchmarks.feeding --width 4000 --height 3000 --images 32
"""

import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import harness, photographs, workloads
from benchmarks.contender import Workload

PEERS = {"cpu": ["plain", "draft"], "cuda": ["plain", "draft"]}
BATCH_SIZE = 32
_CONFIGS = {
    "zero_shot": ("cub", {"rotation.sources": "none"}),
    "few_shot": ("cub_fewshot", {"model.backbone": "resnet18"}),  # A ResNet's images stream.
}


def build_ours(directory: Path, image_count: int, task: str, first_epoch: bool) -> Workload:
    from ieam_jax.data import loader

    config_name, overrides = _CONFIGS[task]
    config = workloads.load_config(config_name, overrides | {"train.batch_size": str(BATCH_SIZE)})
    feed = photographs.build_feed(config, directory, first_epoch)

    def generate_batches() -> Iterator[object]:
        with loader.prefetch(feed.list_dispatches(0, 10**9, 10**9)) as batches:
            yield from batches

    batches = generate_batches()
    for _ in range(image_count // BATCH_SIZE):
        next(batches)
    workload = workloads.wrap_jax_step(lambda: next(batches), np.uint8)
    return dataclasses.replace(workload, prefetch_count=loader.THREADS, profile=None)


def _open_image(draft_side: int | None, path: str) -> Image.Image:
    image = Image.open(path)
    if draft_side:
        image.draft(None, (draft_side, draft_side))
    return image.convert("RGB")


def build_peer(directory: Path, task: str, setup: str) -> Workload:
    import torch
    import torchvision
    from torchvision.transforms import v2

    transforms = [v2.Resize((224, 224), v2.InterpolationMode.BICUBIC)]
    if task == "few_shot":
        transforms = [v2.RandomResizedCrop(84), v2.ColorJitter(0.4, 0.4, 0.4)]
    dataset = torchvision.datasets.ImageFolder(
        directory,
        v2.Compose([*transforms, v2.PILToTensor()]),
        loader=functools.partial(_open_image, 512 if setup == "draft" else None),
    )
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    workers = {"num_workers": os.cpu_count(), "multiprocessing_context": "fork"}
    batches = iter(torch.utils.data.DataLoader(dataset, BATCH_SIZE, sampler=sampler, **workers))
    workload = workloads.wrap_torch_step(lambda: next(batches), "torchvision")
    return dataclasses.replace(workload, prefetch_count=2 * os.cpu_count())


def define_benchmark(argv: list[str] | None = None) -> harness.Benchmark:
    parser = harness.create_parser(__doc__, PEERS, "plain, or draft for scaled JPEG decoding")
    parser.add_argument("--task", choices=_CONFIGS, default="zero_shot")
    parser.add_argument("--first-epoch", action="store_true", help="ours decodes every time")
    parser.add_argument("--images", type=int, default=256)
    parser.add_argument("--width", type=int, default=500)
    parser.add_argument("--height", type=int, default=375)
    args = parser.parse_args(argv)
    directory = photographs.create_directory(args.images, args.width, args.height)
    ours = functools.partial(build_ours, directory, args.images, args.task, args.first_epoch)
    peer = functools.partial(build_peer, directory, args.task)
    return harness.Benchmark({harness.OURS: ours}, peer, args, BATCH_SIZE)


if __name__ == "__main__":
    harness.run_benchmark(define_benchmark())
