import os
from pathlib import Path

import hypothesis
import jax
import pytest

from tests.helpers import ToyCub

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 3600:  # timm downloads too.
        os.environ["HF_HUB_ETAG_TIMEOUT"] = "3600"
    if config.option.markexpr == "gpu":
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several workers share the GPU.
    else:
        jax.config.update("jax_platforms", "cpu")
        # For subprocesses too, in which JAX's CUDA plugin would crash without a driver.
        os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # Most tests spend most of their time compiling. Subprocesses read the variable.
    tier = item.config.option.markexpr
    is_optimized = tier == "gpu" or (tier != "not slow" and item.get_closest_marker("optimized"))
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not is_optimized)
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU, and -m gpu")


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Keeps tests out of the user's data, and lets runs of one shape share compiled code."""
    directory = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFDS_DATA_DIR", str(directory / "data"))
        patch.setenv("IEAM_JAX_CACHE", str(directory / "weights"))
        jax.config.update("jax_compilation_cache_dir", str(directory / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        yield


@pytest.fixture
def small_resnets(monkeypatch):
    """Every ResNet has two stages of one block."""
    from ieam_jax.models import resnet

    for depth in resnet.STAGES:
        monkeypatch.setitem(resnet.STAGES, depth, (1, 1))


@pytest.fixture
def toy(tmp_path):
    return ToyCub(tmp_path)


@pytest.fixture
def real_data():
    directory = os.environ.get("IEAM_JAX_TEST_DATA")
    if not directory:
        pytest.skip("IEAM_JAX_TEST_DATA does not name a directory of real data")
    return Path(directory).absolute()
