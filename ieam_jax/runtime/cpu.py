"""The host processor's instruction sets."""

import functools
import re
from pathlib import Path


@functools.cache
def get_cpu_flags() -> list[str]:
    """The processor's instruction sets, where Linux lists them."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    match = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE)
    return sorted(match[1].split()) if match else []
