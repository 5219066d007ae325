"""The released code's class loss: cross-entropy of the dot products with the seen classes."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from ieam_jax.zsl.losses import ZERO_SHOT_LOSSES, Loss


@ZERO_SHOT_LOSSES.register("cross_entropy")
class CrossEntropy(Loss):
    def __call__(
        self, predicted: Array, targets: Array, labels: Array, embeddings: np.ndarray
    ) -> Array:
        logits = jnp.matmul(predicted, embeddings.T.astype(np.float32), precision="highest")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)
