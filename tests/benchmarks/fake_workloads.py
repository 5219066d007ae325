"""Workloads without a library, which a contender's process can import quickly."""

import os
import time
from pathlib import Path

from benchmarks.contender import Workload


def build_workload(directory: Path, behavior: str) -> Workload:
    """Its rounds report a fixed time, and how much "hang" wrote to its file meanwhile."""
    heartbeat_path, marker_path = directory / "heartbeat", directory / behavior
    is_first_attempt = not marker_path.exists()
    marker_path.write_text(str(os.getpid()))
    if behavior in ("raise", "compiled"):
        raise ValueError("the build failed")
    if behavior == "exit":
        os._exit(3)
    if behavior == "out-of-memory" and is_first_attempt:
        raise RuntimeError("CUDA out of memory")
    if behavior == "hang":
        os.fork()  # The child stands for a compiler's worker process.
        with heartbeat_path.open("ab", buffering=0) as heartbeat:
            while True:
                heartbeat.write(b".")
                time.sleep(0.005)
    while behavior == "observe" and not heartbeat_path.exists():
        time.sleep(0.01)

    def measure() -> dict[str, float]:
        size = get_heartbeat_count(directory)
        time.sleep(3600 if behavior == "hang-in-round" else 0.2)
        unit_seconds = 0.5 if behavior == "eager" else 0.125
        return {"unit_seconds": unit_seconds, "heartbeats": get_heartbeat_count(directory) - size}

    return Workload(lambda: None, lambda: None, {"platform": "cpu"}, measure=measure)


def get_heartbeat_count(directory: Path) -> int:
    path = directory / "heartbeat"
    return path.stat().st_size if path.exists() else 0
