"""The recipes' batches and losses against their literal formulas."""

import jax
import numpy as np
import pytest
import scipy.special

from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.tools import synthetic
from ieam_jax.zsl import batches, objective
from tests.helpers import (
    EMBEDDINGS,
    create_timm_backbone,
    load_config,
    open_zero_shot_dataset,
    stream_seen_batches,
)


def cross_entropy(logits, labels):
    return -scipy.special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize("sources", ["seen", "none"])
@pytest.mark.parametrize("recipe", ["paper", "released"])
@pytest.mark.slow
def test_loss(toy, recipe, sources):
    config = toy.config(
        recipe,
        rotation__sources=sources,
        rotation__weight=4,
        loss__weight=3,
        rotation__all_angles=True,
        data__flip=False,
        train__micro_batch=4,
    )
    dataset = open_zero_shot_dataset("cub", config.data.source, config.data.splits)
    batch = stream_seen_batches(config, dataset, dataset.splits.train)[0]
    learner = objective.create_learner(
        config, create_timm_backbone(config.model.backbone), EMBEDDINGS, 1
    )
    state = learner.init_state()
    head = state.params["attribute_head"]
    assert ("bias" in head) == (recipe == "paper") == (not head["kernel"].any())
    state, _ = learner.step(state, batch)  # The zero head would hide a wrong label.

    forward = jax.jit(lambda p, x: learner.model.apply({"params": p}, x / 127.5 - 1, train=True))
    predicted = np.asarray(forward(state.params, batch["images"])[0])
    if recipe == "paper":
        expected = 3 * np.mean((predicted - EMBEDDINGS[batch["labels"]]) ** 2)
    else:
        expected = 3 * cross_entropy(predicted @ EMBEDDINGS.T, batch["labels"])
    if sources == "seen":
        turned = np.concatenate([np.rot90(batch["unlabelled"], k, (1, 2)) for k in range(4)])
        logits = np.asarray(forward(state.params, turned)[1])
        expected += 4 * cross_entropy(logits, np.repeat(np.arange(4), 2))

    assert learner.step(state, batch)[1]["loss"] == pytest.approx(expected, rel=1e-5)


def test_released_recipe_turns_each_image_once(toy):
    config = toy.config("released", data__flip=False, train__batch_size=64)
    batch = synthetic.create_batch(config)
    preprocess = objective.Objective(config, None, None, EMBEDDINGS).preprocess_batch
    rows = jax.device_get(jax.jit(preprocess)(batch, jax.random.key(0), 0))
    turns = rows["quarter_turns"][32:]
    assert set(turns) == {0, 1, 2, 3}
    expected = [np.rot90(x, k) for x, k in zip(batch["unlabelled"], turns, strict=True)]
    np.testing.assert_array_equal(rows["images"][32:], expected)


@pytest.mark.parametrize(
    ("recipe", "sources", "expected"),
    [("paper", "seen", (32, 8)), ("paper", "none", (64, 0)), ("released", "seen", (16, 16))],
)
def test_recipes_batches(recipe, sources, expected):
    config = load_config(f"cub:{recipe}", {"rotation.sources": sources})
    assert batches.BatchSizes.from_config(config) == batches.BatchSizes(*expected)


@pytest.mark.parametrize("recipe", ["paper", "released"])
def test_stream_holds_its_splits_images_with_their_labels(toy, recipe):
    dataset = open_zero_shot_dataset("cub", str(toy.source), str(toy.splits))
    split = np.concatenate([dataset.splits.val[:2], dataset.splits.val[8:14]])  # Classes 5 and 4.
    labels = {
        Preprocessor("stretch", 16)(dataset.read_image(n)).tobytes(): toy.labels[n] for n in split
    }
    batch = stream_seen_batches(toy.config(recipe), dataset, split)[7]
    assert [labels[image.tobytes()] - 4 for image in batch["images"]] == batch["labels"].tolist()
    stream = stream_seen_batches(toy.config(recipe), dataset, split)
    shares = [np.mean(stream[step]["labels"]) for step in range(60)]
    assert np.mean(shares) == pytest.approx(0.25 if recipe == "paper" else 0.5, abs=0.06)
    assert (len(set(shares)) > 1) == (recipe == "released")  # It draws with replacement.
    assert all(image.tobytes() in labels for image in batch["unlabelled"])
