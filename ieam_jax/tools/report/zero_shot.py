"""The sections of a zero-shot run's report."""

import functools
from typing import Any

import jax
import numpy as np

from ieam_jax.data.dataset import Dataset
from ieam_jax.data.splits import ZeroShotSplits
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tools.report import charts, data_urls
from ieam_jax.tools.report.confusions import list_worst_classes
from ieam_jax.zsl.classifier import AttributeClassifier, compute_test_curve
from ieam_jax.zsl.metrics import SeenUnseenCurve

_SAMPLES_PER_SIDE = 4


def create_sections(
    classifier: Classifier,
    dataset: Dataset[ZeroShotSplits],
    outputs: np.ndarray,
    *,
    adapt: bool,
) -> dict[str, Any]:
    """`outputs` are the network's, for the test images."""
    tests, base = dataset.splits.test, AttributeClassifier.get_base(classifier)
    labels = dataset.splits.labels[tests]
    truths = np.searchsorted(base.classes.candidates, labels)
    columns = classifier.predict_columns(outputs, adapt=adapt)
    is_seen, rng = np.isin(labels, base.classes.seen), np.random.default_rng(0)
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(x))[:_SAMPLES_PER_SIDE] for x in (~is_seen, is_seen)]
    )
    evidence = jax.jit(classifier.find_evidence)(
        classifier.head_state, outputs[rows], columns[rows]
    )
    return {
        "curve": _plot_curve(
            compute_test_curve(classifier, outputs, labels, adapt=adapt), base.gamma
        ),
        "worst": list_worst_classes(
            truths, columns, functools.partial(_describe_class, classifier)
        ),
        "samples": [
            {
                "image": data_urls.embed_thumbnail(dataset.read_image(tests[row])),
                "truth": _describe_class(classifier, truths[row]),
                "prediction": _describe_class(classifier, columns[row]),
                "is_correct": columns[row] == truths[row],
                "attributes": [classifier.evidence_names[x] for x in indices if x >= 0],
            }
            for row, indices in zip(rows, evidence.tolist(), strict=True)
            if classifier.variables  # A run on features has no images.
        ],
    }


def _describe_class(classifier: Classifier, column: int) -> dict[str, Any]:
    side = "unseen" if classifier.is_unseen[column] else "seen"
    return {"name": classifier.candidate_names[column], "side": side}


def _plot_curve(curve: SeenUnseenCurve, gamma: float) -> str:
    chosen = curve.metrics(gamma)
    axes = charts.create_axes("unseen accuracy, U", "seen accuracy, S")
    axes.fill_between(curve.unseen, curve.seen, alpha=0.12)
    axes.plot(curve.unseen, curve.seen)
    axes.plot(chosen["unseen"], chosen["seen"], "o", label=f"γ = {gamma:.3g}")
    axes.set(xlim=(0, 102), ylim=(0, 102))
    axes.legend(loc="lower left")
    return charts.embed_figure(axes.figure)
