"""The ONNX export, compared with JAX under ONNX Runtime."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.evaluation.calibration import Calibration, Parameters
from ieam_jax.evaluation.unknown import measure_familiarity
from ieam_jax.fewshot import heads
from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.models.convnet import ConvNet
from ieam_jax.models.resnet import ResNet
from ieam_jax.models.vit import ViT
from ieam_jax.predictor import Predictor
from ieam_jax.tools import export
from ieam_jax.tools.onnx_export import serialization
from ieam_jax.tools.onnx_export.classifier import convert_classifier
from ieam_jax.tools.onnx_export.conversion import convert_function
from ieam_jax.tools.onnx_export.graph import ConversionError
from ieam_jax.utils.vectors import l2_normalize
from ieam_jax.weights.backbone import BACKBONES, Backbone, Cost, Readout
from ieam_jax.zsl import gaussian
from ieam_jax.zsl.classes import Classes
from ieam_jax.zsl.classifier import AttributeClassifier
from ieam_jax.zsl.heads.attributes import AttributeHead
from tests.helpers import UserData, read_stdout, relative_error, run_command, start_python

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 3), np.uint8)
IMAGES //= np.uint8([1, 2, 4])[:, None, None, None]  # So that pooled features differ.
ROWS = np.random.default_rng(0).normal(size=(3, 6, 6, 4)).astype(np.float32)
KERNEL = np.random.default_rng(1).normal(size=(3, 2, 2, 64)).astype(np.float32)


def run_onnx(path, batch):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {"images": batch})
    return {x.name: value for x, value in zip(session.get_outputs(), outputs, strict=True)}


def convert_row_function(function):
    def name_outputs(_, rows):
        return {f"output_{i}": x for i, x in enumerate(jax.tree.leaves(function(rows)))}

    row = jax.ShapeDtypeStruct(ROWS.shape[1:], ROWS.dtype)
    return convert_function(name_outputs, None, "images", row)


def convolve(x):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, KERNEL, (2, 1), [(1, 0), (2, 1)], None, (1, 2), numbers, 2)


FUNCTIONS = {
    "arithmetic": lambda x: [
        *(f(x) for f in (nn.gelu, nn.silu, nn.elu, nn.softplus, jnp.sin, jnp.cos, jnp.sign)),
        *(jnp.floor(x), jnp.ceil(x), x % 0.7, lax.clamp(-0.5, x, 0.3), x**-2, x / x.shape[0]),
        (x * 5).astype(int) // 3,
    ],
    "logic": lambda x: [
        jnp.where(x > 0, x >= 1, x <= -1) ^ (x != x[:, :1]),
        (x > 1).any(axis=1) | ~(x < 1).all(axis=2),
        jnp.isfinite(jnp.log(jnp.floor(x))),
    ],
    "reductions": lambda x: [
        *(x.argmax(1), x.argmin(3), (x > 0).argmax(2), x.min((1, 3)), x.prod(3), x.sum(0)),
        lax.top_k(x, 2),
    ],
    "pooling": lambda x: [
        nn.max_pool(x, (3, 2), (2, 1), [(1, 2), (0, 1)]),
        nn.avg_pool(x, (2, 3), (2, 2), "SAME"),
    ],
    "contractions": lambda x: [
        convolve(x),
        jnp.einsum("bijc,bjkc->cbik", x, x),
        jnp.einsum("bijc,ij->bc", x, ROWS[0, ..., 0]),
        x @ ROWS[0, 0, 0],
        ROWS[0, 0, :, 0] @ x,
    ],
    "layout": lambda x: [
        *(x[:, ::-1, 1::2], jnp.pad(x, [(0, 0), (1, 2), (0, 3), (0, 0)], constant_values=2)),
        *(jnp.split(x, [1], axis=2), jnp.stack([x, -x], 2), jnp.tile(x, (1, 2, 1, 3))),
        jnp.concatenate([x, -x]).reshape(-1, 8),
        jnp.broadcast_to(ROWS[0], x.shape),
    ],
    "indexing": lambda x: [
        x[:, :, np.array([[4, 0], [-1, 2]])],
        x[jnp.arange(x.shape[0]), x[:, :, 0, 0].argmax(1)],
        jnp.take_along_axis(x, x.argmax(2, keepdims=True), 2),
        jnp.take(x, np.array([1, 9]), axis=1, fill_value=7),
        jnp.take(x, np.array([1, 9]), axis=1, mode="clip"),
    ],
}


@pytest.mark.parametrize(
    "name", [x if x == "indexing" else pytest.param(x, marks=pytest.mark.slow) for x in FUNCTIONS]
)
def test_primitives_match_jax(tmp_path, name):
    serialization.write_model(convert_row_function(FUNCTIONS[name]), tmp_path / "model.onnx")
    outputs = run_onnx(tmp_path / "model.onnx", ROWS).values()
    expected_outputs = jax.tree.leaves(jax.jit(FUNCTIONS[name])(ROWS))
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sort, "primitive sort is not supported"),
        (lambda x: x.astype(jnp.bfloat16) * 2, "not supported in bfloat16"),
        (lambda x: x / len(x), "tracing failed"),
        (lambda x: x.astype(int) & 1, "graph is invalid"),
        (lambda x: lax.conv_transpose(x, ROWS[:2, :2, :4], (2, 2), "SAME"), "is transposed"),
    ],
)
def test_unsupported_code_raises_conversion_error(function, message):
    with pytest.raises(ConversionError, match=message):
        convert_row_function(function)


def test_large_weights_go_to_external_data(tmp_path, monkeypatch):
    def project(x):
        return convolve(x) @ KERNEL.reshape(64, -1)

    model, path = convert_row_function(project), tmp_path / "model.onnx"
    monkeypatch.setattr(serialization, "_MAX_BYTES", 2 * KERNEL.nbytes)
    serialization.write_model(model, path)
    assert path.stat().st_size < KERNEL.nbytes < (tmp_path / "model.onnx.data").stat().st_size
    assert relative_error(run_onnx(path, ROWS)["output_0"], jax.jit(project)(ROWS)) < 1e-5
    serialization.remove_model(path)
    assert not any(tmp_path.iterdir())


def generate_variables(backbone):
    """All are random, so batch norm's scales have both signs."""
    generator = np.random.default_rng(0)

    def generate_variable(path, x):
        values = generator.normal(size=x.shape).astype(np.float32)
        if path[-1].key == "variance":
            return 0.5 + values**2
        return values / np.float32(np.prod(x.shape[:-1])) ** 0.5

    return jax.tree.map_with_path(generate_variable, backbone.get_variable_shapes())


