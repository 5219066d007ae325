"""The interface that every built-in family implements."""

import json

import jax
import numpy as np
import pytest

from ieam_jax.weights.backbone import Backbone
from ieam_jax.weights.initial import create_backbone
from tests.helpers import load_config


@pytest.mark.parametrize(
    ("name", "shape"),
    [("vit_demo_patch8_32", (4, 4, 64)), ("resnet18", (4, 4, 128)), ("conv4", (2, 2, 64))],
)
def test_feature_map_matches_the_pooled_features(small_resnets, name, shape):
    config = load_config("cub_fewshot", {"model.backbone": name, "model.image_size": 32})
    backbone, rng = create_backbone(config), np.random.default_rng(0)
    variables = jax.tree.map(
        lambda x: rng.uniform(0, 0.1, x.shape).astype(x.dtype), backbone.get_variable_shapes()
    )
    images = rng.integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    feature_map = np.asarray(jax.jit(backbone.compute_feature_map)(variables, images))
    features = jax.jit(backbone.compute_features)(variables, images)
    assert feature_map.shape == (2, *shape)
    if name == "resnet18":
        np.testing.assert_allclose(feature_map.mean(axis=(1, 2)), features, rtol=1e-5)
    if name == "conv4":
        np.testing.assert_allclose(feature_map.reshape(2, -1), features, rtol=1e-5)
    assert Backbone.from_dict(json.loads(json.dumps(backbone.to_dict()))).cost == backbone.cost
