"""Sweeps: grids of configs and seeds, run one after another or selected by index."""

import dataclasses
import itertools
import math
import tomllib
import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ieam_jax import config as configs
from ieam_jax.config.fields import flatten
from ieam_jax.config.loading import list_shipped
from ieam_jax.config.schema import ZERO_SHOT, Config
from ieam_jax.config.validation import validate_config
from ieam_jax.config.zero_shot_schema import split_rotation_sources
from ieam_jax.errors import UserError, get_first_line
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.runs.naming import get_default_path
from ieam_jax.utils.console import logger

MAX_RUNS = 10_000


@dataclasses.dataclass(frozen=True)
class Job:
    label: str
    config: Config
    directory: RunDirectory

    @property
    def state(self) -> str:
        if self.directory.has_finished(self.config) and self.directory.report.exists():
            return "finished"
        return "started" if self.directory.config.exists() else "new"


def list_jobs(
    name: str,
    parent: str | Path | None = None,
    overrides: Mapping[str, str] | None = None,
    data: str | None = None,
    seeds: Sequence[int] = (),
) -> list[Job]:
    """A sweep's runs, each validated, in a fixed order.

    Args:
        name: a TOML file, or a shipped sweep's name.
        parent: the directory for the run directories. By default, runs/ and the sweep's name.
        overrides: fields to set in every run. Runs that they make equal count once.
        data: keeps the runs on one data set.
        seeds: replace those in the file.
    """
    path, overrides = _find_file(name), dict(overrides or {})
    jobs: dict[Path, Job] = {}
    for point, shared in _list_points(path, {"seed": list(seeds)} if seeds else {}):
        fields = point | overrides
        spec = fields.pop("config")
        if (sibling := path.parent / spec).with_name(sibling.name.partition(":")[0]).is_file():
            spec = str(sibling)
        config = _load_config(spec, fields, exempt={*shared, *overrides})
        if data not in (None, config.data.name):
            continue
        workdir = Path(parent or Path("runs", path.stem), get_default_path(config).name)
        label = " ".join([point["config"], *(f"{x}={fields[x]}" for x in point if x != "config")])
        job = jobs.setdefault(workdir, Job(label, config, RunDirectory(workdir)))
        if job.config.length_limit != config.length_limit:
            raise UserError(
                f"Runs in {path} differ in length alone, and would share a directory. Sweep one "
                "length at a time, each with its own --workdir."
            )
    if not jobs:
        raise UserError(f"{path} has no runs{f' on {data}' if data else ''}.")
    return list(jobs.values())


def run_jobs(jobs: Sequence[Job]) -> None:
    """Runs or resumes each unfinished job. Failures are reported after the last one."""
    # Listing the jobs does without JAX.
    from ieam_jax.runs import runner
    from ieam_jax.tools.report import page

    failures = []
    for number, job in enumerate(jobs, start=1):
        try:
            state = job.state
            logger.info(f"Run {number} of {len(jobs)} ({state}): {job.label}")
            if state != "finished":
                page.write_missing_report(runner.train(job.config, job.directory.path))
        except Exception as error:
            logger.info(str(error) if isinstance(error, UserError) else traceback.format_exc())
            failures.append(f"{job.label}: {get_first_line(error)}")
    if failures:
        summary = f"{len(failures)} of {len(jobs)} runs failed. The same command retries them."
        raise UserError("\n  ".join([summary, *failures]))


def _load_config(spec: str, fields: Mapping[str, str], exempt: Collection[str]) -> Config:
    config = configs.load(spec, fields)
    if config.task == ZERO_SHOT:  # One path serves the whole sweep, but only some runs use it.
        for source in {"pascal", "folder"} - set(split_rotation_sources(config.rotation.sources)):
            config.rotation[source] = ""
    return validate_config(config, exempt)


def _find_file(name: str) -> Path:
    shipped = list_shipped("sweeps/*.toml")
    if not Path(name).is_file() and name not in shipped:
        raise UserError(f"There is no sweep '{name}'. Give a file, or one of {', '.join(shipped)}.")
    return Path(name) if Path(name).is_file() else shipped[name]


def _list_points(path: Path, fixed: dict[str, Any]) -> Iterator[tuple[dict[str, str], set[str]]]:
    """Every combination in each [[grid]], and which of its fields all grids share."""
    try:
        content: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not TOML in UTF-8: {error}.") from None
    grids = content.pop("grid", [{}])
    if not (isinstance(grids, list) and all(isinstance(grid, dict) for grid in grids)):
        raise UserError(f"Each grid in {path} must start with [[grid]], in double brackets.")
    total = 0
    for grid in grids:
        fields = flatten(content) | flatten(grid) | fixed
        axes = {name: x if isinstance(x, list) else [x] for name, x in fields.items()}
        if "config" not in axes:
            raise UserError(f'Each grid in {path} needs a config, as in config = "cub".')
        if empty := [name for name, values in axes.items() if not values]:
            raise UserError(f"{empty[0]} in {path} is an empty list. Give it a value.")
        if (total := total + math.prod(map(len, axes.values()))) > MAX_RUNS:
            raise UserError(f"{path} has more than {MAX_RUNS:,} runs. Split it.")
        for values in itertools.product(*axes.values()):
            yield dict(zip(axes, map(str, values), strict=True)), {*flatten(content), *fixed}
