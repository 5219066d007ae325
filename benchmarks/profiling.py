"""The time of each kernel in a JAX step, from the profiler."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax


def profile_kernels(run: Callable[[], object], step_count: float) -> list[dict[str, Any]]:
    """Each kernel's seconds and launches per step, slowest first. `run` must synchronize."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(directory).rglob("*.xplane.pb"))))
    return summarize_profile(data, step_count)


def summarize_profile(data: Any, step_count: float) -> list[dict[str, Any]]:
    kernels: dict[str, dict[str, Any]] = {}
    for event in _list_kernel_events(data):
        if event.name not in kernels:
            source = str(dict(event.stats).get("name", ""))
            kernels[event.name] = {"name": event.name, "source": source, "seconds": 0, "count": 0}
        kernels[event.name]["seconds"] += event.duration_ns / 1e9 / step_count
        kernels[event.name]["count"] += 1 / step_count
    return sorted(kernels.values(), key=lambda kernel: -kernel["seconds"])


def _list_kernel_events(data: Any) -> Iterator[Any]:
    """A GPU's streams, whose events its other lines repeat, or else the CPU's HLO operations."""
    planes = list(data.planes)
    gpu_planes = [plane for plane in planes if plane.name.startswith("/device:GPU")]
    for plane in gpu_planes or planes:
        for line in plane.lines:
            if not gpu_planes:
                yield from (event for event in line.events if "hlo_op" in dict(event.stats))
            elif "Stream" in line.name:
                yield from line.events
