"""Where ported weights, features and compiled code are kept. All of it can be rebuilt."""

import os
from pathlib import Path


def get_cache_directory(kind: str) -> Path:
    return Path(os.environ.get("IEAM_JAX_CACHE") or "~/.cache/ieam_jax").expanduser() / kind
