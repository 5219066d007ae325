import json
import os
import resource
import shutil

import pytest

from ieam_jax.data import records
from ieam_jax.errors import UserError
from tests.data.generators import create_noise, encode_image


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    return tmp_path / "prepared"


def prepare_noise(seed=0):
    images = [
        (f"{n}.bmp", encode_image(create_noise(200, 200, seed=seed + n), "BMP")) for n in range(6)
    ]
    return records.prepare("noise", str(seed), lambda: images)


def flip_middle_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def replace_with_other_shard(path):
    shutil.copy(prepare_noise(seed=1).directory / path.name, path)


def rename_image(path):
    path.write_text(path.read_text().replace("3.bmp", "9.bmp"))


def remove_image_and_checksum(path):
    index = json.loads(path.read_text())
    del index["checksum"], index["images"]["5.bmp"]
    path.write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("pattern", "damage_fn"),
    [
        *(
            (x, y)
            for x in ("*record*", "index.json", "dataset_info.json", "features.json")
            for y in (truncate_file, os.remove)
        ),
        ("*record*", replace_with_other_shard),
        ("index.json", rename_image),
        ("index.json", remove_image_and_checksum),
    ],
)
def test_damage_is_reported_when_records_are_opened(pattern, damage_fn):
    directory = prepare_noise().directory
    damage_fn(next(directory.glob(pattern)))
    with pytest.raises(UserError, match=f"(?s){directory} is damaged .* Delete that directory"):
        prepare_noise()


def test_damaged_record_is_reported_when_it_is_read():
    flip_middle_byte(next(prepare_noise().directory.glob("*record*")))
    prepared = prepare_noise()
    with pytest.raises(UserError, match="is damaged"):
        [prepared[index] for index in range(6)]


@pytest.mark.parametrize("max_bytes", [0, 100_000])
def test_failed_write_gives_a_message_and_can_be_retried(data_directory, capsys, max_bytes):
    prepare_noise(seed=1)  # Imports must not write bytecode under the limit.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Could not write .*File too large.* TFDS_DATA_DIR"):
            prepare_noise()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(data_directory.rglob("*.partial"))
    assert len(prepare_noise().digests) == 6


def test_unreadable_source_is_not_reported_as_a_full_disk(tmp_path):
    with pytest.raises(UserError, match=r"Could not read data\.source: .*absent\.jpg"):
        records.prepare("x", "key", lambda: [("a", (tmp_path / "absent.jpg").read_bytes())])


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_written_files_follow_the_umask(data_directory, umask):
    previous = os.umask(umask)
    try:
        prepare_noise()
    finally:
        os.umask(previous)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in data_directory.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}
