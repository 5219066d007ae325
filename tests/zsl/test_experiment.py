import jax
import numpy as np
import pytest

from ieam_jax.data.splits import hold_out
from ieam_jax.tasks.classifier import load_classifier
from tests.helpers import assert_same, encode_jpeg, read_metrics, read_params, train


@pytest.mark.parametrize(
    "recipe", ["paper", pytest.param("released", marks=pytest.mark.slow), "frozen"]
)
@pytest.mark.slow
def test_test_images_and_unseen_attributes_change_nothing_that_is_learned(toy, tmp_path, recipe):
    before = train(toy.config(recipe, score__gamma=None), tmp_path / "before")

    for index in np.concatenate([toy.split_indices["test_seen"], toy.split_indices["test_unseen"]]):
        toy.write_image(index, encode_jpeg(128, seed=index))
    toy.attributes[6:] = np.random.default_rng(1).uniform(0, 900, (2, 5))
    toy.write_splits()
    after = train(toy.config(recipe, score__gamma=None), tmp_path / "after")

    assert after["test"] != before["test"]
    assert (after["chosen"], after["validation"]) == (before["chosen"], before["validation"])
    assert_same(read_params(tmp_path / "after"), read_params(tmp_path / "before"))
    if recipe == "frozen":
        heads = (load_classifier(tmp_path / x / "model").classes.head for x in ("after", "before"))
        assert_same(*(head.arrays for head in heads))
    else:
        assert read_metrics(tmp_path / "after") == read_metrics(tmp_path / "before")
    kinds = {"paper": "cosine", "released": "softmax", "frozen": "gaussian"}
    assert after["chosen"]["score"] == kinds[recipe]


@pytest.mark.slow
def test_validation_classes_do_not_affect_select_stage_training(toy, tmp_path):
    def losses(name):
        train(toy.config(), tmp_path / name)
        training = [entry for entry in read_metrics(tmp_path / name) if entry["split"] == "train"]
        return [
            [e["loss"] for e in training if e["stage"] == stage] for stage in ("select", "final")
        ]

    select, final = losses("before")
    held = hold_out(toy.split_indices["train"], toy.labels, 0.2)
    for index in np.concatenate([toy.split_indices["val"], held]):
        toy.write_image(index, encode_jpeg(128, seed=index))
    toy.attributes[4:6] += 50
    toy.write_splits()
    changed_select, changed_final = losses("after")
    assert changed_select == select
    assert changed_final[0] != final[0]


@pytest.mark.slow
def test_final_stage_takes_the_best_epochs_length_and_gamma(toy, tmp_path):
    results = train(toy.config(train__epochs=8), tmp_path / "run")
    curves = read_metrics(tmp_path / "run")
    validations = [entry for entry in curves if entry["split"] == "validation"]
    assert [entry["step"] for entry in validations] == list(range(3, 25, 3))  # 24 images, 8 a step.
    best = max(validations, key=lambda entry: entry["harmonic"])
    steps = round(best["epoch"] * 6)  # 48 images.
    assert results["chosen"] == {
        "score": "cosine",
        "gamma": best["gamma"],
        "epochs": best["epoch"],
        "steps": steps,
    }
    assert results["validation"]["harmonic"] == best["harmonic"]
    assert [entry["step"] for entry in curves if entry["stage"] == "final"] == list(
        range(1, steps + 1)
    )


@pytest.mark.slow
def test_fixed_settings_skip_the_first_stage(toy, tmp_path):
    config = toy.config(
        score__gamma=0.25, select__length=False, train__epochs=2, rotation__sources="none"
    )
    results = train(config, tmp_path / "run")
    assert results["chosen"] == {"score": "cosine", "gamma": 0.25, "epochs": 2, "steps": 6}
    assert results["validation"] is None
    curves = read_metrics(tmp_path / "run")
    assert {entry["stage"] for entry in curves} == {"final"}
    assert "rotation_loss" not in curves[0]
    assert all(x.dtype == np.float32 for x in jax.tree.leaves(read_params(tmp_path / "run")))


def test_fifth_of_each_class_is_held_out():
    labels = np.repeat([0, 1, 2, 3, 4], [50, 1, 2, 10, 9])
    split = np.flatnonzero(labels < 4)
    assert np.bincount(labels[hold_out(split, labels, 0.2)]).tolist() == [10, 0, 1, 2]
