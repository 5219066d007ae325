"""cuDNN's fused attention."""

import functools
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

from ieam_jax.runtime import targets


def is_supported(target: targets.Target, query: Array, *_: Array, precision: object) -> bool:
    depth = query.shape[-1]
    is_supported_input = query.dtype == jnp.bfloat16 and depth % 8 == 0 and depth <= 128
    return is_supported_input and target.compute_capability >= targets.AMPERE


def call_cudnn(query: Array, key: Array, value: Array, **options: Any) -> Array:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn", **options)


def apply(query: Array, key: Array, value: Array, *, precision: object) -> Array:
    return _attend(query, key, value)


@jax.custom_vjp
def _attend(query: Array, key: Array, value: Array) -> Array:
    return call_cudnn(query, key, value)


def _forward(*inputs: Array) -> tuple[Array, Any]:
    # cuDNN needs even lengths only for a bias's gradient. JAX takes its own placeholder for a bias,
    # and would refuse 197 tokens. If cuDNN fails after all, autotuning selects `cudnn_padded`.
    from jax._src.cudnn import fused_attention_stablehlo as binding

    check = functools.partial(_check_without_bias, binding.check_is_flash_attention)
    with mock.patch.object(binding, "check_is_flash_attention", check):
        return jax.vjp(call_cudnn, *inputs)


def _check_without_bias(check: Any, *arguments: Any, **options: Any) -> None:
    query, key, value, layout, version, _, *others = arguments
    check(query, key, value, layout, version, False, *others, **options)


_attend.defvjp(_forward, lambda pull_back, dy: pull_back(dy))
