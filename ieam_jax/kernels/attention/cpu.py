"""The XLA implementation with barriers: a cast fused into a CPU matmul makes it run in fp32."""

import functools

from jax import lax

from ieam_jax.kernels.attention import xla

apply = functools.partial(xla.apply, materialize=lax.optimization_barrier)
