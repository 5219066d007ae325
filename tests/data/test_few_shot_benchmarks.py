"""The few-shot benchmarks, on made-up files in their layouts."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from ieam_jax.data import records
from ieam_jax.errors import UserError
from ieam_jax.runs.preparation import prepare_dataset
from tests.helpers import encode_jpeg, load_config, write_images

pytestmark = pytest.mark.slow

# An image of a base, a validation and a novel class.
LAYOUTS = {
    "mini_imagenet": ["images/n0153282900000005.jpg", "val/n01855672_0.jpg", "n07613480/1.JPEG"],
    "cifar_fs": ["data/train/1.png", "data/otter/1.png", "meta-test/baby/1.png"],
    "tiered_imagenet": ["train/n01/1.jpg", "val/n02/1.jpg", "test/n03/1.jpg"],
    "omniglot": [
        f"x/{x}/1.png"
        for x in ("Gurmukhi/character41", "Hebrew/character01", "Gurmukhi/character42")
    ],
}


def open_dataset(config, source, **fields):
    return prepare_dataset(load_config(config, {"data.source": source, **fields}))


@pytest.mark.parametrize("name", LAYOUTS)
def test_classes_fall_into_the_standard_splits(tmp_path, name):
    source = write_images(tmp_path / "data", LAYOUTS[name])
    dataset = open_dataset(name, source)
    splits = dataset.splits
    for path, split in zip(LAYOUTS[name], (splits.base, splits.val, splits.novel), strict=True):
        assert dataset.read_image(split[0]) == (source / path).read_bytes()
        assert len(splits.get_classes(split)) == (4 if name == "omniglot" else 1)
    if name == "omniglot":
        upright, inverted = (Image.open(io.BytesIO(dataset.read_image(x))) for x in splits.val[:2])
        np.testing.assert_array_equal(np.rot90(upright, 2), inverted)
    assert not dataset.official
    (source / LAYOUTS[name][1]).unlink()
    with pytest.raises(UserError, match=f"no image of {name}'s val classes"):
        open_dataset(name, source)


def test_novel_classes_come_from_another_data_set(tmp_path, toy):
    source = write_images(tmp_path / "data", LAYOUTS["cifar_fs"])
    dataset = open_dataset("cifar_fs", source, data__test_name="cub", data__test_source=toy.source)
    splits = dataset.splits
    names = [
        [splits.class_names[x] for x in splits.get_classes(y)] for y in (splits.val, splits.novel)
    ]
    assert names == [["otter"], ["004.Bird_4", "008.Bird_8"]]
    assert dataset.read_image(splits.novel[0]) == (toy.images / toy.paths[30]).read_bytes()
    (source / LAYOUTS["cifar_fs"][0]).write_bytes(dataset.read_image(splits.novel[0]))
    with pytest.raises(UserError, match="would train or validate on test images"):
        open_dataset("cifar_fs", source, data__test_name="cub", data__test_source=toy.source)


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_prepared_tfds_data_set(tmp_path, monkeypatch, file_format):
    from array_record.python.array_record_module import ArrayRecordReader

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    tfds, directory = records.import_tfds(), tmp_path / "pets" / "1.0.0"
    directory.mkdir(parents=True)
    features = {
        "photo": tfds.features.Image(),
        "kind": tfds.features.ClassLabel(names=list("dcba")),
    }
    identity = tfds.core.DatasetIdentity("pets", tfds.core.Version("1.0.0"), str(directory), "pets")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, 100, file_format="array_record")
    writer.initialize_splits(["train"])
    images = [encode_jpeg(100, seed) for seed in range(5)]
    examples = ({"photo": io.BytesIO(x), "kind": n - 1} for n, x in enumerate(images))
    writer.add_examples({"train": examples})
    writer.close_all()
    if file_format == "tfrecord":  # Writing one takes TensorFlow.
        (shard,) = directory.glob("*.array_record*")
        framed = (
            struct.pack("<Q4x", len(x)) + x + bytes(4)
            for x in ArrayRecordReader(str(shard)).read_all()
        )
        shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(
            b"".join(framed)
        )
        shard.unlink()
    dataset = open_dataset("tfds_fewshot", "pets")
    assert dataset.splits.class_names == ["00000.d", "00001.c", "00002.b", "00003.a"]
    assert [dataset.read_image(x) for x in dataset.splits.novel] == images[4:]
    with pytest.raises(UserError, match="tfds build"):
        open_dataset("tfds_fewshot", "plants")


def test_benchmark_without_a_download_asks_for_a_copy():
    with pytest.raises(UserError, match=r"no public download.*data\.source"):
        open_dataset("mini_imagenet", "")
