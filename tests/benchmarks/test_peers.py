import json

import jax
import pytest

from ieam_jax.tools import synthetic
from ieam_jax.zsl import objective
from tests.helpers import (
    create_timm_backbone,
    load_config,
    read_stdout,
    relative_error,
    start_python,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("micro_batch", [3, 16])
def test_peer_trains_the_same_function(micro_batch):
    torch = pytest.importorskip("torch")
    from benchmarks import timm_peer

    name = "vit_tiny_patch16_224"
    config = load_config(
        "cub", {"model.image_size": "32", "train.batch_size": "16", "data.flip": "False"}
    )
    embeddings, batch = synthetic.create_embeddings(), synthetic.create_batch(config)
    torch.manual_seed(0)
    peer = timm_peer.create(name, 32, embeddings)
    adam = torch.optim.Adam(peer.parameters(), 1e-4)

    backbone = create_timm_backbone(name).with_image_size(32)
    learner = objective.create_learner(config, backbone, embeddings, steps_per_epoch=1)
    tensors = {key: x.numpy().copy() for key, x in peer.state_dict().items()}
    params = {"backbone": backbone.convert(lambda key: tensors[f"backbone.{key}"])["params"]}
    for head in ("attribute_head", "rotation_head"):
        params[head] = {"kernel": tensors[f"{head}.weight"].T, "bias": tensors[f"{head}.bias"]}
    state = learner.trainer.init({"params": params}, jax.random.key(0))

    for _ in range(3):
        adam.zero_grad()
        inputs = jax.tree.map(torch.from_numpy, batch)
        loss = peer.accumulate_gradients(inputs, micro_batch=micro_batch, bf16=False, flip=False)
        adam.step()
        state, metrics = learner.step(state, batch)
        assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    start = tensors["backbone.blocks.0.mlp.fc1.weight"].T
    actual = state.params["backbone"]["block_0"]["mlp_in"]["kernel"]
    expected = peer.backbone.blocks[0].mlp.fc1.weight.detach().numpy().T
    assert relative_error(actual - start, expected - start) < 1e-2


_TINY = "--backbone vit_tiny_patch16_224 --image-size 32 --batch-size 8"


@pytest.mark.parametrize(
    ("name", "flags", "peer"),
    [
        ("vit_s_train", _TINY, "bf16-eager-4+fast"),
        ("vit_l_inference", _TINY, "bf16-eager-4"),
        ("input_84", "--images 32 --width 40 --height 30", "draft"),
        ("attnconv6_train", "--backbone conv4 --image-size 16 --batch-size 2", "eager"),
        ("episodes", "--episodes 2 --features 8", "one-thread"),
    ],
)
def test_benchmark_runs_without_data_or_weights(tmp_path, name, flags, peer):
    pytest.importorskip("timm")
    flags = f"--only {name} {flags} --rounds 2 --seconds 0 --peers {peer}".split()
    printed = read_stdout(start_python("-m", "benchmarks", *flags, "--json", tmp_path / "out"))
    assert f"| {peer} |" in printed
    results = json.loads((tmp_path / "out").read_text())[name]
    assert {len(results[contender]["rates"]) for contender in ("ieam-jax", peer)} == {2}
    assert ("matmul_fraction" in results["ieam-jax"]) == (name not in ("episodes", "input_84"))
