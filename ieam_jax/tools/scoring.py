"""A model's accuracy on labelled images of the user's."""

from pathlib import Path
from typing import Any

import numpy as np

from ieam_jax.data import listing
from ieam_jax.data.image_sources import ImageList
from ieam_jax.data.inventory import report_skipped
from ieam_jax.data.names import match_names
from ieam_jax.data.near_duplicates import find_near_duplicates, group_pairs
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.evaluation import estimates
from ieam_jax.evaluation.estimates import Recalls
from ieam_jax.predictor import Predictor
from ieam_jax.utils.console import logger


def score_images(predictor: Predictor, source: Path) -> dict[str, Any]:
    """Images of classes that the model lacks count only toward `other_flagged`."""
    files_by_class = listing.list_files_by_class(source, "--images", is_test=True)
    matches = match_names(list(files_by_class), predictor.class_names)
    if not any(matches):
        raise UserError(
            f"{source} has the classes {format_truncated_list(list(files_by_class))}, and the "
            f"model has none of them: it knows {format_truncated_list(predictor.class_names)}."
        )
    if others := [name for name, x in zip(files_by_class, matches, strict=True) if len(x) != 1]:
        logger.warning(f"The model has no class named {format_truncated_list(others, 20)}.")
    paths = [path for members in files_by_class.values() for path in members]
    class_labels = [x[0] if len(x) == 1 else -1 for x in matches]
    labels = np.repeat(class_labels, list(map(len, files_by_class.values())))
    images = ImageList(paths)
    is_learned = predictor.classifier.has_learned(map(images.get_digest, range(len(paths))))
    learned = [str(paths[index]) for index in np.flatnonzero(is_learned)]
    report_skipped(source, "image(s) that the model has learned from", learned)
    if is_learned.all():
        raise UserError(f"The model has learned from all images in {source}. Give new ones.")
    paths, labels = [paths[index] for index in np.flatnonzero(~is_learned)], labels[~is_learned]
    ImageList(paths).check_readable()

    outputs = predictor.compute_outputs(paths)
    predictions, is_unknown = predictor.classify_outputs(outputs)
    is_known = labels >= 0
    scores: dict[str, Any] = {"image_count": int(is_known.sum()), "per_class": {}}
    for kind, rows in ("known", is_known), ("other", ~is_known):
        flags = [] if is_unknown is None else is_unknown[rows].tolist()
        scores[f"{kind}_flagged"] = 100 * sum(flags) / len(flags) if flags else None
    if is_known.any():
        scores |= _summarize(predictor, outputs[is_known], labels[is_known], predictions[is_known])
    return scores


def _summarize(
    predictor: Predictor, outputs: np.ndarray, labels: np.ndarray, predictions: np.ndarray
) -> dict[str, Any]:
    groups = group_pairs(find_near_duplicates(outputs, labels), labels)
    classes, indices = np.unique(labels, return_inverse=True)
    recalls = Recalls.measure(indices, predictions == labels, groups, len(classes))
    summary = estimates.summarize_accuracy(recalls)
    is_unseen = predictor.classifier.is_unseen[predictor.columns[classes]]
    if is_unseen.any() and not is_unseen.all():
        summary |= estimates.summarize_harmonic(
            recalls.select(~is_unseen), recalls.select(is_unseen)
        )
    return summary | {"per_class": recalls.describe([predictor.class_names[x] for x in classes])}
