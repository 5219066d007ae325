"""The batch sizes of inference."""

import jax
import numpy as np
import pytest

from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.inference.batched import Inference
from ieam_jax.inference.feature_cache import FeatureCache
from ieam_jax.runtime import targets
from tests.helpers import create_timm_backbone, open_zero_shot_dataset

GIB = 2**30


def simulate_accelerator(monkeypatch, memory_bytes):
    monkeypatch.setattr(targets, "get_memory_bytes", lambda: memory_bytes)


def build_inference(name, image_size=None, **options):
    backbone = create_timm_backbone(name)
    backbone = backbone.with_image_size(image_size or backbone.image_size)
    return Inference(
        lambda _, pixels: pixels[:, 0, 0], backbone, backbone.get_preprocessor("stretch"), **options
    )


@pytest.mark.parametrize(
    ("name", "image_size", "gib", "expected"),
    [
        ("vit_large_patch16_224", 224, 60, [64, 256]),
        ("vit_large_patch16_224", 224, 11, [64]),
        ("vit_large_patch16_224", 512, 11, [8]),
        ("vit_tiny_patch16_224", 224, 60, [64, 256]),  # 1,024 images would take 147 MiB per batch.
        ("vit_tiny_patch16_224", 96, 60, [64, 256, 1024]),
        ("resnet101", 224, 60, [64, 256]),
        ("vit_tiny_patch16_224", 224, 0, [4]),
    ],
)
def test_batch_sizes_follow_memory(monkeypatch, name, image_size, gib, expected):
    simulate_accelerator(monkeypatch, gib * GIB)
    assert build_inference(name, image_size).batch_sizes == expected


def test_job_gets_the_largest_size_that_adds_little_padding(monkeypatch):
    simulate_accelerator(monkeypatch, 60 * GIB)
    inference = build_inference("vit_demo_patch8_16")
    expected = {1: 1, 2: 64, 65: 64, 250: 256, 300: 64, 1000: 1024, 1200: 256, 9000: 1024}
    assert {count: inference.choose_batch_size(count) for count in expected} == expected


@pytest.mark.parametrize("is_cpu", [True, False])
def test_job_has_one_shape_and_keeps_its_order(monkeypatch, toy, is_cpu):
    monkeypatch.setattr(targets, "is_cpu", lambda: is_cpu)
    simulate_accelerator(monkeypatch, 60 * GIB)
    dataset = open_zero_shot_dataset("cub", str(toy.source), str(toy.splits))
    inference, split = build_inference("vit_demo_patch8_16"), np.arange(500) % 77
    assert [(n, len(x)) for n, x in inference.load_batches(dataset, split)] == [
        (256, 256),
        (244, 256),
    ]
    assert [len(x) for _, x in inference.load_batches(dataset, split[:65])] == [64, 64]
    expected = [Preprocessor("stretch", 16)(dataset.read_image(index))[0, 0] for index in split]
    np.testing.assert_array_equal(inference({}, dataset, split), expected)
    assert isinstance(inference.bind_split(dataset, split)({}), np.ndarray if is_cpu else jax.Array)


def test_feature_cache_has_one_shape_for_any_number_of_missing_images(monkeypatch):
    simulate_accelerator(monkeypatch, 60 * GIB)
    backbone = create_timm_backbone("vit_demo_patch8_16")
    cache = FeatureCache(backbone, {}, backbone.get_preprocessor("stretch"), "pmap")
    assert {cache._inference.choose_batch_size(count) for count in (1, 5, 9000)} == {64}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet50"])
def test_largest_batch_needs_less_than_its_budget(monkeypatch, name):
    simulate_accelerator(monkeypatch, 8 * GIB)
    backbone = create_timm_backbone(name).with_image_size(224)
    inference = Inference(backbone.compute_features, backbone, backbone.get_preprocessor("stretch"))
    pixels = jax.ShapeDtypeStruct((inference.max_batch_size, 224, 224, 3), np.uint8)
    variables = jax.eval_shape(
        lambda x: backbone.network.init(jax.random.key(0), x / 1, train=False), pixels
    )
    analysis = inference.apply.lower(variables, pixels).compile().memory_analysis()
    assert analysis.temp_size_in_bytes < 2 * GIB