def generate_normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def create_few_shot_classifier(backbone, head):
    variables = generate_variables(backbone)
    width = jax.eval_shape(backbone.compute_features, variables, IMAGES).shape[1]
    features, labels = generate_normal(8, width), np.arange(8) % 4
    return ExampleClassifier(backbone, variables, features, labels, list("abcd"), head)


def create_zero_shot_classifier(kind):
    backbone = BACKBONES.get("vit")(VIT)
    attributes = np.random.default_rng(0).uniform(0, 255, (5, 3))
    params = {"backbone": generate_variables(backbone)["params"]}
    if kind == "gaussian":
        readout = Readout(blocks=2, patches=True)
        features = generate_normal(12, readout.part_count * VIT.width)
        summary = gaussian.GaussianHead.summarize(features, np.arange(12) % 4, readout)
        head = gaussian.GaussianHead.fit(summary, attributes[:4], gaussian.Settings(), readout)
    else:
        head = AttributeHead(AttributeHead.settings_class(kind, "centred"), Readout())
        params["attribute_head"] = {"kernel": generate_normal(VIT.width, 3) / 4}
        params["rotation_head"] = {"kernel": generate_normal(VIT.width, 4)}
    classes = Classes(attributes, np.arange(4), np.array([4]), head)
    names = list("abcde"), ["red", "green", "blue"]
    return AttributeClassifier(backbone, {"params": params}, classes, *names, gamma=0.1)


def compute_outputs(classifier, images):
    return np.asarray(jax.jit(classifier.compute_outputs)(classifier.variables, images))


def calibrate_to_first_image(classifier, outputs):
    """The threshold makes only the first row of `outputs` known."""
    references = l2_normalize(outputs[:1], np.float32)
    threshold = (1 + measure_familiarity(references, outputs[1:]).max()) / 2
    calibration = Calibration(Parameters(0.5, 2.0, float(threshold)), references)
    return dataclasses.replace(classifier, stored_calibration=calibration)


def assert_outputs_match(actual, expected, count):
    assert list(actual) == ["probabilities", "scores", "is_unknown"]
    assert relative_error(actual["scores"], expected.scores[:count]) < 1e-4
    assert relative_error(actual["probabilities"], expected.probabilities[:count]) < 1e-4
    np.testing.assert_array_equal(actual["is_unknown"], expected.is_unknown[:count])


def assess_outputs(classifier, outputs, columns):
    return jax.jit(lambda *x: classifier.assess(*x, columns))(classifier.state, outputs)


def assert_conversion_matches(classifier, path):
    outputs, columns = compute_outputs(classifier, IMAGES), np.array([0, 2, -1])
    classifier = calibrate_to_first_image(classifier, outputs)
    expected = assess_outputs(classifier, outputs, columns)
    assert expected.is_unknown.tolist() == [False, True, True]
    serialization.write_model(convert_classifier(classifier, columns), path)
    for count in 1, len(IMAGES):
        assert_outputs_match(run_onnx(path, IMAGES[:count]), expected, count)


