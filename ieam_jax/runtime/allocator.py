"""The C allocator's settings, for a process that computes on its CPU."""

import ctypes
import importlib.util
import os
import platform

# mallopt's parameters, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_NEVER = -1


def retain_freed_memory() -> None:
    """Keeps freed pages for reuse. It works fully only before JAX has started its threads.

    XLA allocates a step's working memory anew in each call. By default glibc would return it to
    the kernel every time, and the page faults would take up to a quarter of the step.
    """
    if platform.libc_ver()[0] == "glibc" and not _may_use_accelerator():
        mallopt = ctypes.CDLL(None).mallopt
        # Only the main arena can hold blocks above 64 MiB without mapping each one separately.
        for parameter, value in (_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, _NEVER):
            mallopt(parameter, value)


def release_freed_memory() -> None:
    """Returns the retained pages to the kernel.

    Once a small block lands in a step's freed working memory, the next step needs a new region,
    and the old one would stay resident beside it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _may_use_accelerator() -> bool:
    """Asking JAX would start its threads. On such a host, one arena would only slow compilation."""
    has_plugin = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return has_plugin and os.environ.get("JAX_PLATFORMS") != "cpu"
