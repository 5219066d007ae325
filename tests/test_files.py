import time
from concurrent.futures import ThreadPoolExecutor

from ieam_jax.utils import files


def test_concurrent_callers_build_a_cache_entry_once_and_atomically(tmp_path):
    builds = []

    def fill(directory):
        builds.append((directory / "first").touch())
        time.sleep(0.2)
        (directory / "last").touch()

    def use(_):
        return sorted(
            path.name for path in files.build_cached_directory(tmp_path / "x", fill).iterdir()
        )

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(use, range(2))) == [["first", "last"]] * 2
    assert len(builds) == 1


def test_only_our_own_partial_files_are_removed(tmp_path):
    ours = "results.json.12.partial", "weights.safetensors.7.partial.7.partial"
    for name in (*ours, "film.mkv.partial", "results.json"):
        (tmp_path / name).touch()
    files.remove_partial_files(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"film.mkv.partial", "results.json"}
