import openpyxl
import pytest

from ieam_jax.data.listing import read_listing
from ieam_jax.errors import UserError
from tests.data.generators import build_few_shot, encode_unique_image, write_tree

FILES = ["images/0.png", "images/1.png"]


def read_manifest(root, text, files=FILES, name="train.csv"):
    (write_tree(root, files) / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(text.format(root=root))
    return read_listing(root / name)


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\n0.png,cat\n1.png,dog",
        "\ufeffMy photos\n\nClass Name;File_Path\ndog;images\\1.png\n\ncat;./images/0.png\n",
        "Photos\t2024\nid\tbreed\n0\tcat\n1\tdog",
        ",id,image,label,species,width\n0,7,0.png,3,cat,9\n1,8,1.png,4,dog,9",
        "images/0.png cat\nimages/1.png dog",
        "bild,tier\n0.png,cat\n1.png,dog",
        "image_id,cat,dog\n0,1,0\n1,0,1",
        "path,label,dataset\n{root}/images/0.png,cat,oxford\n{root}/images/1.png,dog,flickr",
    ],
)
def test_common_variants_give_the_same_listing(tmp_path, text):
    listing = read_manifest(tmp_path, text)
    actual = [(listing.root / x.name, x.class_name, x.split) for x in listing.images]
    assert actual == [(tmp_path / FILES[0], "cat", None), (tmp_path / FILES[1], "dog", None)]


@pytest.mark.parametrize(
    ("name", "files", "expected"),
    [
        ("train.csv", ["train/0.png", "train/1.png", "test/0.png", "test/1.png"], None),
        ("labels.csv", ["x/cat/0.png", "x/dog/1.png", "x/dog/0.png.bak"], None),
        ("annotations/all.csv", FILES, [f"../{name}" for name in FILES]),
    ],
)
def test_image_directory_is_found(tmp_path, name, files, expected):
    listing = read_manifest(tmp_path, "file,label\n0.png,cat\n1.png,dog", files, name)
    assert listing.names == (expected or files[:2])


@pytest.mark.parametrize(
    "text",
    [
        "path,label,Split\n0.png,cat,Training\n0.png,Cat,test",
        "0.png,cat,train\n0.png,cat,test",
        "path,label,is_train\n0.png,cat,True\n0.png,cat,False",
    ],
)
def test_split_column_is_used(tmp_path, text):
    listing = read_manifest(tmp_path, text, ["train/0.png", "test/0.png"], "all.csv")
    assert listing.images == [("test/0.png", "cat", "test"), ("train/0.png", "cat", "train")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n0.png,a\n2.png,b", r"1 image\(s\) .* were not found: 2\.png"),
        ("path,label\n1.png,a", "more than one directory: copy, images"),
        ("path,label\n0.png,a\n5.png,b", "were not found"),  # Never from two directories.
        ("path,label,split\n0.png,a,train\n1.png,b,later", "'split' is 'later' in row 3"),
        ("path,label,class\n0.png,a,x\n1.png,b,x", "disagree: label, class"),
        ("path,size,color\n0.png,3,red", "column named 'label'.* size, color"),
        ("path,label\n0.png,a\n,b", "Row 3 .* no image path"),
        ("path,label\n0.png,", "non-empty column named 'label'"),
        ("path,cat,dog\n0.png,0,0", "no labelled images"),
        ("class,legs\nhorse,4", r"lists no images.* data\.attributes"),
        ("", "lists no images"),
    ],
)
def test_invalid_manifest_names_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_manifest(tmp_path, text, [*FILES, "copy/1.png", "copy/5.png"])


def test_workbook_is_prepared_and_skipped_images_are_named(tmp_path, capsys):
    write_tree(tmp_path, [f"images/{n}.png" for n in range(5)])
    workbook = openpyxl.Workbook()
    for row in ("image", "class"), (0, 7), (1, 8), (2, 7), (2, 8), (3, None):
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    dataset = build_few_shot(tmp_path / "labels.xlsx")
    assert (dataset.splits.images, dataset.splits.class_names) == (FILES, ["7", "8"])
    assert dataset.read_image(1) == encode_unique_image(FILES[1])
    log = capsys.readouterr().err
    assert "images/2.png (7) = images/2.png (8)" in log and "images/3.png, images/4.png." in log
