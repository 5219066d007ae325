"""From run directories to the rows of a table."""

import dataclasses
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from ieam_jax.config import recipes
from ieam_jax.config.fields import Role
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import replace_values
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.errors import UserError
from ieam_jax.runs.directory import Fingerprints, RunDirectory
from ieam_jax.tools.tables import published
from ieam_jax.utils import files
from ieam_jax.utils.console import logger

_ZERO_SHOT_METRICS = {
    "S": "seen",
    "U": "unseen",
    "H": "harmonic",
    "unseen alone": "zsl",
    "AUSUC": "ausuc",
}
FIRST_COLUMNS = ("data", "backbone", "recipe")
# These are shown in other columns, and therefore not under "settings".
_COLUMN_FIELDS = (
    *("seed", "data.name", "data.source", "data.splits", "model.backbone", "rotation.sources"),
)


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run, described for a reader."""

    config: Config
    fingerprints: Fingerprints
    results: dict[str, Any]
    family: str

    @classmethod
    def read(cls, directory: RunDirectory) -> Self:
        (config, fingerprints), results = directory.read_config(), directory.read_results()
        # A longer run may be in progress.
        length = {f"train.{name}": value for name, value in results["length_limit"].items()}
        return cls(
            replace_values(config, length), fingerprints, results, results["backbone_family"]
        )

    def format_value(self, field: str, value: object) -> str:
        """Without the directories above a path."""
        is_path = field in (*self.config.list_fields(Role.PATH), "model.backbone")
        return Path(str(value)).name if is_path else str(value)

    @property
    def defaults(self) -> dict[str, Any]:
        defaults = recipes.get_defaults(self.config.task, self.config.recipe)
        return defaults | recipes.get_family_defaults(self.config.recipe, self.family)

    @property
    def data(self) -> str:
        data = self.config.data
        is_variant = data.source and not self.results["data"]["official"]
        return f"{data.name} ({Path(data.source).name})" if is_variant else data.name

    @property
    def backbone(self) -> str:
        return Path(self.config.model.backbone).name if self.config.uses_images else "res101.mat"

    @property
    def settings(self) -> str:
        """The fields that differ from the recipe's."""
        defaults = self.defaults
        hidden = *_COLUMN_FIELDS, *self.config.list_fields(Role.EXECUTION)
        return ", ".join(
            f"{field}={self.format_value(field, value)}"
            for field, value in self.config.flatten().items()
            if value != defaults.get(field) and field not in hidden
        )

    @property
    def metrics(self) -> dict[str, float]:
        if (test := self.results["test"]) is None:
            return {}
        if self.config.task == "few_shot":
            return {f"{shots}-shot": figures["accuracy"] for shots, figures in test.items()}
        return {name: test[key] for name, key in _ZERO_SHOT_METRICS.items()}

    @property
    def intervals(self) -> dict[str, float]:
        test = self.results["test"] if self.config.task == "few_shot" else {}
        return {f"{shots}-shot": figures["ci95"] for shots, figures in (test or {}).items()}

    @property
    def published(self) -> dict[str, str]:
        return published.get_figures(self.config, self.family)

    @property
    def differences(self) -> list[str]:
        """In which of its data, backbone and length the run departs from the paper."""
        default_length = {name: self.defaults[f"train.{name}"] for name in self.config.length_limit}
        agrees = {
            "data": self.results["data"]["official"] and self.results.get("pascal_is_whole", True),
            "backbone": published.has_published_backbone(self.config, self.family),
            "length": self.results["length_limit"] == default_length,
        }
        if isinstance(self.config, ZeroShotConfig) and self.config.head.kind in published.BASELINES:
            agrees["calibration"] = self.config.score.gamma == 0
        return [name for name, same in agrees.items() if not same]


def collect_runs(paths: Sequence[str | Path]) -> list[list[Run]]:
    """The finished runs in or below `paths`. Those that differ in seed alone are grouped."""
    groups: dict[str, dict[int, Run]] = {}
    for directory in map(
        RunDirectory, dict.fromkeys(path for x in paths for path in find_run_directories(Path(x)))
    ):
        if not directory.results.exists():
            logger.info(f"Left out, since it has not finished: {directory.path}")
            continue
        run = Run.read(directory)
        key = files.digest_json([run.config.task, _get_labels(run), run.fingerprints])
        seeds = groups.setdefault(key, {})
        if seeds.setdefault(run.config.seed, run) is not run:
            logger.info(f"Left out, since another run has its config and seed: {directory.path}")
    if not groups:
        raise UserError(f"There is no finished run in {', '.join(map(str, paths))}.")
    runs = [list(seeds.values()) for seeds in groups.values()]
    return sorted(runs, key=lambda group: (group[0].config.task, *_get_labels(group[0]).values()))


def create_row(group: Sequence[Run]) -> dict[str, Any]:
    """A table's cells. A metric is its mean and its deviation over seeds, if there are several."""
    first = group[0]
    cells: dict[str, Any] = _get_labels(first) | {"seeds": len(group)}
    for name in first.metrics:
        values = [run.metrics[name] for run in group]
        deviation = statistics.stdev(values) if len(values) > 1 else None
        cells[name] = statistics.mean(values), deviation
    cells |= {f"published {name}": text for name, text in first.published.items()}
    return cells | {"differs from the paper in": ", ".join(first.differences)}


def _get_labels(run: Run) -> dict[str, str]:
    labels = {"data": run.data, "backbone": run.backbone, "recipe": run.config.recipe}
    if isinstance(run.config, ZeroShotConfig):
        transductive = " (transductive)" * run.results["transductive"]
        labels["rotation"] = run.config.rotation.sources + transductive
        labels["attributes"] = run.results["attribute_scaling"]
    return labels | {"settings": run.settings}


def find_run_directories(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        raise UserError(f"{path} is not a directory. Give runs, or directories that hold runs.")
    for parent, children, names in os.walk(path.resolve()):
        children.sort()
        if "config.json" in names and {"results.json", "metrics.jsonl"} & set(names):
            children.clear()
            yield Path(parent)
