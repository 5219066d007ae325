"""The package as users install it: in a clean environment, away from the checkout."""

import os
import shutil
import subprocess

import pytest

from tests.helpers import ROOT, encode_jpeg

UV = os.environ.get("UV") or shutil.which("uv")


@pytest.mark.slow
@pytest.mark.skipif(not UV, reason="needs uv")
@pytest.mark.parametrize(
    ("source", "python", "jax"), [("wheel", "3.13", "jax==0.11.1"), ("git", "3.14", "jax")]
)
def test_installed_package_trains_and_predicts(tmp_path, source, python, jax):
    def run(*words):
        clean = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(words, cwd=tmp_path, env=clean, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    package = f"git+{ROOT.absolute().as_uri()}"
    if source == "wheel":
        run(UV, "build", "--wheel", "--out-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(UV, "venv", "--python", python, "clean")
    run(UV, "pip", "install", "--python", "clean/bin/python", package, jax)
    program = tmp_path / "clean" / "bin" / "ieam-jax"
    short = "--config.train.steps=2", "--config.score.gamma=0", "--config.select.length=False"
    assert " H " in run(program, "--config", "demo", "--workdir", "run", *short)
    assert (tmp_path / "run" / "report.html").exists()
    (tmp_path / "photo.jpg").write_bytes(encode_jpeg(100))
    labelled = run(program, "predict", "--workdir", "run", "photo.jpg").splitlines()
    assert labelled[1].startswith("photo.jpg,")
    assert len(run(program, "sweep", "zero_shot_table2", "--dry-run").splitlines()) == 12
