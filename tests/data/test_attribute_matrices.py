import numpy as np
import pytest
import scipy.io

from ieam_jax.data.attributes import read_table
from ieam_jax.errors import UserError

NAMES = ["red disc", "ox", "7 up", "giant+panda"]
VALUES = np.random.default_rng(0).normal(size=(4, 3))
CELLS = np.array(NAMES, object)


def write_arrays(path, content):
    if path.suffix == ".mat":
        scipy.io.savemat(path, content)
    elif path.suffix == ".npz":
        np.savez(path, **content)
    elif path.suffix == ".npy":
        np.save(path, content)
    else:
        np.savetxt(path, content, delimiter="," if path.suffix == ".csv" else " ")
    return path


@pytest.mark.parametrize("extension", ["npy", "txt", "csv"])
@pytest.mark.parametrize("matrix", [VALUES, VALUES.T])
@pytest.mark.parametrize("line_format", ["{1}\n", "{0:6}\t{1}\r\n", "{0} {1}\n\n"])
def test_matrix_is_read_with_its_name_lists(tmp_path, extension, matrix, line_format):
    for name, lines in {"classes.txt": NAMES, "predicates.txt": "abc"}.items():
        (tmp_path / name).write_text("".join(line_format.format(*x) for x in enumerate(lines, 1)))
    table = read_table(write_arrays(tmp_path / f"matrix.{extension}", matrix))
    assert (table.class_names, table.attribute_names) == (NAMES, ["a", "b", "c"])
    np.testing.assert_array_equal(table.values, VALUES)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.mat", {"att": VALUES.T, "original_att": VALUES.T * 2, "allclasses_names": CELLS}),
        ("a.mat", {"vectors": VALUES, "animals": NAMES, "loc": np.arange(9), "note": "text"}),
        ("a.npz", {"vectors": VALUES, "classes": NAMES, "attribute_names": list("abc")}),
        ("a.npz", dict(zip(NAMES, VALUES, strict=True))),
    ],
)
def test_names_stored_with_the_matrix_are_used(tmp_path, name, content):
    table = read_table(write_arrays(tmp_path / name, content))
    assert table.class_names == NAMES
    np.testing.assert_array_equal(table.values, VALUES)


def test_name_lists_are_found_in_the_cub_layout(tmp_path):
    (directory := tmp_path / "CUB" / "attributes").mkdir(parents=True)
    (tmp_path / "CUB" / "classes.txt").write_text("\n".join(NAMES))
    (tmp_path / "attributes.txt").write_text("1 a\n2 b\n3 c")
    table = read_table(write_arrays(directory / "matrix.txt", VALUES))
    assert (table.class_names, table.attribute_names) == (NAMES, ["a", "b", "c"])


def test_label_order_applies_only_if_requested_and_unambiguous(tmp_path):
    labels, square = ["002.b", "003.c", "001.a"], VALUES[:3]
    options = {"known_classes": labels, "in_label_order": True}
    path = write_arrays(tmp_path / "sent_splits.mat", {"att": square.T})
    np.testing.assert_array_equal(read_table(path, **options).get_rows(labels), square)
    with pytest.raises(UserError, match="without class names"):
        read_table(path, known_classes=labels)
    with pytest.raises(UserError, match="could follow the class numbers or the label order"):
        read_table(write_arrays(tmp_path / "a.npy", square), **options)
    (tmp_path / "classes.txt").write_text("\n".join(sorted(labels)))
    assert read_table(tmp_path / "a.npy", **options).class_names == sorted(labels)
    with pytest.raises(UserError, match=r"could follow .*classes.txt or the label order"):
        read_table(path, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", VALUES[:2], r"shape \(2, 3\), but .* has 4 classes"),
        ("a.npy", VALUES[:, 0], r"shape \(4,\)"),
        ("a.npy", VALUES * 1j, "dtype complex128"),
        ("a.npy", VALUES * np.inf, "infinite value"),
        ("a.npy", np.zeros((20_001, 1), bool), "The limits are"),
        ("a.npz", {"vectors": VALUES, "names": CELLS}, "pickled"),
        ("a.npz", {"a": VALUES, "b": VALUES}, r"exactly one matrix.* a \(4, 3\), b"),
        ("a.mat", {"a": np.eye(4)}, "square"),
    ],
)
def test_invalid_array_names_the_cause(tmp_path, name, content, message):
    (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    with pytest.raises(UserError, match=message):
        read_table(write_arrays(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.mat"])
def test_truncated_array_file_is_a_user_error(tmp_path, name):
    path = write_arrays(tmp_path / name, VALUES if name == "a.npy" else {"att": VALUES})
    content = path.read_bytes()
    for size in range(0, len(content), 23):
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match=f"is damaged or not a {path.suffix} file"):
            read_table(path)


def test_unsupported_format_is_not_called_text(tmp_path):
    (tmp_path / "a.pt").write_bytes(b"\x80\x02")
    with pytest.raises(UserError, match=r"unsupported format \.pt"):
        read_table(tmp_path / "a.pt")
