"""The devices in use, and how arrays are sharded over them.

Training spans all hosts. Everything else is `local`: it runs on one host's devices.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ieam_jax.errors import UserError
from ieam_jax.runtime import targets

AXIS = "devices"
REPLICATED = PartitionSpec()

_max_device_count: int | None = None


@contextlib.contextmanager
def limit_devices(device_count: int) -> Iterator[None]:
    """Leaves all but the first `device_count` devices idle."""
    global _max_device_count
    _max_device_count = device_count
    try:
        yield
    finally:
        _max_device_count = None


def get_devices(*, local: bool = False) -> list[Any]:
    """Sorted by host, so that a host's devices get adjacent rows of a batch."""
    devices = targets.get_devices(local=local)
    return sorted(devices, key=lambda device: device.process_index)[:_max_device_count]


def get_device_count(*, local: bool = False) -> int:
    return len(get_devices(local=local))


def describe_devices() -> dict[str, Any]:
    device = jax.local_devices()[0]
    counts = {"count": jax.device_count(), "hosts": jax.process_count()}
    return {"platform": device.platform, "kind": device.device_kind, **counts}


def check_batch_size(name: str, size: int, multiple: int = 1, reason: str = "") -> None:
    """Refuses a `size` that would not give each device a multiple of `multiple` images."""
    divisor = get_device_count() * multiple
    if remainder := size % divisor:
        below = size - remainder
        raise UserError(
            f"{name} is {size}, and must be a multiple of {divisor}: "
            f"{reason and f'{reason}, and '}it is split over {get_device_count()} device(s). "
            f"Use {f'{below} or ' if below else ''}{below + divisor}."
        )


def get_shardings(specs: Any = REPLICATED, *, local: bool = False) -> Any:
    mesh = Mesh(np.array(get_devices(local=local)), (AXIS,))
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)


def get_batch_sharding(*, local: bool = False) -> NamedSharding:
    """Shards the first axis."""
    return get_shardings(PartitionSpec(AXIS), local=local)


def shard_batch(rows: Any) -> Any:
    """A batch on all devices, from this host's shard of its rows."""
    return jax.make_array_from_process_local_data(get_batch_sharding(), rows)
