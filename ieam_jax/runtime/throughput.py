"""The devices' measured matmul throughput."""

import time

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ieam_jax.runtime import targets


def measure_matmul_rate(dtype: DTypeLike) -> float:
    """Measures the FLOP/s of all devices together on a large matmul."""
    on_cpu = targets.is_cpu()
    size, repeats, result = (2048, 1, jnp.float32) if on_cpu else (8192, 10, dtype)
    precision = "highest" if dtype == jnp.float32 else None  # As in the models.
    square = jax.jit(lambda x: jnp.matmul(x, x, precision=precision, preferred_element_type=result))
    matrix = jax.random.normal(jax.random.key(0), (size, size), dtype)  # Constants run faster.
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready([square(matrix) for _ in range(repeats)])
        seconds.append((time.perf_counter() - start) / repeats)
    # Simulated CPU devices share the cores that one already uses.
    return 2 * size**3 / min(seconds) * (jax.process_count() if on_cpu else jax.device_count())
