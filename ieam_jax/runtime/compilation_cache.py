"""JAX's persistent compilation cache."""

import platform

import jax

from ieam_jax.runtime.cpu import get_cpu_flags
from ieam_jax.utils import files
from ieam_jax.utils.caches import get_cache_directory

_MAX_CACHE_BYTES = 2**31


def enable_compilation_cache() -> None:
    """Turns on JAX's compilation cache, unless the user has given it a directory."""
    if jax.config.jax_compilation_cache_dir is None:
        # Machines that share a home directory must not run code for each other's processors.
        processor = files.digest_json([platform.machine(), get_cpu_flags()])
        jax.config.update(
            "jax_compilation_cache_dir", str(get_cache_directory("compiled") / processor)
        )
        jax.config.update("jax_compilation_cache_max_size", _MAX_CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
