import shutil

import numpy as np
import pytest
import scipy.io

from ieam_jax.data import xlsa
from ieam_jax.data.datasets import cub
from ieam_jax.errors import UserError


def read_splits(toy):
    return xlsa.read_splits(toy.splits, "CUB", "images")


@pytest.mark.parametrize("release", [2018, 2019, 2020])
def test_every_release_gives_the_same_splits(toy, release):
    toy.write_splits(release)
    splits = read_splits(toy)
    assert splits.images == toy.paths
    np.testing.assert_array_equal(splits.labels, toy.labels)
    for name, indices in toy.split_indices.items():
        np.testing.assert_array_equal(getattr(splits, name), indices)


def test_missing_attribute_reads_as_zero(toy):
    toy.attributes[2, 3] = -1
    toy.write_splits()
    toy.attributes[2, 3] = 0
    np.testing.assert_array_equal(read_splits(toy).attributes, toy.attributes)


def test_features_are_never_loaded(toy, monkeypatch):
    loaded, loadmat = set(), scipy.io.loadmat

    def record_variables(*arguments, **options):
        loaded.update(content := loadmat(*arguments, **options))
        return content

    monkeypatch.setattr(scipy.io, "loadmat", record_variables)
    read_splits(toy)
    assert "image_files" in loaded
    assert "features" not in loaded


@pytest.mark.parametrize(
    ("split", "other_split", "message"),
    [
        ("test_seen", "train", "an image is in two splits"),
        ("trainval", "test_seen", "do not add up"),
    ],
)
def test_leaking_splits_are_refused(toy, split, other_split, message):
    toy.split_indices[split] = np.append(
        toy.split_indices[split], toy.split_indices[other_split][0]
    )
    toy.write_splits()
    with pytest.raises(UserError, match=message):
        read_splits(toy)


def test_damaged_and_missing_files_are_named(toy):
    table = toy.tables / "att_splits.mat"
    for content in (b"", b"<html>" * 40, table.read_bytes()[:300]):
        table.write_bytes(content)
        with pytest.raises(UserError, match=r"att_splits\.mat in data\.splits"):
            read_splits(toy)
    table.unlink()
    with pytest.raises(UserError, match=r"contains no CUB/att_splits\.mat"):
        read_splits(toy)


@pytest.mark.parametrize("release", ["2018", "2019"])
def test_real_releases_of_cub_agree(real_data, tmp_path, release):
    newest = xlsa.read_splits(real_data / "xlsa17", "CUB", "images")
    for directory in ("xlsa17/data/CUB", f"xlsa17-other-releases/{release}/CUB"):
        for path in (real_data / directory).iterdir():
            shutil.copyfile(path, tmp_path / path.name)
    older = xlsa.read_splits(tmp_path, "CUB", "images")
    assert older.get_counts() == newest.get_counts() == cub.COUNTS
    assert len(older.trainval) == 7057
    assert older.compute_fingerprint() == newest.compute_fingerprint()

    unit_norm = newest.attributes / np.linalg.norm(newest.attributes, axis=1, keepdims=True)
    np.testing.assert_allclose(unit_norm, scipy.io.loadmat(tmp_path / "att_splits.mat")["att"].T)
