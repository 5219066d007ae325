import pickle

import jax
import numpy as np
import pytest
import scipy.special
from jax.flatten_util import ravel_pytree

from ieam_jax.fewshot import batches, objective
from ieam_jax.runs.preparation import prepare_dataset
from ieam_jax.runtime import devices
from ieam_jax.runtime.parallel import compile_data_parallel
from ieam_jax.weights.initial import create_backbone
from tests.fewshot import on_devices
from tests.helpers import encode_jpeg, read_stdout, relative_error, start_python


@pytest.mark.slow
def test_device_count_changes_nothing(tmp_path):
    process = start_python("-m", "tests.fewshot.on_devices", tmp_path / "four", devices=4)
    one = on_devices.compute(tmp_path / "one")
    read_stdout(process)
    four = pickle.loads((tmp_path / "four" / "results").read_bytes())
    np.testing.assert_array_equal(four.pop("episodes"), one.pop("episodes"))
    for kind, results in one.items():
        assert results["loss"] > 0.1
        for name, expected in results.items():
            actual = ravel_pytree(four[kind][name])[0]
            assert relative_error(actual, ravel_pytree(expected)[0]) < 1e-3, (kind, name)


def test_prototypical_loss_on_an_episode_drawn_in_the_step(toy):
    for index in range(80):  # The image's brightness tells its directory.
        toy.write_image(index, encode_jpeg([40 + 25 * (index // 10)] * 3, index))
    config = toy.few_shot(
        loss__kind="prototypical", loss__shots=2, network__dropout=0, augment__jitter=0
    )
    backbone = create_backbone(config)
    learner = objective.create_learner(config, backbone, 4, 1)
    variables = learner.init_state().variables

    def on_device(shared, batch):
        variables, key = shared
        rows = learner.trainer.preprocess_fn(batch, key, 0)
        pixels = backbone.normalise(rows["images"])
        (features, _), _ = learner.model.apply(variables, pixels, train=True, mutable=True)
        return rows, features, learner.trainer.loss_fn(variables, rows)[0]

    run = compile_data_parallel(on_device, "pmap")
    dataset = prepare_dataset(config)
    batch, samples = (
        batches.create_feed(config, backbone, dataset, dataset.splits.base).batches,
        set(),
    )
    for seed in range(4):
        rows, features, loss = jax.device_get(run((variables, jax.random.key(seed)), batch))
        labels = rows["labels"].reshape(2, 5)
        assert (labels == labels[:, :1]).all()
        np.testing.assert_allclose(rows["images"].mean((1, 2, 3)), 40 + 50 * labels.ravel(), atol=9)
        samples.add(tuple(labels[:, 0]))
        support, query = np.split(features.astype(float).reshape(2, 5, -1), [2], axis=1)
        distances = np.square(query[:, :, None] - support.mean(axis=1)).sum(axis=-1)
        logs = scipy.special.log_softmax(-distances, axis=-1)
        assert loss == pytest.approx(-logs[[0, 1], :, [0, 1]].mean(), rel=1e-3, abs=1e-5)
    assert len(samples) > 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pooling"), [("attnconv6", "max"), ("conv4", "lp")])
def test_pytorch_peer_computes_the_same_loss_gradients_and_statistics(toy, name, pooling):
    torch = pytest.importorskip("torch")
    from benchmarks import fewshot_peer

    torch.manual_seed(0)
    peer = fewshot_peer.Network(name, 36, 4, dropout=0, pooling=pooling)
    config = toy.few_shot(
        model__backbone=name, model__image_size=36, network__dropout=0, network__pooling=pooling
    )
    backbone = create_backbone(config)
    trainer = objective.create_learner(config, backbone, 4, 1).trainer

    def params(read):
        def layer(module):
            if name == "conv4":
                return {
                    "kernel": read(module.weight).transpose(2, 3, 1, 0),
                    "bias": read(module.bias),
                }
            kernels = {
                x: read(getattr(module, x).weight)[..., 0, 0].T for x in ("query", "key", "value")
            }
            return kernels | {"rows": read(module.rows), "columns": read(module.columns)}

        blocks = {
            f"block_{index}": {
                "layer": layer(x[0]),
                "norm": {"scale": read(x[1].weight), "bias": read(x[1].bias)},
            }
            for index, x in enumerate(peer.blocks)
        }
        classifier = {key: read(x) for key, x in peer.classifier.named_parameters()}
        return {"backbone": blocks, "classifier": classifier}

    def statistics():
        return {
            f"block_{index}": {
                "norm": {
                    "mean": np.array(x[1].running_mean.tolist()),
                    "variance": np.array(x[1].running_var.tolist()),
                }
            }
            for index, x in enumerate(peer.blocks)
        }

    def ours(shared, rows):
        def loss(params):
            value, _, new = trainer.loss_fn({"params": params, "batch_stats": shared[1]}, rows)
            return value, new

        return jax.value_and_grad(loss, has_aux=True)(shared[0])

    pixels = np.random.default_rng(0).uniform(0, 255, (8, 36, 36, 3)).astype(np.float32)
    rows = {
        "images": pixels,
        "labels": np.arange(8) % 4,
        "dropout_key": np.zeros((8, 2), np.uint32),
    }
    start = params(lambda x: x.detach().numpy()), {"backbone": statistics()}
    (loss, new), gradients = compile_data_parallel(ours, "pmap", state=devices.REPLICATED)(
        start, rows
    )

    normalized = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = peer.double()(torch.tensor(normalized).permute(0, 3, 1, 2))
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(rows["labels"]))
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(ravel_pytree(new)[0], ravel_pytree(statistics())[0]) < 1e-5
    expected_gradients = ravel_pytree(params(lambda x: x.grad.numpy()))[0]
    assert relative_error(ravel_pytree(gradients)[0], expected_gradients) < 1e-3
