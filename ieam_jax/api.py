"""What `import ieam_jax` offers, besides `load`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ieam_jax import config as configs
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import validate_config
from ieam_jax.errors import UserError
from ieam_jax.predictor import load
from ieam_jax.runs import evaluation, runner
from ieam_jax.runs.naming import get_default_path
from ieam_jax.tools.report import page
from ieam_jax.tools.report.attention import draw_attention as attention
from ieam_jax.tools.scaling import study
from ieam_jax.tools.scoring import score_images

__all__ = ["attention", "evaluate", "scale", "train"]


def train(config: ConfigDict | Config | str, workdir: str | Path | None = None) -> dict[str, Any]:
    """Prepares, trains, evaluates and reports, or resumes. Returns what results.json holds.

    Args:
        config: a config, or what `--config` takes, such as "cub:released".
        workdir: the run directory. By default, one under runs/ that is named after the config.
    """
    validated = _validate(config)
    run = runner.train(validated, workdir or get_default_path(validated))
    page.write_missing_report(run)
    return run.results


def evaluate(
    workdir: str | Path,
    overrides: Mapping[str, object] | None = None,
    *,
    images: str | Path | None = None,
) -> dict[str, Any]:
    """Tests a run's model again, and leaves the run directory as it is.

    Args:
        workdir: a finished run. With `images`, also a model's directory.
        overrides: values for the fields that the config reference marks "evaluate".
        images: labelled images in a layout of `data.source`, on which the final model is scored.
    """
    if images is None:
        return evaluation.evaluate(workdir, overrides)
    if overrides:
        raise UserError("--images scores the model as it is, and takes no --config.FIELD flags.")
    return score_images(load(workdir), Path(images).expanduser())


def scale(
    config: ConfigDict | str, output: str | Path, *, force: bool = False, **plan: Any
) -> list[dict[str, Any]]:
    """Runs a scaling study into a directory, and returns its rows. See `study.Plan`."""
    return study.run_study(_validate(config), Path(output), study.Plan(**plan), force=force)


def _validate(config: ConfigDict | Config | str) -> Config:
    if isinstance(config, Config):
        return config
    return validate_config(configs.load(config) if isinstance(config, str) else config)
