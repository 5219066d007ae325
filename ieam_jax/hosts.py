"""One run on several machines, through `jax.distributed`.

All hosts run the same program and call these functions in the same order. With one host, each
of them does nothing special.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ieam_jax.errors import UserError, get_first_line

HEARTBEAT_TIMEOUT_SECONDS = 60  # A host that has been silent for this long ends the others.
_BARRIER_TIMEOUT_MS = 24 * 3600 * 1000  # The primary host may be downloading data.
_barrier_counter = itertools.count()


def join(coordinator: str = "auto", count: int | None = None, index: int | None = None) -> None:
    """Connects this process to the others. It must come before any other use of JAX.

    Args:
        coordinator: the primary host's ADDRESS:PORT, or "auto" on a TPU pod or under Slurm.
        count: the number of hosts.
        index: this host's index, from 0.
    """
    options: dict[str, Any] = {}
    if coordinator != "auto":
        address, _, port = coordinator.rpartition(":")
        if not (address and port.isdigit()):
            raise UserError(f"--coordinator takes auto or ADDRESS:PORT, not '{coordinator}'.")
        if count is None or index is None or not 0 <= index < count:
            raise UserError("An address needs --host-count N, and a --host-index from 0 to N - 1.")
        options = {"coordinator_address": coordinator, "cluster_detection_method": "deactivate"}
        if address in ("localhost", "127.0.0.1", "[::1]"):  # JAX would listen to all networks.
            options["coordinator_bind_address"] = coordinator
    # That service would swallow the SIGTERM on which the training loop saves.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            num_processes=count,
            process_id=index,
            heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS,
            **options,
        )
    except ValueError as error:
        raise UserError(
            f"Found no TPU pod or Slurm job ({get_first_line(error)}). Give --coordinator "
            "ADDRESS:PORT, --host-count and --host-index."
        ) from None


def is_multihost() -> bool:
    return jax.process_count() > 1


def is_primary() -> bool:
    return jax.process_index() == 0


def run_on_primary(action: Callable[[], object]) -> None:
    """Only the primary host acts, while no other reads."""
    _wait_at_barrier()
    if is_primary():
        action()
    _wait_at_barrier()


def run_primary_first[T](action: Callable[[], T]) -> T:
    """The primary host goes first, so that the others find in caches what it has made."""
    if not is_primary():
        _wait_at_barrier()
    result = action()
    if is_primary():
        _wait_at_barrier()
    return result


def reduce_any(*flags: bool) -> list[bool]:
    """For each flag, whether some host has raised it."""
    return all_gather(np.array([flags])).any(axis=0).tolist()


def broadcast_from_primary(values: dict[str, float]) -> dict[str, float]:
    """The primary host's values. Others' may differ in the last bit, and then decide otherwise."""
    halves = np.array([list(values.values())], np.float64).view(np.uint32)  # JAX has no float64.
    return dict(zip(values, all_gather(halves).view(np.float64)[0].tolist(), strict=True))


def get_process_shard(rows: np.ndarray) -> np.ndarray:
    """This host's shard of rows that divide evenly."""
    return np.split(rows, jax.process_count())[jax.process_index()]


def all_gather[T](tree: T) -> T:
    """Complete arrays on every host, from arrays that span the hosts or from each host's rows."""
    if not is_multihost():
        return tree
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(tree, tiled=True)


def _wait_at_barrier() -> None:
    if is_multihost():
        import orbax.checkpoint as ocp  # Unlike a collective, its barrier can wait for hours.

        barrier = ocp.multihost.get_barrier_sync_fn()
        barrier(key=f"ieam_jax_{next(_barrier_counter)}", timeout_ms=_BARRIER_TIMEOUT_MS)
