"""Our backbones against timm's, on the same weights."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util
from jax.flatten_util import ravel_pytree

from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.tools.report import attention_maps
from ieam_jax.weights import pretrained, to_timm
from ieam_jax.weights.backbone import BACKBONES, Readout
from ieam_jax.weights.families.resnet import ResNetBackbone
from ieam_jax.weights.families.vit import ViTBackbone
from tests.helpers import assert_same, create_timm_backbone, relative_error

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


@pytest.fixture
def saved(torch, timm, tmp_path):
    """Saves a timm model with every tensor random, so that no mix-up can hide behind a 0 or 1."""

    def save(architecture, *, with_config=True, **arguments):
        from safetensors.torch import save_file

        torch.manual_seed(0)
        model = timm.create_model(architecture, **arguments).eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.03)
            for name, statistic in model.named_buffers():
                if "running" in name:
                    statistic += torch.rand_like(statistic) * (4 if "var" in name else 0.3)
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        if with_config:
            config_json = {"architecture": architecture, "model_args": arguments}
            (tmp_path / "config.json").write_text(json.dumps(config_json))
        return model, str(tmp_path / "model.safetensors")

    return save


def timm_features(torch, model, pixels):
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    normalized = ((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
    return model.forward_head(model.forward_features(normalized), pre_logits=True)


def our_features(backbone, variables, pixels):
    return backbone.network.apply(variables, backbone.normalise(pixels), train=False)


def feature_error(torch, model, name, pixels, size):
    backbone, variables = pretrained.load(name, size)
    with torch.no_grad():
        expected = timm_features(torch, model, pixels).numpy()
    actual = jax.jit(our_features, static_argnums=0)(backbone, variables, pixels)
    return max(map(relative_error, actual, expected))


def noise(height, width):
    return np.random.default_rng(0).integers(256, size=(2, height, width, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("vit_tiny_patch16_224", 224),
        ("vit_tiny_patch16_224", 100),
        ("vit_small_patch16_224.augreg_in21k_ft_in1k", 384),
        ("vit_small_patch14_dinov2.lvd142m", 224),
        ("vit_large_patch16_224.augreg_in21k_ft_in1k", 224),
        ("resnet18", 224),
        ("resnet50.a1_in1k", 200),
        ("deit_tiny_patch16_224", 224),
        ("convnext_atto", 100),
    ],
)
def test_pretrained_features_on_photographs(torch, timm, real_data, name, size):
    photographs = sorted((real_data / "cub-originals").glob("*.jpg"))[::4]
    pixels = np.stack([Preprocessor("stretch", size)(path.read_bytes()) for path in photographs])
    sized = {"img_size": size} if name.startswith("vit") else {}
    model = timm.create_model(name, pretrained=True, **sized).eval()
    error = feature_error(torch, model, name, pixels, size)
    print(f"{name} at {size}: {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize(
    "architecture",
    [
        "vit_small_patch8_224",
        "vit_base_patch32_384",
        "vit_huge_patch14_224",
        "vit_giant_patch14_224",
        "vit_gigantic_patch14_224",
        "vit_small_patch14_reg4_dinov2",
        "vit_giant_patch14_dinov2",
    ],
)
def test_features_of_other_architectures(torch, saved, architecture):
    model, path = saved(architecture, depth=2, img_size=96)
    assert feature_error(torch, model, path, noise(96, 96), 96) < 1e-4


@pytest.mark.parametrize(
    "architecture",
    ["vit_tiny_patch16_224", "vit_base_patch16_224.orig_in21k", "vit_small_patch14_reg4_dinov2"],
)
def test_file_without_a_config_is_recognised(torch, saved, architecture):
    model, path = saved(architecture, with_config=False, img_size=32)
    assert feature_error(torch, model, path, noise(32, 32), 32) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("deit3_small_patch16_224", {"depth": 2, "img_size": 64}),
        ("vit_small_patch16_dinov3", {"depth": 2, "global_pool": "token"}),
        ("vit_small_plus_patch16_dinov3_qkvb", {"depth": 2, "global_pool": "token"}),
        ("convnextv2_atto", {}),
    ],
)
def test_later_families_load_and_export(torch, timm, saved, tmp_path, architecture, arguments):
    model, path = saved(architecture, **arguments)
    pixels = noise(64, 64 if "deit" in architecture else 96)
    assert feature_error(torch, model, path, pixels, 64) < 1e-4
    to_timm.write_checkpoint(
        *pretrained.load(path, 64), Preprocessor("stretch", 64), tmp_path / "t"
    )
    exported = timm.create_model(f"local-dir:{tmp_path / 't'}", pretrained=True).eval()
    with torch.no_grad():
        assert torch.equal(*(timm_features(torch, x, pixels) for x in (model, exported)))


@pytest.mark.parametrize(
    ("family", "pattern", "count"),
    [("deit", "deit*", 12), ("dinov3", "*dinov3*", 10), ("convnext", "convnext*", 17)],
)
def test_later_families_names_mean_what_they_mean_in_timm(torch, timm, family, pattern, count):
    family = BACKBONES.get(family)
    names = list(filter(family.matches, timm.list_models(pattern)))
    assert len(names) == count
    for name in names:
        with torch.device("meta"):
            model = timm.create_model(name, num_classes=0)
        shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
        ours = family.from_name(name)
        assert ours.list_tensor_shapes() == shapes, name
        assert model.pretrained_cfg["tag"] == ours.get_default_tag(name), name
        assert (ours.mean, ours.std) == tuple(map(model.pretrained_cfg.get, ("mean", "std")))
        assert name.startswith("conv") or ours.network.heads == model.blocks[0].attn.num_heads
        assert name.startswith("deit_") or family.recognize(shapes)[0] == name


@pytest.mark.parametrize("architecture", ["resnet34", "resnet101"])
def test_resnets_with_random_weights_and_statistics(torch, saved, architecture):
    model, path = saved(architecture, with_config=False)
    assert feature_error(torch, model, path, noise(70, 50), 64) < 1e-4


def test_every_resnet_name_means_what_it_means_in_timm(torch, timm):
    for name in ResNetBackbone.example_names:
        with torch.device("meta"):
            model = timm.create_model(name)
        kept = [
            key for key in model.state_dict() if not ResNetBackbone.ignored_tensors.fullmatch(key)
        ]
        shapes = {key: tuple(model.state_dict()[key].shape) for key in kept}
        assert create_timm_backbone(name).list_tensor_shapes() == shapes
        assert ResNetBackbone.recognize(shapes)[0] == name
        tag = "tv_in1k" if name == "resnet101" else model.pretrained_cfg["tag"]
        assert ResNetBackbone.get_default_tag(name) == tag


def test_resnet_trains_as_timms_does(torch, saved):
    model, path = saved("resnet18", num_classes=0)
    backbone, variables = pretrained.load(path)
    pixels = noise(64, 64)

    def loss(params):
        inputs = variables | {"params": params}, backbone.normalise(pixels)
        features, changed = backbone.network.apply(*inputs, train=True, mutable="batch_stats")
        return jnp.square(features).sum(), changed

    gradients, changed = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    timm_features(torch, model.train(), pixels).square().sum().backward()
    tensors = dict(model.named_buffers()) | {name: x.grad for name, x in model.named_parameters()}
    expected = backbone.convert(lambda name: tensors[name].numpy())
    for name, actual in (changed | {"params": gradients}).items():
        assert relative_error(ravel_pytree(actual)[0], ravel_pytree(expected[name])[0]) < 1e-3


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2"])
def test_rollout(torch, saved, architecture):
    model, path = saved(architecture, depth=3, img_size=112)
    rollout, pixels = [1], noise(112, 112)[:1]

    def add_block(_module, _inputs, weights):
        mixed = weights[0].mean(dim=0) + torch.eye(weights.shape[-1])
        rollout.append(np.dot((mixed / mixed.sum(dim=1, keepdim=True)).numpy(), rollout[-1]))

    for block in model.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(add_block)
    with torch.no_grad():
        timm_features(torch, model, pixels)
    (actual,) = attention_maps.compute_rollout(*pretrained.load(path, 112), pixels)
    expected = rollout[-1][0, model.num_prefix_tokens :].reshape(model.patch_embed.grid_size)
    assert relative_error(actual, expected) < 1e-4


def test_vit_feature_map_equals_timms_patch_tokens(torch, saved):
    model, path = saved("vit_small_patch14_reg4_dinov2", depth=2, img_size=56)
    (backbone, variables), pixels = pretrained.load(path, 56), noise(56, 56)
    with torch.no_grad():
        inputs = torch.tensor(np.asarray(backbone.normalise(pixels))).permute(0, 3, 1, 2)
        expected = model.forward_features(inputs)[:, 5:].reshape(2, 4, 4, -1)
    assert relative_error(jax.jit(backbone.compute_feature_map)(variables, pixels), expected) < 1e-4


def test_inputs_that_are_not_square(torch, timm, saved):
    fixed, path = saved("vit_tiny_patch16_224", depth=2)
    model = timm.create_model("vit_tiny_patch16_224", depth=2, dynamic_img_size=True).eval()
    model.load_state_dict(fixed.state_dict())
    assert feature_error(torch, model, path, noise(96, 320), 224) < 1e-4


def test_every_plain_name_means_what_it_means_in_timm(torch, timm):
    names = [name for name in timm.list_models("vit_*") if ViTBackbone.matches(name)]
    assert len(names) >= 28
    for name in names:
        with torch.device("meta"):
            model = timm.create_model(name, num_classes=0)
        ours = create_timm_backbone(name)
        shapes = {key: tuple(tensor.shape) for key, tensor in model.state_dict().items()}
        assert ours.list_tensor_shapes() == shapes, name
        assert ours.network.heads == model.blocks[0].attn.num_heads, name
        if model.pretrained_cfg.get("hf_hub_id"):
            assert model.pretrained_cfg["hf_hub_id"] == f"timm/{name}.{ours.get_default_tag(name)}"
            assert (ours.mean, ours.std) == tuple(map(model.pretrained_cfg.get, ("mean", "std")))


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2"])
def test_gradients(torch, saved, architecture):
    model, path = saved(architecture, depth=3, img_size=64, num_classes=0)
    backbone, variables = pretrained.load(path, 64)
    pixels = noise(64, 64)
    probe = np.random.default_rng(1).normal(size=(2, backbone.network.width)).astype(np.float32)

    (timm_features(torch, model, pixels) * torch.tensor(probe)).sum().backward()
    by_name = dict(model.named_parameters())
    expected = backbone.convert(lambda name: by_name[name].grad.numpy())
    actual = jax.jit(jax.grad(lambda p: jnp.sum(our_features(backbone, p, pixels) * probe)))(
        variables
    )

    actual, expected = map(traverse_util.flatten_dict, (actual, expected))
    assert actual.keys() == expected.keys()
    for name in expected:
        if name[-2:] == ("key", "bias"):  # Softmax ignores it, so both sides hold only rounding.
            assert np.abs(actual[name]).max() < 1e-4
        else:
            assert relative_error(actual[name], expected[name]) < 1e-4, name


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("vit_tiny_patch16_224", {"depth": 2}),
        ("vit_giant_patch14_224", {"depth": 1, "embed_dim": 176, "num_heads": 2}),
        ("vit_small_patch14_dinov2", {"depth": 2}),
        ("vit_giant_patch14_reg4_dinov2", {"depth": 1, "embed_dim": 96, "num_heads": 2}),
        ("resnet18", {}),
    ],
)
def test_exported_backbone_loads_in_timm_and_here(
    torch, timm, saved, tmp_path, architecture, arguments
):
    backbone, variables = pretrained.load(saved(architecture, **arguments)[1], 112)
    to_timm.write_checkpoint(backbone, variables, Preprocessor("stretch", 112), tmp_path / "timm")
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    pixels = noise(112, 112)
    with torch.no_grad():
        actual = timm_features(torch, model, pixels)
    assert relative_error(actual, our_features(backbone, variables, pixels)) < 1e-4
    again = pretrained.load(str(tmp_path / "timm" / "model.safetensors"), 112)
    assert again[0] == backbone
    assert_same(again[1], variables)


@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "vit_small_patch14_reg4_dinov2"])
def test_readout_of_two_blocks_and_attended_patches(torch, saved, architecture):
    model, path = saved(architecture, depth=3, img_size=112)
    pixels, seen, last = noise(112, 112), {}, model.blocks[-1]
    last.attn.fused_attn = False
    last.attn.attn_drop.register_forward_hook(lambda _, x, y: seen.update(weights=y))
    last.register_forward_hook(lambda _, x, y: seen.update(before=model.norm(x[0])))
    with torch.no_grad():
        final, first = timm_features(torch, model, pixels), model.num_prefix_tokens
    weights = seen["weights"][:, :, 0, first:].mean(dim=1)[..., None]
    pooled = (weights * seen["before"][:, first:]).sum(dim=1) / weights.sum(dim=1)
    backbone, variables = pretrained.load(path, 112)
    actual = backbone.compute_features(variables, pixels, Readout(blocks=2, patches=True))
    assert relative_error(actual, torch.cat([seen["before"][:, 0], final, pooled], dim=1)) < 1e-4
