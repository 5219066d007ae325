"""Local attention within one image, in loops that XLA vectorizes on a CPU.

No array has an entry per pixel and neighbor. Each pass is one fused loop over pixels that
recomputes its weights, so memory does not grow with the neighborhood.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ieam_jax.kernels.local_attention import formulas
from ieam_jax.kernels.local_attention.formulas import Similarity

# Neighbors as (row, column) offsets in the window, grouped by the position vector that they share.
Lines = tuple[tuple[tuple[int, int], ...], ...]
# The keys and the value at each of some offsets, for all pixels.
Neighbors = list[tuple[list[Array], Array]]

_MAX_UNROLLED_LINES = 3

# 2**f for |f| <= 1/2, interpolated at Chebyshev points. The error is below fp32's rounding.
_EXP2 = np.polynomial.Chebyshev.interpolate(np.exp2, 6, (-0.5, 0.5))
_EXP2_TERMS = _EXP2.convert(kind=np.polynomial.Polynomial).coef.tolist()


def exp(x: Array) -> Array:
    """exp(x) for x up to about 0. It is a third faster than XLA's, which takes any x."""
    power = _maximum(-126.0, x * math.log2(math.e))
    integer = lax.round(power, lax.RoundingMethod.TO_NEAREST_EVEN)
    fraction = functools.reduce(lambda p, term: p * (power - integer) + term, _EXP2_TERMS[::-1])
    # Adding 2**23 leaves an integer in a float's lowest bits, from where it becomes an exponent.
    exponent = lax.bitcast_convert_type(integer + (2.0**23 + 127), jnp.int32) << 23
    return fraction * lax.bitcast_convert_type(exponent, jnp.float32)


def _maximum(a: Array | float, b: Array) -> Array:
    return lax.select(a > b, jnp.broadcast_to(a, b.shape), b)  # XLA's takes three instructions.


def _pack_complex(first: Array, second: Array) -> Array:
    """Two results as one array. XLA would otherwise store every term that they share."""
    return lax.optimization_barrier(lax.complex(first, second))


def _slice_window(x: Array, offset: Any, like: Array) -> Array:
    start = [offset[0], offset[1], *[0] * (x.ndim - 2)]
    return lax.dynamic_slice(x, start, like.shape, allow_negative_indices=False)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def attend(
    similarity: Similarity,
    lines: Lines,
    query: Float[Array, "height width *channels"],
    keys: Sequence[Float[Array, "padded_height padded_width *channels"]],
    value: Float[Array, "padded_height padded_width *channels"],
    positions: Float[Array, "lines *channels"],
) -> Float[Array, "height width *channels"]:
    """Σ softmax(similarity) · value over each pixel's neighbors. All arrays are fp32.

    A neighbor's position vector is added to the first of its keys.
    """
    return _forward(similarity, lines, query, keys, value, positions)[0]


def _slice_neighbors(inputs: tuple, offsets: Any, position: Array) -> Neighbors:
    query, keys, value, _ = inputs
    windows = ([_slice_window(x, offset, query) for x in (value, *keys)] for offset in offsets)
    return [([key + position, *others], values) for values, key, *others in windows]


def _fold_neighbors(
    add: Callable[[Array | None, Neighbors], Array], initial: Array, lines: Lines, inputs: tuple
) -> Array:
    """Folds `add` over the keys and the values in each pixel's window.

    A few lines are taken at once, with None for `initial`. More are scanned, and so share memory.
    """
    positions, slice_line = inputs[-1], functools.partial(_slice_neighbors, inputs)
    if len(lines) <= _MAX_UNROLLED_LINES:
        return add(None, [*itertools.chain(*map(slice_line, lines, positions))])
    return lax.scan(
        lambda total, line: (add(total, slice_line(*line)), None),
        initial,
        (np.array(lines), positions),
    )[0]


def _forward(similarity: Similarity, lines: Lines, *inputs: Any) -> tuple[Array, tuple]:
    query = inputs[0]

    def add(pair: Array | None, neighbors: Neighbors) -> Array:
        """The neighbors of earlier iterations count as one."""
        logits = [similarity(query, *keys) for keys, _ in neighbors]
        values = [value for _, value in neighbors]
        if pair is not None:
            logits, values = [*logits, pair.imag], [*values, pair.real]
        y, _, total, peak = formulas.compute_softmax(logits, values, exp, _maximum)
        return _pack_complex(y, peak + jnp.log(total))

    initial = jnp.full(query.shape, complex(0, -math.inf), jnp.complex64)
    pair = _fold_neighbors(add, initial, lines, inputs)
    return pair.real, (inputs, pair)


def _backward(similarity: Similarity, lines: Lines, residuals: tuple, dy: Array) -> tuple:
    # Barriers keep XLA from storing the forward pass's logits to reuse them here, and from fusing
    # reshapes into the loops, which would then not be vectorized.
    (inputs, pair), dy = lax.optimization_barrier((residuals, dy))
    query, keys, value, positions = inputs
    query_state = query, pair.real, pair.imag, dy
    compute_gradients = functools.partial(formulas.compute_neighbor_gradients, similarity, exp=exp)

    def add_to_query(total: Array | None, neighbors: Neighbors) -> Array:
        terms = [compute_gradients(query_state, *neighbor)[0] for neighbor in neighbors]
        return functools.reduce(jnp.add, terms if total is None else [total, *terms])

    dquery = _fold_neighbors(add_to_query, jnp.zeros_like(query), lines, inputs)
    dquery = lax.optimization_barrier(dquery)

    # Keys and values gather from the pixels that they are neighbors of, a line at a time.
    margin = len(value) - len(query)
    margins = [(margin, margin)] * 2 + [(0, 0)] * (query.ndim - 2)
    padded = lax.optimization_barrier([jnp.pad(x, margins) for x in query_state])

    def add_line(sums: Any, line: Any) -> tuple[Any, Array]:
        (pair, others), (offsets, position) = sums, line
        totals = [pair.real, *others, pair.imag]
        for offset in offsets:
            shifted = [_slice_window(x, offset, value) for x in padded]
            _, *terms = compute_gradients(shifted, [keys[0] + position, *keys[1:]], value)
            totals = [total + term for total, term in zip(totals, terms, strict=True)]
        pair = _pack_complex(totals[0], totals[-1])
        return (pair, totals[1:-1]), pair.real.sum(axis=(0, 1))

    (pair, others), running = lax.scan(
        add_line,
        (jnp.zeros(value.shape, jnp.complex64), [jnp.zeros_like(key) for key in keys[1:]]),
        (margin - np.array(lines), positions),
        unroll=len(lines) <= _MAX_UNROLLED_LINES,
    )
    # A position's gradient is what its line added to the first key's, over all pixels.
    return dquery, [pair.real, *others], pair.imag, jnp.diff(running, axis=0, prepend=0)


attend.defvjp(_forward, _backward)
