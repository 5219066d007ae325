import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ieam_jax
from benchmarks.own_data.metrics import measure_calibration
from ieam_jax import FeatureExtractor, FewShotClassifier, ZeroShotClassifier
from ieam_jax.errors import UserError
from tests.helpers import ROOT, UserData, draw_clusters, draw_described_clusters, train

WEIGHTS = ROOT / "tests/stored/format_1/backbone/model.safetensors"
TINY = {
    "backbone": "vit_demo_patch8_16",
    "overrides": {"model.pretrained": False, "model.image_size": 16, "train.precision": "fp32"},
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    own = UserData(tmp_path_factory.mktemp("own"), classes=8, images=4)
    own.paths = sorted(own.source.glob("*/*"))
    own.labels = [path.parent.name for path in own.paths]
    return own


@pytest.mark.parametrize("spec", ["custom", "custom_fewshot"])
def test_estimator_equals_the_command_line(own, tmp_path, spec):
    fields = {"model.backbone": WEIGHTS, "model.pretrained": True, "model.image_size": 8}
    model = ZeroShotClassifier(own.table) if spec == "custom" else FewShotClassifier()
    model.set_params(overrides=TINY["overrides"] | fields)
    model = clone(model).fit(own.paths, own.labels)
    results = train(own.config(spec, **fields), tmp_path / "run")
    assert model.cross_validation_ == results["cross_validation"]
    model.save(tmp_path / "saved")
    probabilities = model.predict_proba(own.paths)
    for directory in "run", "saved":
        predictions = ieam_jax.load(tmp_path / directory).predict(own.paths)
        assert [x.label for x in predictions] == list(model.classes_[probabilities.argmax(axis=1)])
        np.testing.assert_allclose([x.probability for x in predictions], probabilities.max(1), 1e-3)
    loaded = type(model).load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.predict_proba(own.paths), probabilities, atol=1e-4)
    with pytest.raises(UserError, match="new or empty directory"):
        model.save(tmp_path / "saved")


def test_every_kind_of_input_gives_the_same_features(own):
    paths = own.paths[:3]
    images = [Image.open(path).convert("RGB") for path in paths]
    frame = pd.DataFrame({"id": [1, 2, 3], "file": list(map(str, paths))})
    extractor = FeatureExtractor(**TINY)
    for given in images, np.stack(images), frame, frame["file"], frame[["file"]].to_numpy():
        np.testing.assert_allclose(
            extractor.transform(given), extractor.transform(paths), atol=1e-4
        )


def test_pipelines_and_cross_val_score_take_paths(own):
    pipeline = make_pipeline(FeatureExtractor(**TINY), StandardScaler(), RidgeClassifier())
    for model in pipeline, FewShotClassifier(**TINY):
        assert cross_val_score(model, own.paths, own.labels, cv=2, error_score="raise").min() > 0.8


def test_probabilities_are_calibrated_and_unrelated_features_unknown(tmp_path):
    features, labels = draw_clusters([30] * 8, 2)
    model = pickle.loads(pickle.dumps(FewShotClassifier().fit(features, 20 - 2 * labels)))
    fresh, expected = draw_clusters([300] * 8, 2, seed=1)
    probabilities = model.predict_proba(fresh)
    assert model.classes_.tolist() == list(range(6, 21, 2))
    assert measure_calibration(probabilities, 7 - expected)["calibration_error"] < 5
    assert model.predict_unknown(fresh).mean() < 0.1
    assert model.predict_unknown(np.random.default_rng(0).normal(-1, 1, (99, 32))).mean() > 0.95
    model.save(tmp_path)
    assert list(FewShotClassifier.load(tmp_path).predict(fresh)) == list(model.predict(fresh))


def test_attributes_as_mapping_or_data_frame_name_unseen_classes():
    features, labels, attributes = draw_described_clusters([6] * 16 + [0] * 2, 0.5)
    fresh, expected, _ = draw_described_clusters([0] * 16 + [20] * 2, 0.5, seed=1)
    frame = pd.DataFrame(attributes, columns=list("abcdef"))
    for given in dict(enumerate(attributes)), frame, frame.reset_index(names="class")[::-1]:
        assert ZeroShotClassifier(given).fit(features, labels).score(fresh, expected) > 0.8


@pytest.mark.parametrize(
    ("samples", "labels", "message"),
    [
        (np.eye(3), [0, 1], "X has 3 samples, and y 2"),
        (np.eye(2), [1, 1], "only one class"),
        (np.eye(2), ["Cat", "cat"], "several spellings"),
        (np.full((2, 2), np.nan), [0, 1], "NaN"),
        ("photos", [0, 1], "one entry per image"),
        (["missing.jpg", "other.jpg"], [0, 1], "missing.jpg"),
        ([__file__, __file__], [0, 1], "not readable images"),
    ],
)
def test_invalid_input_is_named(samples, labels, message):
    with pytest.raises(UserError, match=message):
        FewShotClassifier(**TINY).fit(samples, labels)
