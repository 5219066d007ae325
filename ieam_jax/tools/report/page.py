"""report.html: one page per run, which needs no other file and no network."""

import collections
import json
from typing import Any

from ieam_jax import hosts
from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data.dataset import Dataset
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runs.runner import FinishedRun
from ieam_jax.storage.arrays import load_arrays
from ieam_jax.tasks.classifier import Classifier, load_classifier
from ieam_jax.tools.report import charts, few_shot, maps, own_data, rendering, zero_shot
from ieam_jax.tools.tables.rows import Run
from ieam_jax.utils.console import logger

# Each chart's title, its split and the metrics in it. Those that a run lacks are left out.
_CURVES = (
    ("class loss", "train", ["class_loss"]),
    ("loss", "train", ["loss"]),
    ("rotation accuracy, %", "train", ["rotation_accuracy"]),
    ("training accuracy, %", "train", ["accuracy"]),
    ("validation, %", "validation", ["seen", "unseen", "harmonic", "accuracy"]),
)


def write_missing_report(run: FinishedRun) -> None:
    def write() -> None:
        if not run.directory.report.exists():
            write_report(run.directory, run.dataset)

    hosts.run_on_primary(write)


def write_report(directory: RunDirectory, dataset: Dataset) -> None:
    run, classifier = Run.read(directory), load_classifier(directory.find_tested_model())
    sections = {} if dataset.unmeasured else _describe_test(run, classifier, dataset, directory)
    if dataset.is_user_data:
        sections |= own_data.create_sections(run.results, dataset, directory)
    if dataset.is_refitted:
        del classifier  # Only one model's weights are in memory at a time.
        classifier = load_classifier(directory.find_final_model())
    rendering.write_page(
        directory.report,
        "own_data.html.jinja" if dataset.is_user_data else "report.html.jinja",
        run=run,
        fields=run.config.flatten(),
        curves=_plot_curves(directory),
        **sections,
        **maps.create_sections(classifier, dataset, directory),
    )
    logger.info(f"Report: {directory.report}")


def _describe_test(
    run: Run, classifier: Classifier, dataset: Dataset, directory: RunDirectory
) -> dict[str, Any]:
    if isinstance(run.config, ZeroShotConfig):
        advice = "Delete results.json, and run again."
        (outputs,) = load_arrays(directory.predictions, advice).values()
        outputs = classifier.complete_outputs(outputs, dataset, dataset.splits.test)
        return zero_shot.create_sections(
            classifier, dataset, outputs, adapt=run.config.head.transductive
        )
    if isinstance(run.config, FewShotConfig):
        return few_shot.create_sections(classifier, dataset, run.config, run.results["test"])
    return {}


def _plot_curves(directory: RunDirectory) -> dict[str, str]:
    if not directory.metrics.exists():
        return {}
    points: dict[tuple[str, str], Any] = collections.defaultdict(dict)
    with directory.metrics.open(encoding="utf-8") as lines:
        for entry in map(json.loads, lines):
            for metric, value in entry.items():
                stages = points[entry["split"], metric]
                stages.setdefault(entry["stage"], []).append((entry["epoch"], value))
    plots = {}
    for title, split, metrics in _CURVES:
        named = {
            metric if split == "validation" else f"{stage} stage": line
            for metric in metrics
            for stage, line in points[split, metric].items()
        }
        if named:
            plots[title] = charts.plot_over_epochs(title, named)
    return plots
