"""The device that code is compiled for, which need not be attached to this machine."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax

AMPERE, ADA, HOPPER = (8, 0), (8, 9), (9, 0)


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu".
        kind: the device's model name, or "" for any device of the platform.
        compute_capability: that of an NVIDIA GPU, and (0, 0) otherwise.
        is_attached: whether code can run on it here, and can therefore be timed.
        is_training: whether the code takes gradients, on all hosts together.
    """

    platform: str
    kind: str = ""
    compute_capability: tuple[int, ...] = (0, 0)
    is_attached: bool = False
    is_training: bool = False

    def detach(self) -> "Target":
        return dataclasses.replace(self, is_attached=False)


@dataclasses.dataclass(frozen=True)
class _CrossCompilation:
    devices: Sequence[Any]
    memory_bytes: int


_cross_compilation: _CrossCompilation | None = None
# JAX's caches of traced functions are keyed by this context.
_traced_target = jax.make_user_context(None)


def trace_for(target: Target) -> contextlib.AbstractContextManager:
    """Declares that the code traced inside will be compiled for `target` alone."""
    return _traced_target(target)


def get_traced_target() -> Target | None:
    return _traced_target.value


@contextlib.contextmanager
def cross_compile(devices: Sequence[Any], memory_bytes: int) -> Iterator[None]:
    """Makes the package build its steps for compile-only `devices`, each with `memory_bytes`."""
    global _cross_compilation
    previous, _cross_compilation = _cross_compilation, _CrossCompilation(devices, memory_bytes)
    try:
        yield
    finally:
        _cross_compilation = previous


def get_devices(*, local: bool = False) -> Sequence[Any]:
    if _cross_compilation:
        return _cross_compilation.devices
    return jax.local_devices() if local else jax.devices()


def get_target() -> Target:
    device, is_attached = get_devices(local=True)[0], _cross_compilation is None
    if device.platform != "gpu":
        return Target(device.platform, device.device_kind, is_attached=is_attached)
    major, _, minor = str(device.compute_capability).partition(".")
    if not major.isdigit():  # AMD reports an architecture name.
        return Target("rocm", device.device_kind, is_attached=is_attached)
    return Target("cuda", device.device_kind, (int(major), int(minor or 0)), is_attached)


def is_cpu() -> bool:
    return get_target().platform == "cpu"


def get_memory_bytes() -> int:
    """The memory that JAX may use on one accelerator, and 0 for a CPU."""
    if _cross_compilation:
        return _cross_compilation.memory_bytes
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
