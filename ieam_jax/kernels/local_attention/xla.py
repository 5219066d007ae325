"""Shifted slices of the whole batch, which XLA fuses into a few kernels on any accelerator.

The forward pass keeps the output and the log of the softmax's divisor. The backward pass
recomputes the weights twice: for the queries and positions, and for the keys and values.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.kernels import epilogue
from ieam_jax.kernels.local_attention import formulas


def apply(
    images: Array,
    kernels: Sequence[Array],
    positions: Sequence[Array],
    pool_signs: Array | None,
    *,
    heads: int | None,
    precision: lax.Precision | None,
) -> epilogue.Outputs:
    projections = formulas.project(images, jnp.concatenate(kernels, axis=1), precision)
    table, is_row = formulas.interleave_positions(positions, heads)
    return epilogue.apply(_attend(heads, tuple(is_row), projections, table), pool_signs)


class _Operands:
    """The projections' parts, with the channels split by head if there are heads."""

    def __init__(
        self, heads: int | None, is_row: tuple[bool, ...], projections: Array, table: Array
    ) -> None:
        self.heads, self.size = heads, len(table)
        self.similarity = formulas.compute_head_logits if heads else formulas.compute_channel_logits
        self.parts = [
            self.split(x) for x in jnp.split(projections, projections.shape[-1] // len(is_row), -1)
        ]
        self.query, self.is_row, self.table = (
            self.parts[0],
            *map(self.split, (jnp.array(is_row), table)),
        )
        self.offsets = list(itertools.product(range(self.size), repeat=2))

    def split(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.heads, -1) if self.heads else x

    def shift(self, x: Array, offset: tuple[int, ...], direction: int = 1) -> Array:
        """At each pixel, its neighbor at `offset`. Direction -1 gives the inverse relation."""
        shifts = [direction * (index - self.size // 2) for index in offset]
        config = [(0, 0, 0), *((-n, n, 0) for n in shifts), *[(0, 0, 0)] * (x.ndim - 3)]
        return lax.pad(x, jnp.zeros((), x.dtype), config)

    def get_keys_and_value(self, offset: tuple[int, ...], *, shift: bool) -> tuple[list, Array]:
        key, value, *priority = (self.shift(x, offset) if shift else x for x in self.parts[1:])
        key, *others = formulas.combine_keys(key, *priority)
        position = jnp.where(self.is_row, self.table[offset[0]], self.table[offset[1]])
        return [key + position, *others], value


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(heads: int | None, is_row: tuple[bool, ...], projections: Array, table: Array) -> Array:
    return _forward(heads, is_row, projections, table)[0]


def _forward(
    heads: int | None, is_row: tuple[bool, ...], projections: Array, table: Array
) -> tuple[Array, tuple]:
    operands = _Operands(heads, is_row, projections, table)
    neighbors = [operands.get_keys_and_value(offset, shift=True) for offset in operands.offsets]
    logits = [operands.similarity(operands.query, *keys) for keys, _ in neighbors]
    y, _, total, peak = formulas.compute_softmax(logits, [value for _, value in neighbors])
    y, log_total = lax.optimization_barrier((y, peak + jnp.log(total)))
    return y.reshape(*y.shape[:3], -1), (projections, table, y, log_total)


def _backward(
    heads: int | None, is_row: tuple[bool, ...], residuals: tuple, dy: Array
) -> tuple[Array, Array]:
    """Barriers keep XLA from storing one pass's weights for reuse in another."""

    def unpack(inputs: tuple) -> tuple[_Operands, tuple, Callable[..., tuple[Array, ...]]]:
        (projections, table, y, log_total), dy = inputs
        operands = _Operands(heads, is_row, projections, table)
        compute = functools.partial(formulas.compute_neighbor_gradients, operands.similarity)
        return operands, (operands.query, y, log_total, operands.split(dy)), compute

    inputs = lax.optimization_barrier((residuals, dy))
    dquery, dtable = _compute_query_gradients(*unpack(inputs))
    inputs, dquery, dtable = lax.optimization_barrier((inputs, dquery, dtable))
    parts = [dquery, *_compute_neighbor_gradients(*unpack(inputs))]
    dprojections = jnp.concatenate([x.reshape(dy.shape) for x in parts], axis=-1)
    return dprojections, dtable.reshape(len(dtable), -1)


def _compute_query_gradients(
    operands: _Operands, query_state: tuple, compute: Callable[..., tuple[Array, ...]]
) -> tuple[Array, Array]:
    """Of the queries and of the positions."""
    terms = {
        offset: compute(query_state, *operands.get_keys_and_value(offset, shift=True))
        for offset in operands.offsets
    }

    def sum_line(line: int) -> Array:
        by_row, by_column = (
            sum(x[1] for offset, x in terms.items() if offset[axis] == line) for axis in range(2)
        )
        return jnp.where(operands.is_row, by_row, by_column)

    # A softmax is invariant to a common shift, so the lines' gradients sum to zero.
    sums = [sum_line(line).sum(axis=(0, 1, 2)) for line in range(1, operands.size)]
    dtable = jnp.stack([-sum(sums, jnp.zeros(operands.table.shape[1:])), *sums])
    return functools.reduce(jnp.add, [x[0] for x in terms.values()]), dtable


def _compute_neighbor_gradients(
    operands: _Operands, query_state: tuple, compute: Callable[..., tuple[Array, ...]]
) -> list[Array]:
    """Of the keys, the values and any priorities, gathered from the queries around each."""
    terms = []
    for offset in operands.offsets:
        # Outside the image the state is zero, so the weight is finite and the gradient zero.
        shifted = [operands.shift(x, offset, -1) for x in query_state]
        terms.append(compute(shifted, *operands.get_keys_and_value(offset, shift=False))[1:])
    *dkeys, dvalue = (functools.reduce(jnp.add, x) for x in zip(*terms, strict=True))
    key, _, *priority = operands.parts[1:]
    dkey, *dpriority = jax.vjp(formulas.combine_keys, key, *priority)[1](dkeys)
    return [dkey, dvalue, *dpriority]


_attend.defvjp(_forward, _backward)
