"""Compiling a per-device function for all devices, under `pmap` or `shard_map`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ieam_jax import hosts
from ieam_jax.runtime import devices, targets
from ieam_jax.runtime.cpu import get_cpu_flags
from ieam_jax.runtime.devices import AXIS, REPLICATED
from ieam_jax.runtime.precision import has_fast_bf16


def compile_data_parallel(
    function: Callable[[Any, Any], Any],
    strategy: str,
    *,
    state: Any = None,
    short_lived: bool = False,
) -> Any:
    """Compiles `function(shared, batch)` to run on every device, each on its part of the batch.

    Without `state`, it is local, and its result has one row per example.

    Args:
        function: may use collectives over `AXIS`.
        strategy: "pmap", or anything else for `shard_map`.
        state: how `shared` lies on the devices of all hosts. The function then consumes it, and
            returns its successor and values that all devices agree on.
        short_lived: whether it runs for so short a time that a CPU should spend less on compiling.
    """
    local, rows = state is None, PartitionSpec(AXIS)
    target = dataclasses.replace(targets.get_target(), is_training=not local)

    def per_device(shared: Any, batch: Any) -> Any:
        with targets.trace_for(target):
            return function(shared, batch)

    inputs, result = ((REPLICATED, rows), rows) if local else ((state, rows), (state, REPLICATED))
    if strategy == "pmap" and not hosts.is_multihost():  # Across hosts, jit cannot hold a pmap.
        mapped = _apply_pmap(per_device, gather=local)
    else:
        # Without check_vma, gradients stay local as under pmap. With it, JAX would sum
        # them over devices in every micro-batch, and the step's own mean would be too large.
        mesh = devices.get_shardings(local=local).mesh
        mapped = jax.shard_map(
            per_device, mesh=mesh, in_specs=inputs, out_specs=result, check_vma=False
        )
    return jax.jit(
        mapped,
        in_shardings=devices.get_shardings(inputs, local=local),
        out_shardings=devices.get_shardings(result, local=local),
        donate_argnums=() if local else (0,),
        compiler_options=_get_cpu_options(short_lived) if targets.is_cpu() else None,
    )


def _get_cpu_options(short_lived: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if short_lived:
        options["xla_backend_optimization_level"] = 1
    if "avx512f" in get_cpu_flags() and not has_fast_bf16():
        # There Eigen's fp32 matmuls beat YNNPACK's, most of all for the kernels' gradients.
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    return options


def _apply_pmap(function: Callable[[Any, Any], Any], gather: bool) -> Callable[[Any, Any], Any]:
    device_count, out_axes = devices.get_device_count(), 0 if gather else None
    pmapped = jax.pmap(
        function, AXIS, in_axes=(None, 0), out_axes=out_axes, devices=devices.get_devices()
    )

    def run(shared: Any, batch: Any) -> Any:
        result = pmapped(
            shared, jax.tree.map(lambda x: x.reshape(device_count, -1, *x.shape[1:]), batch)
        )
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), result) if gather else result

    return run
