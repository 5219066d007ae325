import jax
import numpy as np
import pytest

from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.inference.batched import Inference
from ieam_jax.inference.feature_cache import FeatureCache
from ieam_jax.weights.backbone import DEFAULT_READOUT, Readout
from tests.helpers import (
    UserData,
    create_timm_backbone,
    encode_jpeg,
    open_few_shot_dataset,
    zero_bytes,
)


@pytest.fixture(scope="module")
def network():
    backbone = create_timm_backbone("vit_demo_patch8_16")
    init = jax.jit(lambda x: backbone.network.init(jax.random.key(0), x, train=False))
    return backbone, init(np.zeros((1, 16, 16, 3)))


def test_only_new_images_and_damaged_files_are_computed(network, tmp_path, monkeypatch):
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path / "cache"))
    own, computed, batches = UserData(tmp_path), [], Inference.load_batches
    monkeypatch.setattr(
        Inference, "load_batches", lambda *args: computed.append(len(args[2])) or batches(*args)
    )
    cache = FeatureCache(*network, Preprocessor("stretch", 16), "pmap")

    def features():
        return cache(open_few_shot_dataset("custom", str(own.source)), np.arange(25))

    first, second = features(), features()
    (own.source / "kind_00" / "1.jpg").write_bytes(encode_jpeg(0))
    third = features()
    for path in cache.directory.iterdir():
        path.write_bytes(path.read_bytes()[:50])
    np.testing.assert_array_equal(features(), third)
    for path in cache.directory.glob("*.safetensors"):
        zero_bytes(path)
    np.testing.assert_array_equal(features(), third)
    np.testing.assert_array_equal(first, second)
    assert np.flatnonzero((first != third).any(axis=1)).tolist() == [1]
    assert computed == [25, 1, 25, 25]


def test_key_holds_all_that_features_depend_on(network):
    backbone, variables = network
    others = jax.tree.map(lambda x: x + 1e-3, variables)
    cases = [
        (backbone, variables, backbone.get_preprocessor("stretch"), "pmap", DEFAULT_READOUT),
        (backbone, others, backbone.get_preprocessor("stretch"), "pmap", DEFAULT_READOUT),
        (backbone, variables, backbone.get_preprocessor("center_crop"), "pmap", DEFAULT_READOUT),
        (backbone, variables, backbone.get_preprocessor("stretch"), "pmap", Readout(patches=True)),
        (backbone, variables, backbone.get_preprocessor("stretch"), "pmap", Readout(blocks=2)),
        (
            backbone.with_precision("bf16"),
            variables,
            backbone.get_preprocessor("stretch"),
            "pmap",
            DEFAULT_READOUT,
        ),
        (
            backbone.with_image_size(24),
            variables,
            backbone.get_preprocessor("stretch"),
            "pmap",
            DEFAULT_READOUT,
        ),
    ]
    assert len({FeatureCache(*case).directory for case in cases}) == len(cases)
