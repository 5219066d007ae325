"""Stored runs resume only if these values, which release 0.1.0 computed, stay the same."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ieam_jax.data import images, inputs, unlabelled
from ieam_jax.data.preprocessing import pad_to_canvas
from ieam_jax.data.records import Records
from tests.data.generators import (
    build_few_shot,
    build_zero_shot,
    encode_16_bit_color_png,
    encode_image,
    list_names,
    write_attribute_table,
    write_tree,
)

STORED = Path(__file__).parents[1] / "stored" / "format_1"


@pytest.mark.parametrize("reader_version", [1, 2])
def test_stored_run_keeps_its_fingerprints(reader_version):
    expected = json.loads((STORED / "zero_shot" / "config.json").read_text())["fingerprints"]
    del expected["model.backbone"]
    fields = {"attributes": STORED / "table.csv", "reader_version": reader_version}
    assert build_zero_shot(STORED / "photos", **fields).fingerprints == expected


def test_stored_records_open():
    records = Records(STORED / "prepared")
    expected = [(STORED / "photos" / name).read_bytes() for name in records.digests]
    assert [records[index] for index in range(6)] == expected


@pytest.mark.parametrize("reader_version", [1, 2])
def test_ordinary_source_keeps_its_splits(tmp_path, reader_version):
    classes = [f"c{n}" for n in range(13)]
    names = [f"{name}/{k}.jpg" for n, name in enumerate(classes) for k in range(3 + n)]
    source = write_tree(tmp_path / "photos", names)
    table = write_attribute_table(tmp_path / "table.csv", [*classes, "new"])
    versions = {"reader_version": reader_version, "split_version": 1}
    datasets = [build_zero_shot(source, attributes=table, **versions)] + [
        build_few_shot(source, *requirements, **versions)
        for requirements in [(2, 5, False), (2, 5, True), (5, 10, True)]
    ]
    assert {x.fingerprints["data.source"] for x in datasets} == {"c5e733373959e001"}
    assert [x.fingerprints["data.splits"] for x in datasets] == [
        *("cabdd8c696f51358", "262ead1bf1926d72", "efcd3783b764dc84", "caca2c74239b26dd")
    ]


def test_version_1_keeps_split_classes_conflicts_and_its_extensions(tmp_path):
    names = [*list_names(["train", "test"]), "train/a/2.ppm"]
    source = write_tree(tmp_path / "root" / "photos", names)
    shutil.copy(source / "train/a/0.png", source / "test/b/9.png")
    archive = Path(shutil.make_archive(tmp_path / "root", "zip", tmp_path / "root"))
    for path, fingerprint in (source, "45a70c49cc66caf3"), (archive, "e52e897cd35484f8"):
        actual = build_few_shot(path, reader_version=1).fingerprints
        assert actual == {"data.source": "49470456735ff1f5", "data.splits": fingerprint}
        assert build_few_shot(path).splits.class_names == ["a", "b"]
        assert [len(unlabelled.select_directory(path, x).names) for x in (1, 2)] == [9, 10]


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        (np.uint16, [0, 2000, 4095], [0, 8, 16]),
        (np.float32, [-1, 0.6, 1.01], [0, 1, 1]),
        (np.int32, [0, 20_000, 100_000], [0, 51, 255]),
    ],
)
def test_version_1_scales_files_by_their_maximum(dtype, values, expected):
    encoded = encode_image(Image.fromarray(np.array([values], dtype)), "TIFF")
    assert pad_to_canvas(encoded, 3, 1)["canvas"][0, :, 0].tolist() == expected


def test_version_1_scales_color_by_its_dtype():
    values = np.full((2, 2, 3), 4000, np.uint16)
    assert images.decode_rgb(encode_16_bit_color_png(values), 2, 1).getpixel((0, 0)) == (15,) * 3
    assert next(inputs.iterate_images(values, 1)).getpixel((0, 0)) == (16,) * 3
