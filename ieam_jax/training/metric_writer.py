"""Training curves, as metrics.jsonl and TensorBoard events."""

import collections
import json
import sys
from collections.abc import Container, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ieam_jax.storage.layout import RunLayout
from ieam_jax.utils import files


def _import_tensorboard() -> Any:
    """Left alone, tensorboardX would spend seconds on importing any PyTorch that it finds."""
    is_hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        import tensorboardX
    finally:
        if is_hidden:
            del sys.modules["torch"]
    return tensorboardX


class MetricWriter:
    """One stage's log. Opening it drops the entries that a resumed run is about to repeat."""

    def __init__(self, layout: RunLayout, stage: str, step: int, validated: Container[int]) -> None:
        def is_retained(entry: dict[str, Any]) -> bool:
            done = (
                entry["step"] in validated
                if entry["split"] == "validation"
                else entry["step"] <= step
            )
            return done or entry["stage"] != stage

        if layout.metrics.exists():
            lines = layout.metrics.read_text(encoding="utf-8").splitlines(keepends=True)
            complete = (line for line in lines if line.endswith("\n"))
            files.write_text(
                layout.metrics, "".join(x for x in complete if is_retained(json.loads(x)))
            )
        self._stage = stage
        self._file = layout.metrics.open("a", encoding="utf-8", buffering=1)
        self._events = _import_tensorboard().SummaryWriter(
            str(layout.tensorboard / stage), purge_step=step + 1, filename_suffix=f".{step}"
        )
        self._writer = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future] = collections.deque()

    def write(self, split: str, step: int, epoch: float, values: Mapping[str, float]) -> None:
        """Returns at once, and leaves the writing to a thread."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        self._pending.append(self._writer.submit(self._write, split, step, epoch, values))

    def flush(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()
        self._events.close()

    def _write(self, split: str, step: int, epoch: float, values: Mapping[str, float]) -> None:
        entry = {"stage": self._stage, "split": split, "step": step, "epoch": epoch, **values}
        self._file.write(json.dumps(entry) + "\n")
        for name, value in values.items():
            self._events.add_scalar(f"{split}/{name}", value, step)
