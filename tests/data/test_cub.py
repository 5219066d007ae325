import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds

from ieam_jax.data import records
from ieam_jax.data.datasets import cub
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.errors import UserError
from tests.data.generators import build_zero_shot
from tests.helpers import encode_jpeg


def build_cub(toy, source=None, splits=None):
    return build_zero_shot(Path(source or toy.source), "cub", splits=Path(splits or toy.splits))


def test_images_match_their_labels(toy):
    dataset = build_cub(toy)
    for index, path in enumerate(toy.paths):
        assert dataset.read_image(index) == (toy.images / path).read_bytes()
        assert dataset.splits.class_names[dataset.splits.labels[index]] == Path(path).parent.name
    assert dataset.attribute_names == [f"has::{number}" for number in range(1, 6)]
    assert not dataset.official
    assert (
        len(tfds.builder_from_directory(dataset.records.directory).as_data_source("images")) == 80
    )


def test_grayscale_image_has_three_channels(toy):
    pixels = Preprocessor("stretch", 8)(build_cub(toy).read_image(3))
    assert pixels.shape == (8, 8, 3)
    assert (pixels == pixels[..., :1]).all()


def test_records_keep_every_byte():
    padded = encode_jpeg(0) + b"\0\0"  # NumPy's strings drop trailing zeros.
    assert records.prepare("padded", "key", lambda: [("a.jpg", padded)])[0] == padded


@pytest.mark.parametrize("archive_format", ["gztar", "tar", "zip"])
def test_archives_equal_directories(toy, tmp_path, archive_format):
    expected = build_cub(toy)
    (toy.images / toy.paths[0]).with_name("._Bird_0.jpg").write_bytes(b"macOS metadata")
    source = shutil.make_archive(tmp_path / "images", archive_format, toy.source)
    splits = shutil.make_archive(tmp_path / "splits", archive_format, tmp_path, "xlsa17")
    dataset = build_cub(toy, source, splits)
    assert dataset.fingerprints == expected.fingerprints
    assert dataset.attribute_names == expected.attribute_names
    assert dataset.read_image(17) == expected.read_image(17)


def test_any_directory_level_is_accepted(toy):
    assert build_cub(toy, toy.images, toy.tables).fingerprints == build_cub(toy).fingerprints


def test_data_is_prepared_once_until_it_changes(toy):
    first = build_cub(toy)
    written = (first.records.directory / "index.json").stat().st_mtime_ns
    assert (build_cub(toy).records.directory / "index.json").stat().st_mtime_ns == written
    toy.write_image(5, encode_jpeg(255))
    changed = build_cub(toy)
    assert changed.read_image(5) == encode_jpeg(255)
    assert changed.fingerprints["data.source"] != first.fingerprints["data.source"]


def test_all_unreadable_images_are_named_and_nothing_is_kept(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    toy.write_image(1, b"<html>")
    toy.write_image(79, encode_jpeg(9)[:-100])
    with pytest.raises(UserError, match=f"{toy.paths[1]}, {toy.paths[79]}"):
        build_cub(toy)
    assert not list((tmp_path / "prepared").rglob("*array_record*"))


def test_invalid_sources_name_the_cause(toy, tmp_path):
    complete = Path(shutil.make_archive(tmp_path / "images", "gztar", toy.source)).read_bytes()
    (tmp_path / "truncated.tgz").write_bytes(complete[: len(complete) // 2])
    (tmp_path / "page.tgz").write_text("<html>")
    shutil.copytree(toy.images, tmp_path / "twice" / "a")
    shutil.copytree(toy.images, tmp_path / "twice" / "b")
    (toy.images / toy.paths[12]).unlink()
    for source, message in [
        (toy.source / "attributes.txt", "not a directory, or a zip or tar archive"),
        (toy.splits, "contains none of the data set's images"),
        (tmp_path / "truncated.tgz", "not a complete zip or tar archive"),
        (tmp_path / "page.tgz", "not a complete zip or tar archive"),
        (tmp_path / "twice", "twice"),
        (toy.source, f"lacks 1 of the 80 images .* {toy.paths[12]}"),
    ]:
        with pytest.raises(UserError, match=message):
            build_cub(toy, source)


@pytest.mark.slow
def test_box_crops_are_complete_but_not_official(real_data):
    dataset = build_zero_shot(real_data / "cub-box-crops", "cub", splits=real_data / "xlsa17")
    splits = dataset.splits
    assert splits.get_counts() == cub.COUNTS
    assert not dataset.official
    assert dataset.attribute_names[1] == "has_bill_shape::dagger"
    directories = [name.partition("/")[0] for name in splits.images]
    assert directories == np.array(splits.class_names)[splits.labels].tolist()


def test_published_images_are_recognized(real_data):
    def generate_originals():
        for name in cub._ORIGINAL_DIGESTS:
            yield name, (real_data / "cub-originals" / Path(name).name).read_bytes()

    assert cub._are_published(real_data, records.prepare("originals", "key", generate_originals))
