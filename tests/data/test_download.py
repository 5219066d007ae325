"""Downloads, from a server on the loopback address."""

import dataclasses
import errno
import functools
import hashlib
import http.server
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path

import pooch
import pytest

from ieam_jax.data import unlabelled, xlsa
from ieam_jax.data.datasets import cub
from ieam_jax.data.downloads import Download
from ieam_jax.errors import UserError
from tests.data.generators import build_zero_shot
from tests.helpers import encode_jpeg


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/moved.zip":
            self.send_response(302)
            self.send_header("Location", "/xlsa17.zip")
            self.end_headers()
        elif self.path == "/truncated.tar":  # What does arrive is the start of a valid archive.
            self.send_response(200)
            self.send_header("Content-Length", "99999")
            self.end_headers()
            self.wfile.write(tarfile.TarInfo("first").tobuf() + bytes(1024))
        else:
            super().do_GET()


@pytest.fixture
def served(tmp_path, toy, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "prepared"))
    directory = tmp_path / "served"
    archive = Path(shutil.make_archive(directory / "cub", "gztar", toy.source))
    shutil.make_archive(directory / "xlsa17", "zip", tmp_path, "xlsa17")
    (directory / "page.zip").write_text("<html>Sign in</html>")
    handler = functools.partial(Handler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        md5 = hashlib.md5(archive.read_bytes()).hexdigest()
        yield f"http://127.0.0.1:{server.server_port}", md5
        server.shutdown()


def test_cub_downloads_once(served, toy, tmp_path, monkeypatch, capsys):
    address, md5 = served
    download = Download(f"{address}/cub.tar.gz", "data.source", md5)
    monkeypatch.setattr(cub, "IMAGES", dataclasses.replace(cub.IMAGES, downloads=(download,)))
    monkeypatch.setattr(xlsa, "DOWNLOAD", Download(f"{address}/xlsa17.zip", "data.splits"))
    expected = build_zero_shot(toy.source, "cub", splits=toy.splits).fingerprints
    assert build_zero_shot(name="cub").fingerprints == expected
    assert "100%" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "served")
    assert build_zero_shot(name="cub").fingerprints == expected


@pytest.mark.parametrize(
    ("name", "md5", "cause"),
    [
        ("absent.zip", None, "404"),
        ("page.zip", None, "not an archive"),
        ("xlsa17.zip", "0", "MD5"),
        ("truncated.tar", None, "IncompleteRead"),
    ],
)
def test_failure_names_the_file_and_leaves_no_partial_download(served, name, md5, cause):
    download = Download(f"{served[0]}/{name}", "data.splits", md5)
    with pytest.raises(UserError, match=cause) as error:
        download.fetch()
    assert f"save it as {download.path}" in str(error.value)
    assert "--config.data.splits" in str(error.value)
    assert all(path.suffix == ".lock" for path in download.path.parent.iterdir())


def test_redirect_is_followed(served, tmp_path):
    fetched = Download(f"{served[0]}/moved.zip", "data.splits").fetch()
    assert fetched.read_bytes() == (tmp_path / "served" / "xlsa17.zip").read_bytes()


def test_archive_members_are_never_extracted(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "a" / "b" / "c"))
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for name in ("kept.jpg", "../../x/up.jpg", f"{tmp_path}/absolute.jpg"):
            archive.writestr(name, encode_jpeg(len(name)))
    assert "kept.jpg" in unlabelled.select_directory(tmp_path / "photos.zip").names
    assert not list(tmp_path.rglob("*.jpg"))


def test_full_disk_does_not_advise_another_download(served, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", raise_disk_full)
    with pytest.raises(UserError, match=r"No space left on device\). Free disk space"):
        Download(f"{served[0]}/xlsa17.zip", "data.splits").fetch()
