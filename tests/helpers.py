"""Comparisons, and small made-up data in the formats that users bring."""

import io
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import scipy.io
from PIL import Image

from ieam_jax import config as configs
from ieam_jax.config.validation import validate_config
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, ZERO_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.main import main
from ieam_jax.storage.arrays import load_arrays
from ieam_jax.weights.backbone import find_family

ROOT = Path(__file__).parent.parent
EMBEDDINGS = np.random.default_rng(0).normal(size=(4, 5))  # For the toy's training classes.


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    assert np.isfinite([actual, expected]).all()  # `max` would pass over a NaN.
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def assert_same(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)


def load_config(spec, overrides=None, exempt=()):
    """A validated config, as the runner has it for a ViT."""
    texts = {name.replace("__", "."): str(value) for name, value in (overrides or {}).items()}
    return validate_config(configs.load(spec, texts), exempt)


def train(config, directory):
    """A run without its report, which is slow to draw."""
    from ieam_jax.runs import runner

    return runner.train(config, directory).results


def create_timm_backbone(name):
    return find_family(name).from_name(name)


def open_zero_shot_dataset(name, source=None, splits=None):
    return ZERO_SHOT_DATASETS.get(name)(DatasetRequest(Path(source), splits and Path(splits)))


def open_few_shot_dataset(name, source):
    return FEW_SHOT_DATASETS.get(name)(DatasetRequest(Path(source)))


def stream_seen_batches(config, dataset, split):
    from ieam_jax.zsl import batches
    from ieam_jax.zsl.rotation_sources import RotationSources

    pool = RotationSources(config, dataset).create_pool(split, [])
    preprocessor = Preprocessor("stretch", config.model.image_size)
    return batches.stream_batches(config, preprocessor, dataset, split, pool, EMBEDDINGS)


def read_params(run):
    return load_arrays(run / "model" / "weights.safetensors")["params"]


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def start_python(*arguments, devices=1, **options):
    """Starts Python on a number of simulated devices."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def read_stdout(process):
    out, err = process.communicate(timeout=600)
    assert process.returncode == 0, err
    return out


def zero_bytes(path):
    """Damages a file's content, and leaves its header and its size."""
    content = bytearray(path.read_bytes())
    start = len(content) * 3 // 4
    content[start : start + 64] = bytes(64)
    path.write_bytes(content)


def encode_jpeg(color, seed=0, mode="RGB"):
    pixels = np.random.default_rng(seed).normal(color, 25, (20, 24, 3)).clip(0, 255)
    encoded = io.BytesIO()
    Image.fromarray(pixels.astype(np.uint8)).convert(mode).save(encoded, "JPEG")
    return encoded.getvalue()


# The directory of all images, that of class n, and the name of image k.
LAYOUTS = {
    "cub": ("CUB_200_2011/images", "{n:03}.Bird_{n}", "Bird_{k}.jpg"),
    "awa2": ("Animals_with_Attributes2/JPEGImages", "bird+{n}", "bird+{n}_{k}.jpg"),
    "sun": ("images", "b/bird/kind_{n}", "sun_{k}.jpg"),
}


def write_images(directory, names, color=200):
    for seed, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_jpeg(color, seed))
    return directory


