"""One image at a time, so that the intermediates stay in a CPU's cache."""

import functools
import itertools
from collections.abc import Sequence

import einops
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.kernels import batching, epilogue
from ieam_jax.kernels.local_attention import cpu_loops, formulas


def apply(
    images: Array,
    kernels: Sequence[Array],
    positions: Sequence[Array],
    pool_signs: Array | None,
    *,
    heads: int | None,
    precision: lax.Precision | None,
) -> epilogue.Outputs:
    size, (rows, columns) = len(positions[0]), positions

    def project(image: Array, channels: slice) -> list[Array]:
        """Queries for the image, and keys, values and priorities for the padded image."""
        padded = jnp.pad(image, [*[(size // 2, size // 2)] * 2, (0, 0)])
        return [
            formulas.project(padded if index else image, kernel[:, channels], precision)
            for index, kernel in enumerate(kernels)
        ]

    def attend_by_channel(image: Array) -> list[epilogue.Outputs]:
        """Channels are independent, and each half has positions along one axis only."""
        by_row = tuple(tuple((row, column) for column in range(size)) for row in range(size))
        by_column, middle, halves = tuple(zip(*by_row, strict=True)), rows.shape[1], []
        for channels, lines, embeddings in (
            (slice(middle), by_row, rows),
            (slice(middle, None), by_column, columns),
        ):
            query, key, value, *priority = project(image, channels)
            inputs = query, formulas.combine_keys(key, *priority), value, embeddings
            y = cpu_loops.attend(formulas.compute_channel_logits, lines, *inputs)
            halves.append(epilogue.apply(y, None if pool_signs is None else pool_signs[channels]))
        return halves

    def attend_by_head(image: Array) -> list[epilogue.Outputs]:
        split = functools.partial(einops.rearrange, pattern="... (h d) -> ... h d", h=heads)
        offsets = list(itertools.product(range(size), repeat=2))
        row, column = jnp.array(offsets).T
        embeddings = jnp.concatenate([split(rows)[row], split(columns)[column]], axis=-1)
        query, key, value = map(split, project(image, slice(None)))
        lines = tuple((offset,) for offset in offsets)
        y = cpu_loops.attend(formulas.compute_head_logits, lines, query, [key], value, embeddings)
        return [epilogue.apply(einops.rearrange(y, "... h d -> ... (h d)"), pool_signs)]

    parts = batching.map_sequentially(attend_by_head if heads else attend_by_channel, images)
    y, moments = (jnp.concatenate(pieces, axis=-1) for pieces in zip(*parts, strict=True))
    return y, moments.mean(axis=0)
