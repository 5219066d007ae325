"""The paper's class loss: the mean squared error on the class's attributes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ieam_jax.zsl.losses import ZERO_SHOT_LOSSES, Loss


@ZERO_SHOT_LOSSES.register("squared_error")
class SquaredError(Loss):
    def __call__(
        self, predicted: Array, targets: Array, labels: Array, embeddings: np.ndarray
    ) -> Array:
        return jnp.square(predicted - targets).mean(axis=-1)
