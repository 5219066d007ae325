import os
import shutil
import sys

import numpy as np
import pytest

from ieam_jax.errors import UserError
from tests.data.generators import (
    build_few_shot,
    build_zero_shot,
    list_names,
    write_attribute_table,
    write_tree,
)
from tests.helpers import UserData, encode_jpeg


def build_dataset(own):
    return build_zero_shot(own.source, attributes=own.table)


def test_rows_match_directories_and_system_files_are_ignored(tmp_path, capsys):
    own = UserData(tmp_path)
    expected = build_dataset(own).splits
    assert "Unseen classes: kind_05, kind_06." in capsys.readouterr().err
    header, *rows = own.table.read_text().splitlines()
    own.table.write_text("\n".join([header, *rows[::-1]]).replace("kind_01", "KIND 01"))
    write_tree(own.source, [".DS_Store", "kind_00/._0.jpg", ".trash/a/b.jpg", "__MACOSX/c.png"])
    (own.source / "kind_05").mkdir()
    (own.source / "kind_00" / "loop").symlink_to(own.source)
    (own.source / "kind_00" / "4.jpg").rename(own.source / "kind_00" / "4.JPEG")
    actual = build_dataset(own).splits
    assert (actual.class_names, len(actual.images)) == (expected.class_names, 25)
    np.testing.assert_array_equal(actual.attributes, list(own.colors.values()))


def test_missing_row_suggests_the_typo(tmp_path):
    own = UserData(tmp_path)
    own.table.write_text(own.table.read_text().replace("kind_02", "knd_02"))
    with pytest.raises(UserError, match=r"class\(es\) kind_02 \(is the row 'knd_02' a typo"):
        build_dataset(own)


def test_unseen_class_similar_to_a_seen_one_is_reported(tmp_path, capsys):
    own = UserData(tmp_path)
    own.table.write_text(own.table.read_text().replace("kind_05", "kinnd_02"))
    build_dataset(own)
    log = capsys.readouterr().err
    assert (log.count("typo"), "If it is a typo for 'kind_02'" in log) == (1, True)


def test_all_unreadable_files_are_listed(tmp_path):
    own = UserData(tmp_path)
    (own.source / "kind_00" / "empty.png").touch()
    truncated = own.source / "kind_03" / "1.jpg"
    truncated.write_bytes(truncated.read_bytes()[:-80])
    with pytest.raises(UserError, match=r"kind_00/empty\.png, kind_03/1\.jpg"):
        build_dataset(own)


@pytest.mark.parametrize(
    ("source", "message"), [("photos/kind_00", "in no class directory"), (".", "only one class")]
)
def test_invalid_directory_level_is_refused(tmp_path, source, message):
    UserData(tmp_path)
    with pytest.raises(UserError, match=message):
        build_few_shot(tmp_path / source)


def test_splits_share_no_image_and_no_copy(tmp_path):
    own = UserData(tmp_path, classes=10)
    for path in list(own.source.glob("*/*.jpg")):
        shutil.copy(path, path.with_name(f"copy of {path.name}"))
    dataset = build_dataset(own)
    splits = dataset.splits
    subsets = splits.train, splits.val, splits.test_seen, splits.test_unseen
    assert [len(subset) for subset in subsets] == [24, 8, 8, 10]
    assert len({dataset.get_digest(index) for index in np.concatenate(subsets)}) == 50
    classes = [set(splits.get_classes(x)) for x in (splits.train, splits.val, splits.test_unseen)]
    assert [len(x) for x in (*classes, set.union(*classes))] == [6, 2, 2, 10]


def test_test_image_that_copies_a_training_image_is_dropped(tmp_path):
    write_tree(tmp_path, list_names(["train", "test"], count=1))
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "test/a/copy.png")
    assert build_few_shot(tmp_path).splits.images == list_names(["test", "train"], count=1)


def test_image_in_two_classes_counts_for_neither(tmp_path, capsys):
    source = write_tree(tmp_path / "photos", list_names(".", "bc"))
    (source / "a").mkdir()
    shutil.copy(source / "b/0.png", source / "a/copy.png")
    table = write_attribute_table(tmp_path / "table.csv", "abc")
    splits = build_zero_shot(source, attributes=table).splits
    assert splits.images == ["b/1.png", "c/0.png", "c/1.png"]
    assert (splits.class_names, splits.attributes[:, 0].tolist()) == (["b", "c", "a"], [1, 2, 0])
    log = capsys.readouterr().err
    assert "a/copy.png (a) = b/0.png (b)" in log and f"no image left in {source}: a." in log


def test_few_shot_classes_are_held_out_only_for_training(tmp_path):
    source = UserData(tmp_path, classes=8, images=3).source

    def count_classes(*requirements):
        counts = build_few_shot(source, *requirements).splits.get_counts()
        return [counts[f"{name}_classes"] for name in ("base", "val", "novel")]

    assert count_classes(2, 3, False) == [0, 0, 8]
    assert count_classes(2, 3, True) == [4, 2, 2]
    assert count_classes(2, 4, False) == [8, 0, 0]


def test_modified_directory_keeps_two_prepared_copies(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    own, other = UserData(tmp_path, 2, 1), UserData(tmp_path / "other", 2, 1)
    unmodified = build_few_shot(other.source).records.directory
    copies = []
    for seed in range(1, 5):
        own.write(own.source, own.seen, 1, seed)
        copies.append(build_few_shot(own.source).records.directory)
    assert [path.exists() for path in (unmodified, *copies)] == [True, False, False, True, True]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such file names")
def test_file_name_that_is_not_utf8(tmp_path):
    own = UserData(tmp_path, 2, 1)
    (own.source / own.seen[0] / os.fsdecode(b"caf\xe9.jpg")).write_bytes(encode_jpeg(9))
    assert build_few_shot(own.source).read_image(1) == encode_jpeg(9)
