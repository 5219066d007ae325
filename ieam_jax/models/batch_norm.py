"""PyTorch's batch norm, over a batch that several devices may share."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

_MOMENTUM = 0.1
_EPSILON = 1e-5


class BatchNorm(nn.Module):
    """Unlike Flax's, it keeps the unbiased variance, and takes the moments from its caller."""

    features: int
    axis_name: str | None
    scale_init: nn.initializers.Initializer = nn.initializers.ones

    def setup(self) -> None:
        self.scale = self.param("scale", self.scale_init, (self.features,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.features,))
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, self.features)
        self.variance = self.variable("batch_stats", "variance", jnp.ones, self.features)

    def __call__(
        self,
        x: Float[Array, "*batch channels"],
        moments: Float[Array, "2 channels"],
        count: int,
        *,
        train: bool,
    ) -> Array:
        """`moments` holds the mean and mean square of `count` values per channel on this device."""
        mean, variance = self.mean.value, self.variance.value
        if train:
            if self.axis_name:
                count *= lax.axis_size(self.axis_name)
            mean, square = lax.pmean(moments, self.axis_name) if self.axis_name else moments
            variance = jnp.maximum(square - jnp.square(mean), 0)
            if not self.is_initializing():
                unbiased = variance * count / max(count - 1, 1)
                for running, new in (self.mean, mean), (self.variance, unbiased):
                    running.value = running.value + _MOMENTUM * (new - running.value)
        gain = self.scale * lax.rsqrt(variance + _EPSILON)
        return (x * gain + (self.bias - mean * gain)).astype(x.dtype)
