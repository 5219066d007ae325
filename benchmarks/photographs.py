"""Generated JPEG files, and the stream of training batches that decodes them."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import workloads
from ieam_jax.config.schema import Config
from ieam_jax.tools import synthetic

_CLASS_COUNT = 4


def create_directory(image_count: int, width: int, height: int) -> Path:
    """A temporary directory with a subdirectory per class, until this process exits."""
    directory = Path(tempfile.mkdtemp(), "images")
    atexit.register(shutil.rmtree, directory.parent, ignore_errors=True)
    random = np.random.default_rng(0)
    for index in range(image_count):
        # Blurred noise compresses about as well as a photograph.
        noise = random.integers(256, size=(height // 6 + 1, width // 6 + 1, 3), dtype=np.uint8)
        path = directory / str(index % _CLASS_COUNT) / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(noise).resize((width, height)).save(path, quality=90)
    return directory


def build_feed(config: Config, directory: Path, first_epoch: bool) -> Any:
    """The config's feed for the files. With `first_epoch`, it decodes an image at every use."""
    from ieam_jax.data import loader
    from ieam_jax.fewshot import batches as few_shot
    from ieam_jax.tasks.task import create_task
    from ieam_jax.training import feeds
    from ieam_jax.weights.initial import create_backbone
    from ieam_jax.zsl import batches as zero_shot
    from ieam_jax.zsl.rotation_sources import RotationSources

    os.environ["TFDS_DATA_DIR"] = str(directory.parent / "prepared")
    loader.MAX_CACHED_BYTES *= not first_epoch
    dataset = create_task(
        workloads.load_config("custom_fewshot", {"data.source": str(directory)})
    ).open_dataset()
    backbone = create_backbone(config)
    split = np.arange(len(dataset.splits.images))
    if config.task == "few_shot":
        return few_shot.create_feed(config, backbone, dataset, split)
    pool = RotationSources(config, dataset).create_pool(split, split[:0])
    arguments = dataset, split, pool, synthetic.create_embeddings()
    return feeds.Streamed(
        zero_shot.stream_batches(config, backbone.get_preprocessor("stretch"), *arguments)
    )
