"""The Pallas programs of local attention.

A program takes a few rows of its tile at once, and slides along them with the projections of the
current window in registers. Vectors are fp32, shaped (images of a group, features).
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ieam_jax.kernels.local_attention import formulas, pallas_tiles
from ieam_jax.kernels.local_attention.pallas_tiles import Operand, View
from ieam_jax.kernels.pooling.indices import find_maximum

# For each row of one column, a pixel's query, key, value and any priority, or their gradients.
Column = dict[int, list[Array]]

_LOG2_E = math.log2(math.e)


@dataclasses.dataclass(frozen=True)
class Layer:
    """`is_projecting` says whether the source holds pixels, or their `part_count` projections."""

    platform: str
    kernel_size: int
    part_count: int
    is_pooled: bool
    is_projecting: bool

    @property
    def margin(self) -> int:
        return self.kernel_size // 2

    @property
    def offsets(self) -> list[tuple[int, int]]:
        return list(itertools.product(range(self.kernel_size), range(self.kernel_size)))


def pack_constants(layer: Layer, table: Array, factors: Array, weights: Array | None) -> Array:
    """The vectors that `_Window` unpacks. `weights` has a row per input channel and part."""
    vector = pallas_tiles.get_group_size(layer.platform), table.shape[1]
    image_index, feature_index = np.indices(vector, np.float32)
    flags = np.stack([image_index, feature_index < vector[1] // 2]).astype(np.float32)
    rows = jnp.concatenate([factors[None], table, *([] if weights is None else [weights])])
    return jnp.concatenate([flags, jnp.broadcast_to(rows[:, None], (len(rows), *vector))])


def _add(terms: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


class _Window:
    """Loads columns of projections, and attends within a window of such columns."""

    def __init__(
        self, layer: Layer, constants: list[Array], source: View, first_row: Array
    ) -> None:
        self.layer, self.source, self.first_row = layer, source, first_row
        image_index, is_row, self.factors, *rows = constants
        self.is_first_image, self.is_row = image_index == 0, is_row == 1
        table, self.weights = rows[: layer.kernel_size], rows[layer.kernel_size :]
        self.positions = [jnp.where(self.is_row, table[y], table[x]) for y, x in layer.offsets]
        self.zeros = 0 * image_index

    def load_pixel(self, row: int, column: Array) -> list[Array]:
        """A vector for each input channel, which is constant along the features."""
        pixel, channels = (self.first_row + row, column), len(self.weights) // self.layer.part_count
        pairs = (self.source.load_scalars(*pixel, channel) for channel in range(channels))
        vectors = (jnp.where(self.is_first_image, first, second) for first, second in pairs)
        return [jnp.where(self.source.contains(*pixel), vector, 0.0) for vector in vectors]

    def load_column(self, rows: range, column: Array) -> Column:
        count, features = self.layer.part_count, self.zeros.shape[1]

        def load_parts(row: int) -> list[Array]:
            if self.layer.is_projecting:
                pixel = self.load_pixel(row, column)
                return [
                    _add(list(map(jnp.multiply, pixel, self.weights[n::count])))
                    for n in range(count)
                ]
            channels = (slice(n * features, (n + 1) * features) for n in range(count))
            return [self.source.load(self.first_row + row, column, x) for x in channels]

        return {row: load_parts(row) for row in rows}

    def compute_logit(
        self, query: Array, key: Array, position: Array, *priority: Array, scale: float = 1
    ) -> Array:
        key, *others = formulas.combine_keys(key, *priority)
        return formulas.compute_channel_logits(query, key + position, *others, scale=scale)

    def attend(self, columns: Sequence[Column], row: int) -> tuple[Array, list[Array], Array]:
        """The output at `row` of the middle column, the unnormalized weights, and their sum."""
        margin = self.layer.margin
        query, logits, values = columns[margin][row][0], [], []
        for (y, x), position in zip(self.layer.offsets, self.positions, strict=True):
            _, key, value, *priority = columns[x][row + y - margin]
            # In base 2, a weight takes one fused multiply-add and one special function.
            logits.append(self.compute_logit(query, key, position, *priority, scale=_LOG2_E))
            values.append(value)
        return formulas.compute_softmax(logits, values, jnp.exp2)[:3]


def run_forward(layer: Layer, source: Array, constants: Array) -> tuple[Array, Array | None, Array]:
    """The output, the pooling indices if any, and the sums of the output and of its square."""
    (height, width, batch, _), margin, stride = source.shape, layer.margin, 1 + layer.is_pooled
    shape = height // stride, width // stride, batch, constants.shape[-1]
    inputs = [Operand(source, halo=margin)]
    outputs = [Operand(jax.ShapeDtypeStruct(shape, jnp.float32), stride) for _ in range(stride)]
    tile = pallas_tiles.choose_tile(
        layer.platform, [*inputs, *outputs], lambda rows, columns: (rows + 0.5) * (columns + 2)
    )

    def program(corner: tuple, constants: list[Array], source: View, *outputs: View) -> list[Array]:
        window = _Window(layer, constants, source, corner[0])
        load = functools.partial(window.load_column, range(-margin, tile[0] + margin))

        def step(index: Array, carry: tuple) -> tuple:
            (columns, sums), left = carry, corner[1] + stride * index
            columns = [*columns, *(load(left + margin + x) for x in range(stride))]
            for top in range(0, tile[0], stride):
                elements = []
                for row, x in itertools.product(range(top, top + stride), range(stride)):
                    y = window.attend(columns[x:], row)[0]
                    if height % tile[0] or width % tile[1]:
                        y = jnp.where(source.contains(corner[0] + row, left + x), y, 0.0)
                    elements.append(y)
                    sums = [sums[0] + y, sums[1] + y * y]
                if layer.is_pooled:
                    maximum, argmax = find_maximum([window.factors * y for y in elements])
                    elements = [window.factors * maximum, argmax]
                for output, element in zip(outputs, elements, strict=True):
                    output.store(lax.div(corner[0] + top, stride), lax.div(left, stride), [element])
            return columns[stride:], sums

        columns = [load(corner[1] + x) for x in range(-margin, margin)]
        return lax.fori_loop(0, tile[1] // stride, step, (columns, [window.zeros] * 2))[1]

    name = f"sasa_forward_{height}x{width}"
    y, *indices, sums = pallas_tiles.launch(
        program, name, layer.platform, tile, [constants], inputs, outputs, 2
    )
    return y, indices[0] if indices else None, sums


def run_backward(
    constants: Array, indices: Array | None, dy: Array, dsums: Array, layer: Layer, source: Array
) -> tuple[Array, Array]:
    """The gradient of the weights if the layer projects, else of `source`; and the positions'.

    Each query scatters gradients to its window. Weights' gradients are linear in those, so a tile
    adds its own queries' to them. Stored gradients must be complete, so a tile then also recomputes
    the queries in its halo.
    """
    margin, count, stride = layer.margin, layer.part_count, 1 + layer.is_pooled
    halo = 0 if layer.is_projecting else margin
    inputs = [Operand(source, halo=2 * margin)]
    inputs += [Operand(x, stride, margin) for x in (dy, indices) if x is not None]
    outputs = (
        [] if layer.is_projecting else [Operand(jax.ShapeDtypeStruct(source.shape, jnp.float32))]
    )
    weight_count = source.shape[-1] * count * layer.is_projecting
    tile = pallas_tiles.choose_tile(
        layer.platform,
        [*inputs, *outputs],
        lambda rows, columns: (rows + 0.5 + halo) * (columns + 2 * margin + 1),
    )
    query_rows = range(-halo, tile[0] + halo)
    gradient_rows = range(halo - margin, tile[0] + margin - halo)

    def program(corner: tuple, constants: list[Array], source: View, *views: View) -> list[Array]:
        dsum, dsquares, *constants = constants
        window = _Window(layer, constants, source, corner[0])
        rows = range(query_rows.start - margin, query_rows.stop + margin)
        no_gradients = {row: [window.zeros] * count for row in gradient_rows}

        def is_in_tile(column: Array) -> Array:
            return (column >= corner[1]) & (column < corner[1] + tile[1])

        def compute_cotangent(y: Array, row: int, column: Array) -> Array:
            pixel = corner[0] + row, column
            pooled = pixel[0] >> (stride - 1), pixel[1] >> (stride - 1)
            dy = views[0].load(*pooled)
            if layer.is_pooled:
                index = (row % 2 * 2 + (column & 1)).astype(jnp.float32)
                dy = jnp.where(views[1].load(*pooled) == index, dy, 0.0)
            is_active = source.contains(*pixel) & (halo > 0 or is_in_tile(column))
            return jnp.where(is_active, dy + dsum + (2 * dsquares) * y, 0.0)

        def scatter(
            columns: list, gradients: list, dpositions: list, row: int, column: Array
        ) -> None:
            """Adds the gradients that the query at `row` of the middle column causes."""
            y, weights, total = window.attend(columns, row)
            query, scaled = columns[margin][row][0], compute_cotangent(y, row, column) / total
            is_own_row = 0 <= row < tile[0]
            for n, (down, x) in enumerate(layer.offsets):
                if (neighbor := row + down - margin) not in gradient_rows and not is_own_row:
                    continue
                _, key, value, *priority = columns[x][neighbor]
                dvalue = weights[n] * scaled
                pull_back = jax.vjp(
                    window.compute_logit, query, key, window.positions[n], *priority
                )[1]
                dquery, dkey, dposition, *dpriority = pull_back(dvalue * (value - y))
                if is_own_row:
                    gradients[margin][row][0] += dquery
                    dpositions[n] += (
                        jnp.where(is_in_tile(column), dposition, 0.0) if halo else dposition
                    )
                if neighbor in gradient_rows:
                    for part, term in enumerate([dkey, dvalue, *dpriority], 1):
                        gradients[x][neighbor][part] += term

        def step(index: Array, carry: tuple) -> tuple:
            (columns, gradients, dpositions, dweights), column = carry, corner[1] - halo + index
            columns = [*columns, window.load_column(rows, column + margin)]
            gradients = jax.tree.map(lambda x: x, [*gradients, no_gradients])  # A copy to update.
            for row in query_rows:
                scatter(columns, gradients, dpositions, row, column)
            # No later query reaches the window's first column.
            for row, parts in gradients[0].items():
                if layer.is_projecting:
                    terms = itertools.product(window.load_pixel(row, column - margin), parts)
                    dweights = [
                        total + x * part for total, (x, part) in zip(dweights, terms, strict=True)
                    ]
                else:
                    views[-1].store(
                        corner[0] + row, column - margin, parts, is_in_tile(column - margin)
                    )
            return columns[1:], gradients[1:], dpositions, dweights

        columns = [window.load_column(rows, corner[1] - halo + x) for x in range(-margin, margin)]
        sums = [window.zeros] * len(layer.offsets), [window.zeros] * weight_count
        carry = columns, [no_gradients] * len(columns), *sums
        *_, dpositions, dweights = lax.fori_loop(0, tile[1] + 2 * margin, step, carry)
        size = layer.kernel_size
        by_row = [_add(dpositions[n * size : (n + 1) * size]) for n in range(size)]
        by_column = [_add(dpositions[n::size]) for n in range(size)]
        return [
            jnp.where(window.is_row, x, y) for x, y in zip(by_row, by_column, strict=True)
        ] + dweights

    name = "sasa_backward_{}x{}".format(*source.shape)
    vectors = [jnp.broadcast_to(dsums[:, None], (2, *constants.shape[1:])), constants]
    *dsource, sums = pallas_tiles.launch(
        program,
        name,
        layer.platform,
        tile,
        vectors,
        inputs,
        outputs,
        layer.kernel_size + weight_count,
    )
    dtable, dweights = jnp.split(sums, [layer.kernel_size])
    return dweights if layer.is_projecting else dsource[0], dtable
