"""One Pallas kernel for each pass, with the pooling and the batch-norm sums inside.

With few input channels, as in a first layer, the kernels also project in registers, and only the
pooled output reaches memory. Otherwise a library matmul is faster than they would be.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.kernels import epilogue, mosaic
from ieam_jax.kernels.local_attention import formulas, pallas_programs, pallas_tiles
from ieam_jax.kernels.pooling import reference as pooling
from ieam_jax.runtime import targets

_FEATURE_MULTIPLE = 64
_MAX_FUSED_CHANNELS = 4


def is_supported(
    target: targets.Target, images: Array, kernels: Sequence[Array], *_: object, **options: object
) -> bool:
    has_backend = target.platform == "tpu" or mosaic.is_available(target)
    return has_backend and not options["heads"] and kernels[0].shape[1] % _FEATURE_MULTIPLE == 0


def is_practical(
    images: Array, kernels: Sequence[Array], positions: Sequence[Array], *_: object
) -> bool:
    """Larger windows spill out of the registers, and their programs take minutes to compile."""
    return len(positions[0]) <= 5 and kernels[0].shape[1] <= 2 * _FEATURE_MULTIPLE


def apply(
    images: Array,
    kernels: Sequence[Array],
    positions: Sequence[Array],
    pool_signs: Array | None,
    *,
    heads: None,
    precision: lax.Precision | None,
) -> epilogue.Outputs:
    platform, (batch, height, width, channels) = mosaic.get_platform(), images.shape
    layer = pallas_programs.Layer(
        platform=platform,
        kernel_size=len(positions[0]),
        part_count=len(kernels),
        is_pooled=pool_signs is not None,
        # A TPU has no cheap way to broadcast each image's pixel over its own sublane.
        is_projecting=channels <= _MAX_FUSED_CHANNELS and platform != "tpu",
    )
    # Images of zeros fill the last group. Their outputs and gradients are zero.
    padding = -batch % pallas_tiles.get_group_size(platform)
    pixels = jnp.pad(images, [(0, padding), (0, 0), (0, 0), (0, 0)]).transpose(1, 2, 0, 3)
    table, _ = formulas.interleave_positions(positions, None)
    factors = jnp.broadcast_to(pooling.get_factors(table, pool_signs), table.shape[1:])
    y, sums = _attend(layer, precision, pixels, jnp.concatenate(kernels, axis=1), table, factors)
    return y.transpose(2, 0, 1, 3)[:batch], sums / (batch * height * width)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    layer: pallas_programs.Layer, precision: lax.Precision | None, *inputs: Array
) -> tuple[Array, Array]:
    return _forward(layer, precision, *inputs)[0]


def _forward(
    layer: pallas_programs.Layer, precision: lax.Precision | None, *inputs: Array
) -> tuple[tuple[Array, Array], tuple]:
    pixels, kernels, table, factors = inputs
    if layer.is_projecting:
        # The weights are rounded as a matmul would round them.
        weights = kernels.astype(pixels.dtype).astype(jnp.float32).reshape(-1, table.shape[1])
        source = pixels.astype(jnp.float32)
    else:
        source, weights = formulas.project(pixels, kernels, precision), None
    constants = pallas_programs.pack_constants(layer, table, factors, weights)
    y, indices, sums = pallas_programs.run_forward(layer, source, constants)
    return (y, sums), (pixels, kernels, source, constants, indices)


def _backward(
    layer: pallas_programs.Layer,
    precision: lax.Precision | None,
    residuals: tuple,
    cotangents: tuple,
) -> tuple[Array | None, ...]:
    pixels, kernels, source, constants, indices = residuals
    projections, pull_back = jax.vjp(
        functools.partial(formulas.project, precision=precision), pixels, kernels
    )
    dy, dsums = cotangents
    run = functools.partial(pallas_programs.run_backward, constants, indices, dy, dsums)
    if not layer.is_projecting:
        dprojections, dtable = run(layer, source)
        return *pull_back(dprojections), dtable, None
    dkernels, dtable = run(layer, source)
    # Training needs no gradient for its images, and this second kernel is then eliminated.
    dprojections, _ = run(dataclasses.replace(layer, is_projecting=False), projections)
    return pull_back(dprojections)[0], dkernels.reshape(kernels.shape), dtable, None


_attend.defvjp(_forward, _backward)
