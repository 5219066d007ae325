"""The paths in a run directory."""

import re
from pathlib import Path

from ieam_jax.errors import UserError

MODEL_DESCRIPTION = "model.json"


class RunLayout:
    def __init__(self, path: str | Path) -> None:
        if re.match(r"[a-z][a-z0-9]+:/", str(path)):
            raise UserError(f"{path} is not a directory. Mount the bucket, and give a path in it.")
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.json"
        self.results = self.path / "results.json"
        self.kernels = self.path / "kernels.json"
        self.metrics = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.measured = self.path / "measured"
        self.predictions = self.path / "predictions.safetensors"
        self.held_out = self.path / "held_out.safetensors"
        self.examples = self.path / "examples.safetensors"
        self.profile = self.path / "profile"
        self.report = self.path / "report.html"

    def list_entries(self) -> list[Path]:
        return [path for path in vars(self).values() if path != self.path]


def has_model(directory: Path) -> bool:
    return (directory / MODEL_DESCRIPTION).is_file()
