"""Arrays with a row per example that stay on the devices, sharded along their first axis."""

import functools
from collections.abc import Callable
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ieam_jax import hosts
from ieam_jax.data import loader
from ieam_jax.runtime import devices
from ieam_jax.utils import console


def get_table_shape(
    row_count: int, row: jax.ShapeDtypeStruct, chunk_size: int
) -> jax.ShapeDtypeStruct:
    """The shape of `build_table`'s result, which is padded to whole chunks on every device."""
    padded_count = row_count + -row_count % (chunk_size * devices.get_device_count())
    return jax.ShapeDtypeStruct(
        (padded_count, *row.shape), row.dtype, sharding=devices.get_batch_sharding()
    )


def build_table(
    table: jax.ShapeDtypeStruct,
    chunk_size: int,
    load_fn: Callable[[np.ndarray], Any],
    compute_fn: Callable[[Any], Array],
) -> Array:
    """Fills a table in place, so that neither a host nor a device holds a second copy.

    Args:
        table: the result of `get_table_shape`.
        chunk_size: the rows that a device gets at once.
        load_fn: maps row indices, those of the padding included, to host arrays.
        compute_fn: maps those arrays, sharded over this host's devices, to the rows.
    """
    local_devices, sharding = (
        devices.get_devices(local=True),
        devices.get_batch_sharding(local=True),
    )
    indices = hosts.get_process_shard(np.arange(table.shape[0])).reshape(
        len(local_devices), -1, chunk_size
    )
    chunks = grain.MapDataset.range(indices.shape[1]).map(
        lambda index: jax.device_put(load_fn(indices[:, index].ravel()), sharding)
    )
    shard_shape = indices[0].size, *table.shape[1:]
    shards = {x: jnp.zeros(shard_shape, table.dtype, device=x) for x in local_devices}
    with (
        loader.prefetch(chunks) as inputs,
        console.create_progress_bar(
            "load", total=indices.size, unit=" rows", leave=False, delay=2
        ) as bar,
    ):
        for index, chunk in enumerate(inputs):
            rows = compute_fn(chunk)
            jax.block_until_ready(list(shards.values()))  # The host leads by at most one chunk.
            for part in rows.addressable_shards:
                shards[part.device] = _write(shards[part.device], part.data, index * chunk_size)
            bar.update(len(rows))
    return jax.make_array_from_single_device_arrays(
        table.shape, table.sharding, list(shards.values())
    )


def take_rows(tables: Any, indices: Array) -> Any:
    """The rows at this device's `indices`, each from the device that holds it."""
    return gather_rows(tables, lax.all_gather(indices, devices.AXIS, tiled=True))


def gather_rows(tables: Any, indices: Array) -> Any:
    """This device's shard of the rows at `indices`, which are the same on all devices."""
    owners, offsets = jnp.divmod(indices, len(jax.tree.leaves(tables)[0]))

    def gather(table: Array) -> Array:
        is_owned = jnp.expand_dims(owners == lax.axis_index(devices.AXIS), range(1, table.ndim))
        return lax.psum_scatter(is_owned * table[offsets], devices.AXIS, tiled=True)

    return jax.tree.map(gather, tables)


@functools.partial(jax.jit, donate_argnums=0)
def _write(shard: Array, rows: Array, start: int) -> Array:
    return lax.dynamic_update_slice_in_dim(shard, rows, start, axis=0)
