"""Vector operations that take NumPy and JAX arrays alike, so that exported models share them."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike


def l2_normalize[A: (np.ndarray, Array)](rows: A, numpy_dtype: DTypeLike = float) -> A:
    """Scales the last axis to length 1. Zeros stay zeros, and have a finite gradient.

    With NumPy the result is float64 by default, so that confident scores do not tie.
    """
    is_numpy = isinstance(rows, np.ndarray)
    values: Any = rows.astype(numpy_dtype, copy=False) if is_numpy else rows
    squares = values.__array_namespace__().square(values).sum(axis=-1, keepdims=True) + 1e-24
    return values * (squares**-0.5 if is_numpy else lax.rsqrt(squares))


def matmul(left: Any, right: Any) -> Any:
    """In full precision on every device."""
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        return left @ right
    return jax.numpy.matmul(left, right, precision="highest")


def compute_softmax[A: (np.ndarray, Array)](logits: A) -> A:
    weights = logits.__array_namespace__().exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def compute_class_means(rows: Any, labels: Any, class_count: int) -> tuple[Any, Any]:
    """Each class's mean row, and its number of rows as a column."""
    if isinstance(rows, np.ndarray):
        import scipy.sparse  # It is slow to import, and `predict` does without.

        entries = np.ones(len(rows), rows.dtype), (labels, np.arange(len(rows)))
        membership = scipy.sparse.csr_array(entries, (class_count, len(rows)))
        sums, sizes = membership @ rows, membership.sum(axis=1)
    else:
        sums = jax.ops.segment_sum(rows, labels, class_count)
        sizes = jax.numpy.bincount(labels, length=class_count)
    return sums / sizes[:, None], sizes[:, None]
