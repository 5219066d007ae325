import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from ieam_jax.models.convnet import ConvNet
from ieam_jax.models.transformer import resample_positions
from ieam_jax.models.vit import ViT
from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference
from tests.helpers import assert_same, relative_error


@pytest.mark.parametrize(
    ("options", "size", "tolerance"),
    [({}, 12, 1e-5), ({"layer_scale": True}, 14, 1e-5), ({"dtype": jnp.bfloat16}, 12, 2e-2)],
)
def test_features_equal_a_plain_vit(options, size, tolerance):
    vit = ViT(width=16, depth=3, heads=2, mlp_width=24, patch_size=4, image_size=size, **options)
    tensors = reference.random_tensors(vit)
    images = np.random.default_rng(1).normal(size=(3, size, size, 3)).astype(np.float32)
    variables = ViTBackbone(vit).convert(tensors.__getitem__)
    actual = jax.jit(lambda v: vit.apply(v, images, train=False))(variables)
    expected = [reference.vit_features(tensors, image, heads=2) for image in images]
    assert actual.dtype == jnp.float32
    assert relative_error(actual, expected) < tolerance


def test_token_pruning_keeps_the_most_attended_patches():
    vit = ViT(width=16, depth=3, heads=2, mlp_width=24, patch_size=4, image_size=16)
    tensors = reference.random_tensors(vit)
    images = np.random.default_rng(1).normal(size=(3, 16, 16, 3)).astype(np.float32)
    pruned = jax.jit(lambda v: vit.clone(kept_patches=0.3).apply(v, images, train=False))
    actual = pruned(ViTBackbone(vit).convert(tensors.__getitem__))
    assert relative_error(actual, [reference.vit_features(tensors, x, 2, 5) for x in images]) < 1e-5
    assert relative_error(actual, [reference.vit_features(tensors, x, 2) for x in images]) > 1e-3


@pytest.mark.parametrize("network", [ViT(8, 1, 2, 8, 4, 8), ConvNet(1, False, dropout=0)])
def test_numpy_variables_are_not_mutated(network):
    images = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    variables = jax.jit(lambda: network.init(jax.random.key(0), images, train=False))()
    given = jax.tree.map(np.array, variables)
    network.apply(given, images, train=True, mutable="batch_stats")
    assert_same(given, variables)


@pytest.mark.parametrize("grid", [(3, 5), (11, 7)])
def test_positions_are_resampled_like_an_image(grid):
    positions = np.random.default_rng(0).normal(size=(7, 7)).astype(np.float32)
    expected = Image.fromarray(positions).resize(grid[::-1], Image.Resampling.BICUBIC)
    assert relative_error(resample_positions(positions[..., None], grid)[..., 0], expected) < 1e-5


def test_vit_large_has_the_known_size_and_cost():
    vit = ViTBackbone.create_network("vit_large_patch16_224")
    images = jnp.zeros((1, 224, 224, 3))
    shapes = jax.eval_shape(lambda: vit.init(jax.random.key(0), images, train=False))
    assert sum(x.size for x in jax.tree.leaves(shapes)) == 303_301_632
    assert ViTBackbone(vit).cost.token_count == 197
    # 61.6 G multiply-adds, less the last block's patch tokens.
    assert ViTBackbone(vit).cost.flops == pytest.approx(2 * 61.6e9 * (1 - 10 / 12 / 24), rel=0.01)
