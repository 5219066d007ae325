"""Support maps, against literal formulas."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest

from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.fewshot.heads.centered_cosine import CentredCosine
from ieam_jax.fewshot.heads.prototypes import Prototypes
from ieam_jax.models.vit import ViT
from ieam_jax.tools.report.support_maps import UnsupportedBackboneError, compute_support_maps
from ieam_jax.weights.backbone import Backbone, Cost
from ieam_jax.weights.families.vit import ViTBackbone
from tests.helpers import relative_error

CLASS_NAMES = ["red", "green", "blue"]
# Red has the most support in the first image, and blue in the second.
IMAGE = np.array([[[255, 0, 0], [153, 0, 0]], [[0, 255, 0], [0, 0, 51]]], np.uint8)
IMAGES = [IMAGE, IMAGE[..., ::-1].swapaxes(0, 1)]


class PixelNetwork(nn.Module):
    """Its feature map is the image."""

    readout: str
    image_size: int = 2

    def __call__(self, images, *, train, pooled=True):
        if not pooled:
            return images
        if self.readout == "pooled":
            return images.mean(axis=(1, 2))
        return images.reshape(len(images), -1)[:, : 5 if self.readout == "truncated" else None]


class NetworkWithoutMap(nn.Module):
    def __call__(self, images, *, train):
        return images.mean(axis=(1, 2))


@dataclasses.dataclass(frozen=True)
class PixelBackbone(Backbone):
    cost = Cost(1, 1)


def create_classifier(network, means, head=None):
    """Its pixels are scaled to [0, 1], and its blank image is black."""
    backbone = PixelBackbone(network, mean=(0, 0, 0), std=(1, 1, 1))
    means = np.asarray(means, np.float32)
    return ExampleClassifier(backbone, {}, means, np.arange(3), CLASS_NAMES, head or Prototypes())


def test_pooled_features_by_hand():
    classifier = create_classifier(PixelNetwork("pooled"), np.eye(3))
    first, second = compute_support_maps(classifier, IMAGES)
    # The direction is 4/3 in the class's channel, and -2/3 in the others.
    assert (first.class_name, second.class_name) == ("red", "blue")
    np.testing.assert_allclose(first.weights, [[4 / 3, 0.8], [0, 0]], atol=1e-5)
    np.testing.assert_allclose(second.weights, [[4 / 3, 0], [0.8, 0]], atol=1e-5)


def test_flattened_features_weight_each_position_separately():
    means = np.zeros((3, 2, 2, 3))
    means[0, 0, 1, 0] = 0.5  # Only the top right pixel can support red.
    (result,) = compute_support_maps(
        create_classifier(PixelNetwork("flattened"), means.reshape(3, -1)), [IMAGE]
    )
    np.testing.assert_allclose(result.weights, [[0, 0.6 * 2 / 3], [0, 0]], atol=1e-5)


def test_support_for_a_cosine_adds_up_to_the_margin_over_a_blank_image():
    means = np.array([[1.0, 0, 0], [0, 1, 0], [0, 0, 2]])
    classifier = create_classifier(PixelNetwork("pooled"), means, CentredCosine())
    image = np.array([[[255, 0, 0], [204, 0, 0]], [[153, 0, 0], [255, 0, 0]]], np.uint8)

    def compute_margin(features):
        query, targets = features - means.mean(axis=0), means - means.mean(axis=0)
        cosines = targets @ query / np.linalg.norm(targets, axis=1) / np.linalg.norm(query)
        return cosines[0] - cosines.mean()

    expected = compute_margin(np.array([0.85, 0, 0])) - compute_margin(np.zeros(3))
    (result,) = compute_support_maps(classifier, [image])
    assert result.weights.mean() == pytest.approx(expected, rel=1e-3)


def test_vit_patches_are_weighted_by_the_class_tokens_attention():
    network = ViT(width=8, depth=2, heads=2, mlp_width=8, patch_size=2, image_size=6, registers=2)
    backbone, rng = ViTBackbone(network), np.random.default_rng(0)
    variables = jax.tree.map(
        lambda x: rng.normal(0, 0.5, x.shape).astype(np.float32), backbone.get_variable_shapes()
    )
    image, means = rng.integers(0, 256, (1, 6, 6, 3), np.uint8), rng.normal(size=(3, 8))
    classifier = ExampleClassifier(
        backbone, variables, means.astype(np.float32), np.arange(3), CLASS_NAMES, Prototypes()
    )

    @jax.jit
    def run_network(image):
        pixels = backbone.normalise(image)
        outputs = network.apply(variables, pixels, train=False, mutable="intermediates")
        return *outputs, backbone.compute_feature_map(variables, image)

    features, collections, patches = jax.device_get(run_network(image))
    label = np.linalg.norm(means - features, axis=1).argmin()
    attention = collections["intermediates"]["block_1"]["attention"][0][0, :, 0, 3:].mean(axis=0)
    projections = patches[0] @ (2 * (means[label] - means.mean(axis=0)))
    (result,) = compute_support_maps(classifier, image)
    assert result.class_name == CLASS_NAMES[label]
    assert relative_error(result.weights, attention.reshape(3, 3) * projections.clip(0)) < 1e-4


@pytest.mark.parametrize(
    ("network", "message"),
    [(NetworkWithoutMap(), "takes pooled=False"), (PixelNetwork("truncated"), "has 5 features")],
    ids=["no feature map", "unrelated features"],
)
def test_unsupported_backbone_is_refused(network, message):
    with pytest.raises(UnsupportedBackboneError, match=message):
        compute_support_maps(create_classifier(network, np.eye(3, 5)), [IMAGE])
