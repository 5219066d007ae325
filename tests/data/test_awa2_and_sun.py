import io
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from ieam_jax.data import xlsa
from tests.data.generators import build_zero_shot
from tests.helpers import ToyCub, encode_jpeg

# From Xian et al.: seen and unseen classes, attributes, images, and the four splits.
PUBLISHED = {
    "awa2": [40, 10, 85, 37_322, 16_187, 7_340, 5_882, 7_913],
    "sun": [645, 72, 102, 14_340, 9_280, 1_040, 2_580, 1_440],
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_source_is_any_directory_level_or_an_archive(tmp_path, name):
    toy = ToyCub(tmp_path, name)
    for source in toy.source, toy.images, shutil.make_archive(tmp_path / "x", "zip", toy.source):
        dataset = build_zero_shot(Path(source), name, splits=toy.splits)
        assert dataset.read_image(41) == (toy.images / toy.paths[41]).read_bytes()
        assert (dataset.attribute_names[4], dataset.official) == ("attribute_5", False)


def write_source(source, members):
    if source.suffix == ".zip":
        with zipfile.ZipFile(source, "w") as archive:
            for name, content in members:
                archive.writestr(name, content)
    elif source.suffix == ".tgz":
        with tarfile.open(source, "w:gz", compresslevel=1) as archive:
            for name, content in members:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    else:
        for name, content in members:
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["awa2.zip", "sun"])
def test_real_splits_with_generated_images(real_data, tmp_path, source):
    name, image = source.partition(".")[0], encode_jpeg(99)
    root = {"awa2": "Animals_with_Attributes2/JPEGImages", "sun": "images"}[name]
    listed = xlsa.read_splits(real_data / "xlsa17", name.upper(), root.split("/")[-1]).images
    metadata = real_data / f"{name}-metadata"
    members = [(str(x.relative_to(metadata)), x.read_bytes()) for x in metadata.glob("*/*")]
    write_source(
        tmp_path / source, members + [(f"{root}/{x}", image + x.encode()) for x in listed[::-1]]
    )

    dataset = build_zero_shot(tmp_path / source, name, splits=real_data / "xlsa17")
    splits = dataset.splits
    assert list(splits.get_counts().values()) == PUBLISHED[name]
    assert dataset.official
    assert dataset.attribute_names[1] == {"awa2": "white", "sun": "driving"}[name]
    assert splits.attributes.min() == 0
    for index in range(0, len(listed), 19):  # Each image ends in its own path.
        *directories, _ = dataset.read_image(index)[len(image) :].decode().split("/")
        assert "_".join(directories[name == "sun" :]) == splits.class_names[splits.labels[index]]


@pytest.mark.parametrize("name", PUBLISHED)
def test_2019_release_gives_the_same_splits(real_data, tmp_path, name):
    directory, root = name.upper(), {"awa2": "JPEGImages", "sun": "images"}[name]
    for release in ("xlsa17/data", "xlsa17-other-releases/2019"):
        for path in (real_data / release / directory).iterdir():
            shutil.copyfile(path, tmp_path / path.name)
    actual, expected = (
        xlsa.read_splits(x, directory, root) for x in (tmp_path, real_data / "xlsa17")
    )
    assert list(actual.get_counts().values()) == PUBLISHED[name]
    np.testing.assert_array_equal(actual.val, expected.val)
