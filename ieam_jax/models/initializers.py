"""PyTorch's initial weights, which differ from Flax's defaults."""

from collections.abc import Sequence
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

small_normal = nn.initializers.truncated_normal(0.02)
kaiming_normal = nn.initializers.variance_scaling(2, "fan_out", "normal")
torch_default = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def torch_uniform(fan_in: int) -> nn.initializers.Initializer:
    """`torch_default` for a parameter whose shape does not give the fan-in, such as a bias."""
    bound = fan_in**-0.5

    def init(key: Array, shape: Sequence[int], dtype: Any = jnp.float32, *_: Any) -> Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return cast(nn.initializers.Initializer, init)
