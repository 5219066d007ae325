"""Fitting any head to a support set of any shape, outside episodes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ieam_jax.errors import UserError
from ieam_jax.fewshot.heads.base import FEW_SHOT_HEADS, Fitted, Head

_MAX_BALANCED_SHOTS = 20
_MAX_LOGITS = 2**27


def fit_head(head: Head, features: Any, labels: Any, class_count: int) -> Fitted:
    if head.is_closed_form:  # NumPy has finished before JAX has compiled.
        no_key: Any = None
        return head.fit(no_key, features, labels, class_count)
    rows = _balance_classes(labels) if head.is_iterative else slice(None)
    return _compile(head.fit, 3)(jax.random.key(0), features[rows], labels[rows], class_count)


def create_score_fn(head: Head, fitted: Fitted) -> Callable[[np.ndarray], np.ndarray]:
    score: Callable = head.score if head.is_closed_form else _compile(head.score)
    return lambda queries: np.asarray(score(fitted, queries))


def check_support_size(head: Head, labels: np.ndarray) -> None:
    """An iterative head keeps a logit for each class and each image of the balanced support."""
    class_count = len(np.unique(labels))
    logit_count = class_count**2 * min(int(np.bincount(labels).max()), _MAX_BALANCED_SHOTS)
    if head.is_iterative and logit_count > _MAX_LOGITS:
        raise UserError(
            f"The head {FEW_SHOT_HEADS.get_name(type(head))} would train on {logit_count:,} logits "
            f"for {class_count:,} classes, and the limit is {_MAX_LOGITS:,}. Use head.kind=cosine."
        )


@functools.lru_cache(16)
def _compile(method: Callable, *static_argnums: int) -> Callable:
    return jax.jit(method, static_argnums=static_argnums)


def _balance_classes(labels: np.ndarray) -> np.ndarray:
    """The indices of equally many rows of each class, repeated if necessary."""
    sizes, order = np.bincount(labels), np.argsort(labels, kind="stable")
    shots = min(int(sizes.max()), _MAX_BALANCED_SHOTS)
    offsets = np.arange(shots) * sizes[:, None] // shots
    return order[(np.cumsum(sizes) - sizes)[:, None] + offsets].ravel()
