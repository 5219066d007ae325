"""What results record about the software and the hardware."""

import importlib.metadata
import platform

import jax.numpy as jnp

from ieam_jax.config.schema import Config
from ieam_jax.runtime import devices
from ieam_jax.runtime.precision import get_compute_dtype

_LIBRARIES = ("ieam-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "pillow")


def get_run_metadata(config: Config) -> dict[str, object]:
    dtype_name = jnp.dtype(get_compute_dtype(config.train.precision)).name
    precision = "tf32" if config.train.precision == "tf32" else dtype_name
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {
        "task": config.task,
        "transductive": config.is_transductive,
        "devices": devices.describe_devices() | {"precision": precision},
        "versions": versions | {"python": platform.python_version()},
    }