VIT = ViT(width=8, depth=2, heads=2, mlp_width=16, patch_size=4, image_size=16)
DINOV2 = VIT.clone(layer_scale=True, swiglu=True, registers=2, position_grid=(3, 3))
MODELS = {
    "pruned_dinov2": ("vit", DINOV2.clone(kept_patches=0.5), heads.CentredCosine()),
    "fp8": ("vit", VIT.clone(depth=1, fp8=True), heads.Whitened()),
    "resnet": ("resnet", ResNet(50, 16), heads.Prototypes()),
    "conv": ("convnet", ConvNet(4, False, pooling="lp", image_size=16), heads.Logistic()),
    "additive": ("convnet", ConvNet(1, image_size=16), heads.BaselinePlusPlus(epochs=1)),
    "matmul": ("convnet", ConvNet(1, similarity="matmul", image_size=16), heads.Prototypes()),
    "priority": ("convnet", ConvNet(1, similarity="priority", image_size=16), heads.Prototypes()),
}


@pytest.mark.slow
@pytest.mark.usefixtures("small_resnets")
@pytest.mark.parametrize("name", MODELS)
def test_backbones_and_few_shot_heads_match_jax(tmp_path, name):
    family, network, head = MODELS[name]
    classifier = create_few_shot_classifier(BACKBONES.get(family)(network), head)
    assert_conversion_matches(classifier, tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cosine", "softmax"])
def test_attribute_head_matches_jax(tmp_path, kind):
    assert_conversion_matches(create_zero_shot_classifier(kind), tmp_path / "model.onnx")


RUN_WITHOUT_JAX = """
import json, sys, numpy as np, onnxruntime
from PIL import Image
session = onnxruntime.InferenceSession(sys.argv[1])
metadata = {key: json.loads(x) for key, x in session.get_modelmeta().custom_metadata_map.items()}
steps = metadata["preprocessing"]
resample = Image.Resampling[steps["resample"]]
images = [Image.open(x).resize(steps["resize"], resample).crop(steps["crop"]) for x in sys.argv[2:]]
values = session.run(None, {"images": np.stack(images)})
assert not {"jax", "ieam_jax"} & sys.modules.keys()
print(json.dumps([metadata, {x.name: y.tolist() for x, y in zip(session.get_outputs(), values)}]))
"""


@pytest.mark.slow
def test_command_adds_classes_and_the_model_runs_without_jax(tmp_path):
    data, classifier = (
        UserData(tmp_path, classes=2, images=1),
        create_zero_shot_classifier("gaussian"),
    )
    table = data.write_table(data.table, data.unseen)
    paths = sorted(data.source.rglob("*.jpg"))
    images = np.stack([classifier.preprocessor(path.read_bytes()) for path in paths])
    outputs, run, directory = (
        compute_outputs(classifier, images),
        tmp_path / "run",
        tmp_path / "out",
    )
    calibrate_to_first_image(classifier, outputs).save(run)
    flags = "--classes", table, "--support", data.source, "--only"
    assert run_command("export", "--workdir", run, "--output", directory, *flags) == 0

    process = start_python("-c", RUN_WITHOUT_JAX, directory / "classifier.onnx", *paths)
    metadata, actual = json.loads(read_stdout(process))
    description = json.loads((directory / "export.json").read_text())
    assert metadata == {key: description[key] for key in ("labels", "preprocessing")}
    predictor = ieam_jax.load(run).with_classes(table, only=True).with_support(data.source)
    assert metadata["labels"] == predictor.class_names
    expected = assess_outputs(predictor.classifier, outputs, predictor.columns)
    assert_outputs_match(actual, expected, len(paths))


@pytest.mark.slow
def test_model_without_calibration_has_only_scores():
    model = convert_classifier(create_zero_shot_classifier("cosine"), np.arange(5))
    assert [output.name for output in model.proto.graph.output] == ["scores"]


class SortingNetwork(nn.Module):
    is_sorted: bool
    image_size: int = 16
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, images, *, train, pooled=True):
        features = nn.LayerNorm()(nn.Conv(8, (4, 4), strides=4)(images)).mean(axis=(1, 2))
        return jnp.sort(features) if self.is_sorted else features


class SortingBackbone(Backbone):
    network_class = SortingNetwork
    cost = Cost(flops=1, inference_bytes=1)


@pytest.mark.slow
def test_unsupported_backbone_leaves_the_other_files_and_no_stale_model(tmp_path, capsys):
    classifier = create_few_shot_classifier(
        SortingBackbone(SortingNetwork(False)), heads.Prototypes()
    )
    export.write_export(Predictor(classifier), tmp_path)
    assert (tmp_path / "classifier.onnx").exists()
    classifier = dataclasses.replace(classifier, backbone=SortingBackbone(SortingNetwork(True)))
    export.write_export(Predictor(classifier), tmp_path)
    assert "classifier.onnx was not written: the JAX primitive sort" in capsys.readouterr().err
    assert {x.name for x in tmp_path.iterdir()} == {"classifier.jaxexport", "export.json"}


def test_model_without_backbone_variables_is_rejected(tmp_path):
    backbone, features = BACKBONES.get("vit")(VIT), generate_normal(2, VIT.width)
    classifier = ExampleClassifier(
        backbone, {}, features, np.arange(2), ["a", "b"], heads.Prototypes()
    )
    with pytest.raises(UserError, match="fitted to features"):
        export.write_export(Predictor(classifier), tmp_path / "out")
    assert not (tmp_path / "out").exists()
