"""The dtype that a device computes in."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from ieam_jax.runtime import targets
from ieam_jax.runtime.cpu import get_cpu_flags

BF16_FLAG = "avx512_bf16"


def has_fast_bf16() -> bool:
    target = targets.get_target()
    if target.platform == "cpu":
        return BF16_FLAG in get_cpu_flags()
    return target.platform == "tpu" or target.compute_capability >= targets.AMPERE


def get_compute_dtype(precision: str) -> DTypeLike:
    """The type of activations and matmuls. Parameters are always fp32."""
    bf16 = precision == "bf16" or (precision == "auto" and has_fast_bf16())
    return jnp.bfloat16 if bf16 else jnp.float32
