"""The default few-shot model on one draw, beside the cosine head."""

import numpy as np

from benchmarks.own_data import metrics
from benchmarks.own_data.draws import Draw
from benchmarks.own_data.pools import Pool
from ieam_jax import FewShotClassifier
from ieam_jax.data.near_duplicates import group_pairs
from ieam_jax.data.thumbnails import compare_thumbnails
from ieam_jax.fewshot.fitting import create_score_fn, fit_head
from ieam_jax.fewshot.heads import CentredCosine
from ieam_jax.tools.audit import audit_features

_SWAPPED_FRACTION, _REVIEWED_FRACTION = 0.05, 0.1


def fit_model(pool: Pool, draw: Draw) -> FewShotClassifier:
    labels = draw.train_labels
    groups = group_pairs(compare_thumbnails(pool.thumbnails[draw.train], labels), labels)
    return FewShotClassifier().fit(pool.features[draw.train], labels, groups)


def measure_draw(model: FewShotClassifier, pool: Pool, draw: Draw, unrelated: Pool) -> metrics.Row:
    features, labels = pool.features[draw.fresh], draw.fresh_labels
    probabilities, head = model.predict_proba(features), CentredCosine()
    fitted = fit_head(head, pool.features[draw.train], draw.train_labels, len(draw.classes))
    recalls = metrics.compute_recalls(probabilities.argmax(axis=1), labels)
    baseline = metrics.compute_recalls(create_score_fn(head, fitted)(features).argmax(1), labels)
    row = {
        "accuracy": recalls.mean(),
        **metrics.measure_calibration(probabilities, labels),
        "known_flagged": 100 * model.predict_unknown(features).mean(),
        "unrelated_flagged": 100 * model.predict_unknown(unrelated.features).mean(),
    }
    if estimate := model.cross_validation_:
        arguments = estimate["balanced_accuracy"], estimate["interval"], recalls.mean()
        row |= metrics.compare_estimate(*arguments)
    sizes = np.bincount(pool.labels[np.unique(pool.originals[draw.train])])[draw.classes]
    if np.ptp(sizes):
        is_large = sizes > np.median(sizes)
        row["gain_with_unequal_classes"] = recalls.mean() - baseline.mean()
        for name, values in ("recall_gap", recalls), ("cosine_recall_gap", baseline):
            row[name] = values[is_large].mean() - values[~is_large].mean()
    elif sizes[0] >= 5:
        row["gain_from_5_shots"] = recalls.mean() - baseline.mean()
    return row


def measure_audit(pool: Pool, rng: np.random.Generator) -> metrics.Row:
    """Ten classes of 20 images. Swapped labels should lead the findings."""
    is_original = pool.originals == np.arange(len(pool.labels))
    classes = rng.permutation(pool.labels.max() + 1)[:10]
    members = (np.flatnonzero((pool.labels == label) & is_original) for label in classes)
    indices = np.concatenate([rng.permutation(x)[:20] for x in members])
    labels = np.unique(pool.labels[indices], return_inverse=True)[1]
    swapped = rng.permutation(len(labels))[: round(_SWAPPED_FRACTION * len(labels))]
    labels[swapped] = (labels[swapped] + rng.integers(1, len(classes), len(swapped))) % len(classes)
    pairs = compare_thumbnails(pool.thumbnails[indices], labels)
    findings = audit_features(pool.features[indices], labels, pairs)
    reviewed = [x.index for x in findings[: round(_REVIEWED_FRACTION * len(labels))]]
    return {"swapped_labels_found": 100 * np.isin(swapped, reviewed).mean()}
