"""Memory budgets, and out-of-memory errors."""

import os
import re
from pathlib import Path

from ieam_jax.runtime import targets

_CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def get_host_memory_bytes() -> int:
    """The physical memory or the container's limit, and 0 if the system does not report it."""
    if not hasattr(os, "sysconf"):
        return 0
    physical_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _CGROUP_MEMORY_LIMIT.read_text().strip() if _CGROUP_MEMORY_LIMIT.exists() else ""
    return min(physical_bytes, int(limit)) if limit.isdigit() else physical_bytes


def get_dataset_budget_bytes() -> int:
    """The memory for a data set on a host's accelerators together: a quarter of their total."""
    return targets.get_memory_bytes() // 4 * len(targets.get_devices(local=True))


def is_out_of_memory(error: BaseException) -> bool:
    pattern = "RESOURCE_EXHAUSTED|[Oo]ut of memory"
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | ValueError) and bool(re.search(pattern, str(error)))
    )
