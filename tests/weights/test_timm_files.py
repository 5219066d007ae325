"""The files that timm writes for us, and the preprocessing that we write for timm."""

import inspect
import io
import json

import numpy as np
import pytest
from PIL import Image

from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.weights import pretrained, to_timm
from ieam_jax.weights.families.resnet import ResNetBackbone
from ieam_jax.weights.families.vit import ViTBackbone
from tests import reference
from tests.helpers import relative_error

pytestmark = pytest.mark.slow

SMALL = {"depth": 1, "embed_dim": 48, "num_heads": 2}


@pytest.fixture
def timm(tmp_path, monkeypatch):
    monkeypatch.setenv("IEAM_JAX_CACHE", str(tmp_path / "cache"))
    return pytest.importorskip("timm")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def create_random_model(torch, timm, architecture, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(architecture, **arguments).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        is_large = parameter.ndim == 1 or name == "pos_embed"
        parameter += torch.randn_like(parameter) * (0.3 if is_large else 0.03)
    return model


def assert_same_features(torch, model, path, size):
    pixels = np.random.default_rng(0).integers(0, 256, (2, size, size, 3), np.uint8)
    mean, std = (torch.tensor(model.pretrained_cfg[name]) for name in ("mean", "std"))
    images = ((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2)
    expected = model.forward_head(model.forward_features(images), pre_logits=True)
    backbone, variables = pretrained.load(str(path), size)
    assert relative_error(backbone.compute_features(variables, pixels), expected) < 1e-4


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("vit_tiny_patch16_224", {**SMALL, "img_size": (32, 128), "drop_path_rate": 0.1}),
        ("vit_tiny_patch16_224", {**SMALL, "patch_size": (16, 16), "init_values": 0.5}),
        ("vit_tiny_patch16_224", {**SMALL, "norm_layer": "layernorm", "act_layer": "gelu"}),
        ("vit_small_patch14_reg4_dinov2", {**SMALL, "img_size": (112, 42)}),
        ("resnet18", {"norm_layer": "batchnorm", "act_layer": "relu", "layers": (2, 2, 2, 2)}),
    ],
)
def test_a_directory_from_save_for_hf(torch, timm, tmp_path, architecture, arguments):
    model = create_random_model(torch, timm, architecture, num_classes=3, **arguments)
    timm.models._hub.save_for_hf(model, tmp_path, safe_serialization=True)
    if architecture.startswith("vit"):
        model.set_input_size((80, 80))
    assert_same_features(torch, model, tmp_path, 80)


def test_a_wrapped_resnet_without_a_config(torch, timm, tmp_path):
    model = create_random_model(torch, timm, "resnet18")
    model.fc = torch.nn.Sequential(torch.nn.BatchNorm1d(512), torch.nn.Linear(512, 3))
    wrapper = torch.nn.ModuleDict({"backbone": model, "probe": torch.nn.Linear(3, 2)})
    tensors = {f"module.{name}": x.numpy() for name, x in wrapper.state_dict().items()}
    assert_same_features(torch, model, reference.save_checkpoint(tmp_path, tensors), 80)


def test_every_default_of_timms_constructors_is_accepted(timm):
    for family, architecture, model_class in [
        (ViTBackbone, "vit_base_patch16_224", timm.models.VisionTransformer),
        (ResNetBackbone, "resnet18", timm.models.ResNet),
    ]:
        parameters = inspect.signature(model_class).parameters.values()
        defaults = {x.name: x.default for x in parameters if not callable(x.default)}
        actual = family.create_network(architecture, json.loads(json.dumps(defaults)))
        assert actual == family.create_network(architecture)


@pytest.mark.parametrize("method", ["stretch", "center_crop"])
@pytest.mark.parametrize("size", [33, 84, 99, 224, 227, 336])
def test_an_exported_config_gives_our_pixels(timm, tmp_path, method, size):
    vit = ViTBackbone.create_network("vit_demo_patch16_224", {"img_size": size})
    backbone = ViTBackbone(vit, (0.1, 0.2, 0.3), (0.5, 0.25, 1.0))
    variables = backbone.convert(reference.random_tensors(vit).__getitem__)
    preprocessor = Preprocessor(method, size)
    to_timm.write_checkpoint(backbone, variables, preprocessor, tmp_path)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for shape, image_format in [((50, 71), "PNG"), ((375, 500), "JPEG"), ((1000, 801), "JPEG")]:
        pixels, file = (
            np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8),
            io.BytesIO(),
        )
        Image.fromarray(pixels).save(file, image_format)
        expected = (preprocessor(file.getvalue()) / 255 - backbone.mean) / backbone.std
        actual = transform(Image.open(file)).permute(1, 2, 0)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
