import numpy as np
import pytest

from ieam_jax.data import inputs
from ieam_jax.errors import UserError
from tests.data.generators import create_noise, write_tree

PIXELS = np.asarray(create_noise(16, 16, 3))


@pytest.mark.parametrize("array", [PIXELS, PIXELS.astype(int), PIXELS / 255, PIXELS * 1.0])
def test_arrays_are_accepted_alone_or_stacked(array):
    actual = list(inputs.iterate_images([array, np.stack([array, array])]))
    np.testing.assert_array_equal(actual, [PIXELS] * 3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros((3, 64, 64)), r"not \(3, 64, 64\)"),
        (PIXELS / 100 - 1, "not normalized"),
        (np.full((4, 4), np.nan), "finite"),
        (3, "not int"),
        ("nowhere.jpg", "no such file"),
    ],
)
def test_invalid_input_names_the_cause(given, message):
    with pytest.raises(UserError, match=message):
        list(inputs.iterate_images(given))


def test_skipped_files_and_empty_directories_are_named(tmp_path, capsys):
    write_tree(tmp_path, ["a/x/1.ppm", "a/clip.mp4", "a/.2.png", "a/.DS_Store", "b/notes.txt"])
    (tmp_path / "a" / "empty").mkdir()
    actual = list(inputs.iterate_images([tmp_path / "b", tmp_path / "a"]))
    assert actual == [tmp_path / "a/x/1.ppm"]
    log = capsys.readouterr().err
    assert f"1 file(s) without an image extension in {tmp_path}/a: clip.mp4." in log
    assert f"1 hidden file(s) or directories in {tmp_path}/a: .2.png." in log
    assert f"no images in {tmp_path}/b, {tmp_path}/a/empty." in log


def test_no_image_at_all_is_an_error(tmp_path):
    with pytest.raises(UserError, match="no images in"):
        list(inputs.iterate_images([tmp_path]))
