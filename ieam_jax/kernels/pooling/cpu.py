"""2 × 2 windows as a reshape, in loops that a CPU vectorizes."""

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ieam_jax.kernels.pooling import indices, reference
from ieam_jax.runtime.targets import Target


def is_supported(target: Target, *_: object, window: int, stride: int, padding: int) -> bool:
    return (window, stride, padding) == (2, 2, 0)


def apply(x: Array, signs: Array | None, **_: int) -> Array:
    return _max_pool(x, reference.get_factors(x, signs))


def _find_maximum(x: Array, factors: Array) -> tuple[Array, Array]:
    even = x[..., : x.shape[-3] // 2 * 2, : x.shape[-2] // 2 * 2, :]
    windows = einops.rearrange(even, "... (r y) (c x) k -> ... r y c x k", y=2, x=2)
    return indices.find_maximum([factors * windows[..., y, :, x, :] for y, x in np.ndindex(2, 2)])


@jax.custom_vjp
def _max_pool(x: Array, factors: Array) -> Array:
    return factors * _find_maximum(x, factors)[0]


def _backward(inputs: tuple, dy: Array) -> tuple[Array, None]:
    # Fused with each other or with the reshape, these loops would not be vectorized.
    index, dy = lax.optimization_barrier((_find_maximum(*inputs)[1], dy))
    is_selected = index[..., None, :, None, :] == np.arange(4).reshape(2, 1, 2, 1)
    dx = lax.optimization_barrier(jnp.where(is_selected, dy[..., None, :, None, :], 0))
    dx = einops.rearrange(dx, "... r y c x k -> ... (r y) (c x) k")
    return jnp.pad(dx, [(0, size) for size in np.subtract(inputs[0].shape, dx.shape)]), None


_max_pool.defvjp(lambda *inputs: (_max_pool(*inputs), inputs), _backward)
