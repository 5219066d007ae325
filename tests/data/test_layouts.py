import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from ieam_jax.data import inputs
from ieam_jax.data.listing import list_files_by_class, read_listing
from ieam_jax.errors import UserError
from tests.data.generators import encode_unique_image, list_names, write_tree


def create_archive(source, archive_format="zip"):
    return Path(shutil.make_archive(source, archive_format, source.parent, source.name))


@pytest.mark.parametrize("is_archive", [False, True])
@pytest.mark.parametrize(
    "splits",
    [
        {"train": "train", "valid": "val", "test": "test"},
        {"Training": "train", "Validation": "val", "Testing": "test"},
        {"seg_train/seg_train": "train", "seg_test/seg_test": "test"},
        {"dataset/training_set": "train", "dataset/test_set": "test"},
        {"train/images": "train", "val/images": "val"},
        {"train": None},
    ],
    ids=lambda splits: next(iter(splits)),
)
def test_split_directories_are_not_classes(tmp_path, splits, is_archive):
    source = write_tree(tmp_path / "photos", list_names(splits))
    listing = read_listing(create_archive(source) if is_archive else source)
    actual = {(x.name.removeprefix("photos/"), x.class_name, x.split) for x in listing.images}
    assert actual == {
        (f"{directory}/{name}/{n}.png", name, split)
        for directory, split in splits.items()
        for name in "ab"
        for n in range(2)
    }


def test_split_directories_inside_class_directories(tmp_path):
    listing = read_listing(write_tree(tmp_path, list_names("ab", ["train", "test"], 1)))
    assert [x[1:] for x in listing.images] == [(x, y) for x in "ab" for y in ("test", "train")]


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["freight_train", "blood_test"], ["bus", "car", "test", "train"]]
)
def test_classes_with_names_of_splits_stay_classes(tmp_path, classes):
    assert read_listing(write_tree(tmp_path, list_names(".", classes))).class_names == sorted(
        classes
    )


@pytest.mark.parametrize("directory", ["test", "test/test", "test/unknown", "predict"])
def test_unlabelled_split_is_skipped_and_named(tmp_path, capsys, directory):
    write_tree(tmp_path, [*list_names(["train"]), f"{directory}/7.png", "samples/8.png"])
    listing = read_listing(tmp_path)
    assert (listing.class_names, len(listing.get_user_splits()[1])) == (["a", "b"], 0)
    log = capsys.readouterr().err
    assert f"1 unlabelled image(s) in {tmp_path}: {directory}/7.png." in log
    assert f"outside the split directories in {tmp_path}: samples/8.png." in log


@pytest.mark.parametrize("names", [["train/1.png", "test/2.png"], ["images/1.png"]])
def test_flat_directories_point_to_the_manifest(tmp_path, names):
    write_tree(tmp_path, [*names, "sample_submission.csv", "train.csv"])
    with pytest.raises(UserError, match=r"give that file as data\.source, such as .*/train\.csv"):
        read_listing(tmp_path)


def test_class_spellings_merge_across_splits_but_not_within_one(tmp_path):
    write_tree(tmp_path, [*list_names(["train"], ["a_b", "c"]), "test/A B/0.png"])
    assert read_listing(tmp_path).class_names == ["a_b", "c"]
    with pytest.raises(UserError, match="more than one directory for a b and a_b"):
        read_listing(write_tree(tmp_path, ["train/a b/0.png"]))


@pytest.mark.parametrize("parents", [["."], ["train", "test"]])
def test_nested_classes_follow_class_depth(tmp_path, capsys, parents):
    groups = [f"{parent}/{group}" for parent in parents for group in ("cool", "warm")]
    source = write_tree(tmp_path / "photos", list_names(groups))
    assert read_listing(source).class_names == ["cool", "warm"]
    assert "data.class_depth=2 gives 4: cool/a, cool/b, warm/a" in capsys.readouterr().err
    assert read_listing(source, class_depth=1).class_names == ["cool", "warm"]
    for path in source, create_archive(source):
        assert list(list_files_by_class(path, "--support", 2)) == [
            *("cool/a", "cool/b", "warm/a", "warm/b")
        ]
    assert "class_depth" not in capsys.readouterr().err
    for depth, message in (3, "class_depth=3 needs 3 levels"), (0, "at least 1"):
        with pytest.raises(UserError, match=message):
            read_listing(source, class_depth=depth)


@pytest.mark.parametrize("is_archive", [False, True])
def test_skipped_files_and_empty_classes_are_named(tmp_path, capsys, is_archive):
    source = write_tree(tmp_path / "photos", [*list_names("."), "raw/1.cr2", "a/Thumbs.db"])
    (source / "empty").mkdir()
    assert read_listing(create_archive(source) if is_archive else source).class_names == ["a", "b"]
    files, classes = capsys.readouterr().err.splitlines()
    assert files.startswith("Skipping 1 file(s)") and files.endswith("raw/1.cr2.")
    assert classes.startswith("Skipping 2 class(es)") and classes.endswith(": empty, raw.")


def test_links_in_a_tar_archive_are_named(tmp_path, capsys):
    source = write_tree(tmp_path / "photos", list_names("."))
    (source / "a" / "link.png").symlink_to("0.png")
    with tarfile.open(tmp_path / "photos.tar", "w") as archive:
        archive.add(source, ".")
    assert len(read_listing(tmp_path / "photos.tar").images) == 4
    assert ": a/link.png." in capsys.readouterr().err


@pytest.mark.parametrize("is_archive", [False, True])
def test_roboflow_class_tables_label_flat_splits(tmp_path, capsys, is_archive):
    splits = "train", "valid"
    source = write_tree(tmp_path / "photos", [f"{x}/{n}.jpg" for x in splits for n in range(4)])
    for split in splits:
        rows = "0.jpg, 1, 0, 0", "1.jpg, 0, 0, 1", "2.jpg, 1, 0, 1", "3.jpg, 0, 1, 0"
        table = "\n".join(["filename, cat, Unlabeled, dog", *rows])
        (source / split / "_classes.csv").write_text(table)
    actual = list_files_by_class(create_archive(source) if is_archive else source, "--support")
    assert {
        name: [x.read_bytes() for x in inputs.iterate_images(paths)]
        for name, paths in actual.items()
    } == {
        "cat": [encode_unique_image("train/0.jpg")],
        "dog": [encode_unique_image("train/1.jpg")],
    }
    log = capsys.readouterr().err
    assert "train/2.jpg (cat) = " in log and "train/3.jpg" in log


def test_support_and_test_images_are_disjoint(tmp_path):
    write_tree(tmp_path, [*list_names(["train", "val", "test"], count=1), "test/c/0.png"])

    def list_splits(**options):
        files = list_files_by_class(tmp_path, "--support", **options)
        return {name: [x.parent.parent.name for x in paths] for name, paths in files.items()}

    assert list_splits() == {"a": ["train", "val"], "b": ["train", "val"], "c": ["test"]}
    assert list_splits(is_test=True) == {name: ["test"] for name in "abc"}


def test_zip_names_without_the_utf8_flag(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "photos.zip", "w") as archive:
        for name in "abcdef", "ox":
            archive.writestr(f"{name}/1.jpg", encode_unique_image(name))
    path.write_bytes(path.read_bytes().replace(b"abcdef", "斑马".encode()))  # As macOS writes it.
    assert read_listing(path).class_names == ["ox", "斑马"]
