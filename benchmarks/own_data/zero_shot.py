"""The default zero-shot model on one draw, beside a head that is tuned on one split."""

import numpy as np

from benchmarks.own_data import metrics
from benchmarks.own_data.draws import Draw
from benchmarks.own_data.pools import Pool
from ieam_jax import ZeroShotClassifier
from ieam_jax import config as configs
from ieam_jax.config.validation import validate_config
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data.splits import hold_out
from ieam_jax.evaluation.estimates import harmonic_mean
from ieam_jax.zsl.fitting import HeadFitter, LabelledFeatures
from ieam_jax.zsl.gaussian import GaussianHead
from ieam_jax.zsl.settings import search_settings


def fit_model(pool: Pool, draw: Draw) -> ZeroShotClassifier:
    assert pool.attributes is not None
    attributes = dict(enumerate(pool.attributes[draw.classes]))
    return ZeroShotClassifier(attributes).fit(pool.features[draw.train], draw.train_labels)


def measure_draw(model: ZeroShotClassifier, pool: Pool, draw: Draw, unrelated: Pool) -> metrics.Row:
    features, labels = pool.features[draw.fresh], draw.fresh_labels
    probabilities, estimate = model.predict_proba(features), model.cross_validation_
    seen, unseen = _measure_sides(probabilities.argmax(axis=1), draw)
    baseline = _measure_sides(_predict_baseline(pool, draw), draw)
    harmonic, is_flagged = harmonic_mean(seen, unseen), model.predict_unknown(features)
    assert estimate
    return {
        "harmonic": harmonic,
        "seen": seen,
        "unseen": unseen,
        "one_split_harmonic": harmonic_mean(*baseline),
        "one_split_unseen": baseline[1],
        **metrics.compare_estimate(estimate["harmonic"], estimate["interval"], harmonic),
        "seen_bias": estimate["seen"] - seen,
        "unseen_bias": estimate["unseen"] - unseen,
        **metrics.measure_calibration(probabilities, labels),
        "known_flagged": 100 * is_flagged.mean(),
        "unseen_flagged": 100 * is_flagged[labels > draw.train_labels.max()].mean(),
        "unrelated_flagged": 100 * model.predict_unknown(unrelated.features).mean(),
    }


def _measure_sides(predictions: np.ndarray, draw: Draw) -> tuple[float, float]:
    recalls = metrics.compute_recalls(predictions, draw.fresh_labels)
    seen_count = draw.train_labels.max() + 1
    return recalls[:seen_count].mean(), recalls[seen_count:].mean()


def _predict_baseline(pool: Pool, draw: Draw) -> np.ndarray:
    """As `data.split_version=1` does: defaults, or with ten classes of five images, one split."""
    config = validate_config(configs.load("cub:frozen"))
    assert isinstance(config, ZeroShotConfig)
    fitter, labels = HeadFitter.from_config(config, GaussianHead), draw.train_labels

    def select_data(rows: np.ndarray) -> LabelledFeatures:
        assert pool.attributes is not None
        arguments = pool.features[draw.train[rows]], labels[rows], pool.attributes[draw.classes]
        return LabelledFeatures(*arguments, [])

    rows, eligible = np.arange(len(labels)), np.flatnonzero(np.bincount(labels) >= 5)
    if len(eligible) >= 10:
        hidden = eligible[: len(eligible) // 5]
        is_hidden = np.isin(labels, hidden)
        held_out = np.union1d(rows[is_hidden], hold_out(rows[~is_hidden], labels, 0.2, None))
        fit = fitter.bind_data(select_data(np.setdiff1d(rows, held_out)), hidden)
        arguments = pool.features[draw.train[held_out]], labels[held_out], None
        settings, validation = search_settings(
            lambda x: fit(x).validate(*arguments), fitter.settings, fitter.search_space
        )
        fitter = fitter.with_choices(settings, validation["gamma"])
    classes, gamma = fitter.fit(select_data(rows), np.arange(labels.max() + 1, len(draw.classes)))
    return classes.score(pool.features[draw.fresh], gamma).argmax(axis=1)