class ToyCub:
    """A benchmark's layout and xlsa17's: 4 train, 2 val and 2 unseen classes, of 10 images each."""

    def __init__(self, directory, name="cub"):
        self.root, class_directory, file = LAYOUTS[name]
        self.source, self.splits = directory / name, directory / "xlsa17"
        self.images = self.source / self.root
        self.tables = self.splits / "data" / name.upper()
        directories = [class_directory.format(n=n) for n in range(1, 9)]
        # A label is never the directory's number.
        self.class_names = directories[3:] + directories[:3]
        self.paths = [
            f"{class_directory}/{file}".format(n=n + 1, k=k) for n, k in np.ndindex(8, 10)
        ]
        self.labels = np.array([self.class_names.index(p.rpartition("/")[0]) for p in self.paths])
        self.attributes = np.random.default_rng(0).uniform(0, 100, (8, 5))
        seen, test = self.labels < 6, np.arange(80) % 10 >= 8
        self.split_indices = {
            "train": np.flatnonzero((self.labels < 4) & ~test),
            "val": np.flatnonzero(seen & (self.labels >= 4) & ~test),
            "trainval": np.flatnonzero(seen & ~test),
            "test_seen": np.flatnonzero(seen & test),
            "test_unseen": np.flatnonzero(~seen),
        }
        for index, label in enumerate(self.labels):
            mode = "L" if index == 3 else "RGB"
            self.write_image(index, encode_jpeg(self.attributes[label, :3] * 2.5, index, mode))
        (self.source / "attributes.txt").write_text("".join(f"{n} has::{n}\n" for n in range(1, 6)))
        self.write_splits()

    def write_image(self, index, encoded):
        path = self.images / self.paths[index]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded)

    def write_splits(self, release=2020):
        def cells(strings):
            return np.array(strings, object)[:, None]

        indices = dict(self.split_indices)
        if release == 2018:
            indices["train"] = np.flatnonzero(self.labels < 4)
            indices["val"] = np.flatnonzero(np.isin(self.labels, (4, 5)))
        if release == 2019:
            del indices["train"], indices["val"]
        self.tables.mkdir(parents=True, exist_ok=True)
        listing = {
            "image_files": cells([f"/elsewhere/{self.root}//{path}" for path in self.paths]),
            "labels": (self.labels[:, None] + 1).astype(np.uint8),
            "features": np.zeros((16, 80)),
        }
        table = {
            f"{name}_loc": (at[::-1, None] + 1).astype(np.uint8) for name, at in indices.items()
        }
        table |= {"allclasses_names": cells(self.class_names), "original_att": self.attributes.T}
        scipy.io.savemat(self.tables / "res101.mat", listing)
        scipy.io.savemat(self.tables / "att_splits.mat", table)
        (self.tables / "trainclasses1.txt").write_text("\r\n".join(self.class_names[:4]))
        (self.tables / "valclasses1.txt").write_text("\n".join(self.class_names[4:6]) + "\n")

    def overrides(self, **fields):
        """Config fields for a run of seconds. `train__epochs=1` sets train.epochs."""
        return {
            "data.source": str(self.source),
            "data.splits": str(self.splits),
            "model.backbone": "vit_demo_patch8_16",
            "model.pretrained": "False",
            "model.image_size": "16",
            "optimizer.backbone.rate": "1e-3",
            "optimizer.attribute_head.rate": "1e-2",
            "train.batch_size": "16",
            "train.epochs": "3",
            "train.precision": "fp32",
        } | {name.replace("__", "."): str(value) for name, value in fields.items()}

    def config(self, recipe="paper", **fields):
        return load_config(f"cub:{recipe}", self.overrides(**fields), exempt=self.overrides())

    def flags(self, **fields):
        overrides = self.overrides(**fields).items()
        return ["--config", "cub", *(f"--config.{name}={value}" for name, value in overrides)]

    @staticmethod
    def format_flags(config):
        name = "cub" if config.task == "zero_shot" else "cub_fewshot"
        defaults, fields = load_config(name).flatten(), config.flatten()
        changed = [f"--config.{field}={x}" for field, x in fields.items() if x != defaults[field]]
        return ["--config", name, *changed]

    def few_shot(self, **fields):
        """The classes split into 4 base, 2 validation and 2 novel ones."""
        overrides = {
            "data.source": self.source,
            "model.backbone": "conv4",
            "model.image_size": 16,
            "train.epochs": 3,
            "head.kind": "prototypes",
            "select.shots": 1,
            "select.episodes": 20,
            "test.ways": 2,
            "test.shots": 1,
            "test.queries": 4,
            "test.episodes": 20,
        }
        if fields.get("loss__kind", "baseline++") != "baseline++":
            overrides |= {"loss.ways": 2, "loss.shots": 1, "loss.queries": 3}
        return load_config("cub_fewshot", overrides | fields, exempt=overrides)


class UserData:
    """A user's directory and table. A class is a colour, and its attributes are the channels."""

    def __init__(self, directory, classes=5, images=5, unseen=2):
        grid = np.array(list(itertools.product((30, 130, 230), repeat=3)))
        colors = np.random.default_rng(3).permutation(grid)[: classes + unseen]
        self.colors = {f"kind_{n:02}": color for n, color in enumerate(colors)}
        self.seen, self.unseen = list(self.colors)[:classes], list(self.colors)[classes:]
        self.directory = directory
        self.source, self.table = directory / "photos", directory / "table.csv"
        self.write(self.source, self.seen, images)
        self.write_table(self.table, self.colors)

    def write(self, directory, names, count, seed=0):
        for name, n in itertools.product(names, range(count)):
            (directory / name).mkdir(parents=True, exist_ok=True)
            (directory / name / f"{seed + n}.jpg").write_bytes(
                encode_jpeg(self.colors[name], seed + n)
            )
        return directory

    def write_table(self, path, names):
        rows = [",".join([name, *map(str, self.colors[name])]) for name in names]
        path.write_text("\n".join(["class,red,green,blue", *rows]))
        return path

    def config(self, spec="custom", **fields):
        overrides = {
            "data.source": self.source,
            "model.backbone": "vit_demo_patch8_16",
            "model.pretrained": False,
            "model.image_size": 16,
            "train.precision": "fp32",
        } | ({"test.episodes": 20} if "fewshot" in spec else {"data.attributes": self.table})
        return load_config(spec, overrides | fields)


def run_command(*words):
    return main([str(word) for word in words])


def draw_clusters(sizes, noise=1.0, seed=0, width=32):
    """Features and labels. The classes' means are the same for every seed, as is an offset."""
    means = 1 + np.random.default_rng(0).normal(size=(64, width))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    deviations = np.random.default_rng(seed + 1).normal(0, noise, (len(labels), width))
    return (means[labels] + deviations).astype(np.float32), labels


def draw_described_clusters(sizes, noise=1.0, seed=0):
    """Features, labels and attributes, of which the classes' means are a linear function."""
    rng = np.random.default_rng(0)
    attributes, projection = rng.random((64, 6))[: len(sizes)], rng.normal(0, 2, (6, 32))
    labels = np.repeat(np.arange(len(sizes)), sizes)
    deviations = np.random.default_rng(seed + 1).normal(0, noise, (len(labels), 32))
    return (attributes[labels] @ projection + deviations).astype(np.float32), labels, attributes
