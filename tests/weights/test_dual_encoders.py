"""CLIP and SigLIP against the libraries that saved them."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import ieam_jax
from ieam_jax.errors import UserError
from ieam_jax.inference.text_embeddings import embed_texts
from ieam_jax.weights.dual_encoders.checkpoint import DualEncoderCheckpoint
from ieam_jax.weights.dual_encoders.tokenization import load_tokenizer
from ieam_jax.weights.initial import create_backbone, prepare_weights
from tests.helpers import load_config, relative_error, run_command

pytestmark = pytest.mark.slow

SIGLIP = "google/siglip-base-patch16-224"
TEXTS = ["A photo of a Black-footed Albatross.", " crème/brûlée <3  it's 42_b ", "bird " * 90]
IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8))
IMAGE = IMAGE.resize((301, 240), Image.Resampling.BICUBIC)


def randomize(model):
    """Biases start at zero and scales at one, which would hide a mix-up."""
    import torch

    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizers():
    import open_clip
    import transformers

    simple = open_clip.SimpleTokenizer()
    names = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {names.get(token, token): index for token, index in simple.encoder.items()}
    return {
        "clip": transformers.CLIPTokenizer(vocabulary, list(simple.bpe_ranks)),
        "siglip": transformers.AutoTokenizer.from_pretrained(SIGLIP),
    }


def save_tokenizer(tokenizers, kind, directory):
    tokenizers[kind].save_pretrained(directory)
    if kind == "siglip":  # Its SentencePiece class does not write this file.
        shutil.copy(DualEncoderCheckpoint.from_name(SIGLIP).get_file("tokenizer.json"), directory)


def compare_towers(name, ids, text_embeddings, pixels, compute_image_embeddings):
    checkpoint = DualEncoderCheckpoint.from_name(str(name))
    actual_ids, lengths = load_tokenizer(checkpoint).encode(TEXTS)
    is_read = checkpoint.text_tower.is_siglip | (np.arange(ids.shape[1]) < lengths[:, None])
    np.testing.assert_array_equal(actual_ids * is_read, ids.numpy() * is_read)
    assert relative_error(embed_texts(checkpoint, TEXTS), text_embeddings) < 1e-4

    fields = {"model.backbone": name, "model.image_size": pixels.shape[-1]}
    config = load_config("custom_fewshot", fields | {"train.precision": "fp32"})
    weights = prepare_weights(config, backbone := create_backbone(config))
    image = backbone.get_preprocessor("center_crop")(IMAGE)[None]
    normalized = np.array(backbone.normalise(image)).transpose(0, 3, 1, 2)
    assert np.abs(normalized - pixels.numpy()).max() < 0.02  # One level of 255.
    actual = jax.jit(backbone.compute_features)(weights.load(), image)
    assert relative_error(actual, compute_image_embeddings(pixels.new_tensor(normalized))) < 1e-4


def compare_with_transformers(name, model, tokenizer, processor):
    length = model.config.text_config.max_position_embeddings
    options = {"padding": "max_length", "max_length": length, "truncation": True}
    ids = tokenizer(TEXTS, return_tensors="pt", **options)["input_ids"]
    compare_towers(
        name,
        ids,
        model.get_text_features(input_ids=ids).pooler_output,
        processor(IMAGE, return_tensors="pt")["pixel_values"],
        lambda pixels: model.get_image_features(pixel_values=pixels).pooler_output,
    )


@pytest.fixture(scope="module", params=["clip", "siglip"])
def saved(request, tokenizers, tmp_path_factory):
    import transformers

    kind, directory = request.param, tmp_path_factory.mktemp(request.param)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    tower["num_attention_heads"] = 4
    vision = tower | {"image_size": 24, "patch_size": 8}
    config = transformers.AutoConfig.for_model(kind, text_config=tower, vision_config=vision)
    model, square = (
        randomize(transformers.AutoModel.from_config(config)),
        {"height": 24, "width": 24},
    )
    if kind == "clip":
        processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 24}, crop_size=square)
    else:
        processor = transformers.SiglipImageProcessorPil(size=square, resample=2)
    for part in model, processor:
        part.save_pretrained(directory)
    save_tokenizer(tokenizers, kind, directory)
    return directory, model, tokenizers[kind], processor


def test_transformers_layout(saved):
    compare_with_transformers(*saved)


def test_pretrained_siglip(tokenizers):
    import transformers

    model = transformers.AutoModel.from_pretrained(SIGLIP, use_kernels=False).requires_grad_(False)
    processor = transformers.SiglipImageProcessorPil.from_pretrained(SIGLIP)
    compare_with_transformers(f"hf-hub:{SIGLIP}", model, tokenizers["siglip"], processor)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("ViT-B-16", "clip"), ("ViT-B-16-SigLIP2", "siglip")],  # The first is BioCLIP's.
)
def test_open_clip_layout(tokenizers, tmp_path, name, kind):
    import open_clip
    from open_clip.push_to_hf_hub import save_for_hf

    config = open_clip.get_model_config(name) | {"embed_dim": 32}
    config["text_cfg"] |= {"width": 32, "heads": 4, "layers": 2}
    config["vision_cfg"]["image_size"], preprocessing = 32, {}
    save_tokenizer(tokenizers, kind, tmp_path)
    if kind == "clip":
        config["vision_cfg"] |= {"width": 48, "head_width": 16, "layers": 2}
    else:
        config["text_cfg"] |= {"vocab_size": 32_000, "hf_tokenizer_name": str(tmp_path)}
        sizes = {"embed_dim": 32, "depth": 2, "num_heads": 4, "img_size": 32}
        config["vision_cfg"]["timm_model_kwargs"] = sizes
        preprocessing = {"image_resize_mode": "squash", "image_mean": (0.5,) * 3}
    (path := tmp_path / f"tiny-{kind}.json").write_text(json.dumps(config))
    open_clip.add_model_config(path)
    model, _, transform = open_clip.create_model_and_transforms(path.stem, **preprocessing)
    tokenizer = open_clip.get_tokenizer(path.stem)
    save_for_hf(randomize(model), tokenizer, config, tmp_path, safe_serialization=True)
    ids = tokenizer(TEXTS)
    compare_towers(
        tmp_path, ids, model.encode_text(ids), transform(IMAGE)[None], model.encode_image
    )


def test_command_needs_no_run(saved, tmp_path, monkeypatch, capsys):
    directory, model, tokenizer, processor = saved
    IMAGE.save(photo := tmp_path / "photo.png")
    (names := tmp_path / "classes.txt").write_text("Sooty Tern\nzebra\nred fox\n")
    flags = "--class-names", names, "--model", directory, "--prompt", "a {} here"
    assert run_command("predict", *flags, photo) == 0
    output, log = capsys.readouterr()
    (row,) = csv.DictReader(output.splitlines())
    texts = [f"a {name} here" for name in names.read_text().splitlines()]
    ids = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt")["input_ids"]
    expected = model(ids, **processor(IMAGE, return_tensors="pt")).logits_per_image.softmax(1)[0]
    assert f"a {row['label']} here" == texts[expected.argmax()]
    assert float(row["probability"]) == pytest.approx(expected.max().item(), abs=0.02)
    assert row["is_unknown"] in ("true", "false") and "not calibrated" in log

    monkeypatch.delattr(DualEncoderCheckpoint, "text_tower")  # The embeddings are cached now.
    assert run_command("extend", *flags, "--output", tmp_path / "model") == 0
    assert ieam_jax.load(tmp_path / "model").predict(photo)[0].label == row["label"]
    assert run_command("export", *flags, "--output", tmp_path / "exported") == 0
    assert (tmp_path / "exported" / "classifier.onnx").exists()


def test_unsupported_tensor_and_equal_texts_are_named(saved, tmp_path):
    import safetensors.numpy

    with pytest.raises(UserError, match="cannot tell a  b"):
        ieam_jax.from_class_names({"a  b, c": "", "a b": "c", "d": ""}, str(saved[0]))
    path = shutil.copytree(saved[0], tmp_path / "model") / "model.safetensors"
    extra = {"vision_model.encoder.layers.0.gate": np.ones(1)}
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | extra, path)
    with pytest.raises(UserError, match=r"unexpected: block_0\.gate"):
        ieam_jax.from_class_names(["a", "b"], str(path))
