"""Adapting class means to a batch of unlabelled images, of which any class may have none."""

from typing import Any

from ieam_jax.utils.vectors import compute_softmax, matmul

# docs/predict.md has the formulas. All of these were chosen on validation classes.
_STEP_COUNT = 8
_RATE = 0.75
_MIN_PRIOR_COUNT, _PRIOR_FACTOR = 2.0, 100.0


def adapt_scores(
    scores: Any, embeddings: Any, anchors: Any, scale: float, is_known: Any, penalties: Any = 0.0
) -> Any:
    """New scores, from NumPy or JAX arrays. A lone image keeps its scores.

    Args:
        scores: on the scale of the cosines between `embeddings` and `anchors`.
        embeddings: a unit vector per image.
        anchors: each class's direction, times the number of images that it counts as.
        scale: turns scores into the logits that assign images to classes.
        is_known: which images may influence the others.
        penalties: what each class's score loses once its mean comes from images alone.
    """
    xp: Any = scores.__array_namespace__()
    anchor_norms = xp.linalg.norm(anchors, axis=1) + 1e-12
    initial_cosines = matmul(embeddings, anchors.T) / anchor_norms

    def assign_images(current: Any) -> Any:
        return compute_softmax(scale * current) * is_known[:, None]

    adapted, prior_count = scores, _estimate_prior_count(assign_images(scores).sum(axis=0))
    for _ in range(_STEP_COUNT):
        assignments = assign_images(adapted)
        sums = anchors + matmul(assignments.T, embeddings)
        products = matmul(embeddings, sums.T)
        # Each image is left out of the means and counts that score it, or it would confirm itself.
        squares = xp.square(sums).sum(axis=1) - assignments * (2 * products - assignments)
        cosines = (products - assignments) / xp.sqrt(xp.maximum(squares, 1e-12))
        counts = xp.maximum(assignments.sum(axis=0) - assignments, 0)
        change = cosines - initial_cosines - penalties * counts / (counts + anchor_norms)
        adapted = scores + _RATE * change + xp.log1p(counts / prior_count) / scale
    return adapted


def _estimate_prior_count(counts: Any) -> Any:
    """It grows with the Dirichlet concentration that explains the counts' spread, by moments.

    So the class proportions have an effect only in a batch that is clearly unbalanced.
    """
    xp: Any = counts.__array_namespace__()
    class_count, total = len(counts), counts.sum() + 1e-9
    dispersion = xp.square(counts - total / class_count).sum() / total * class_count
    correlation = (dispersion / max(class_count - 1, 1) - 1) / xp.maximum(total - 1, 1)
    concentration = (1 / xp.clip(correlation, 1e-6, 1) - 1) / class_count
    return _MIN_PRIOR_COUNT + _PRIOR_FACTOR * concentration**2
