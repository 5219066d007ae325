"""A grid of measured points, and what follows from them for more devices."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from ieam_jax.config.requirements import Trait
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import replace_values
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.errors import UserError
from ieam_jax.runs.preparation import resolve_backbone
from ieam_jax.runtime import devices, targets
from ieam_jax.tasks.task import create_task
from ieam_jax.tools.outputs import check_output_file, is_own_figure, save_figure
from ieam_jax.tools.scaling import measure, plots
from ieam_jax.tools.tables import markup
from ieam_jax.utils import files
from ieam_jax.utils.console import logger

Row = dict[str, Any]

MAX_PROJECTED_DEVICES = 256
MAX_SIMULATED_DEVICES = 64
_FIELDS = ("model.backbone", "train.precision", "train.strategy", "train.batch_size")


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to vary. An empty axis takes the config's value.

    Attributes:
        batch_sizes: those of the fewest devices. Weak scaling grows them with the devices.
        steps: how many are timed. With none, the step is only compiled, for its memory.
        link_gbs: the GB/s that a device can send, for the projection.
        peak_tflops: a device's peak. By default, its measured rate on a large matmul.
    """

    devices: Sequence[int] = ()
    batch_sizes: Sequence[int] = ()
    backbones: Sequence[str] = ()
    precisions: Sequence[str] = ()
    strategies: Sequence[str] = ()
    modes: Sequence[str] = ("strong", "weak")
    steps: int = 10
    link_gbs: float = 50
    peak_tflops: float | None = None


def run_study(config: Config, directory: Path, plan: Plan, *, force: bool = False) -> list[Row]:
    """Writes scaling.csv and scaling.png, and returns the rows of the former."""
    counts, variants = _list_device_counts(plan), _list_variants(config, plan)
    if plan.steps < 0 or not (plan.link_gbs > 0 and (plan.peak_tflops or 1) > 0):
        raise UserError("--steps must be at least 0, and --link-gbs and --peak-tflops above 0.")
    table_path, figure_path = directory / "scaling.csv", directory / "scaling.png"
    check_output_file(table_path, lambda x: markup.is_table_of(x, ("source", "mode")), force=force)
    check_output_file(figure_path, is_own_figure, force=force)
    directory.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for variant in variants:
        first = _measure(variant, counts[0], plan)
        for mode in plan.modes:
            points = {counts[0]: first}
            for count in counts[1:]:
                points[count] = _measure(_scale_batch(variant, mode, count, counts[0]), count, plan)
            rows += _create_rows(variant, mode, points, plan)
            files.write_text(table_path, markup.format_csv(rows))
    save_figure(plots.draw_figure(rows), figure_path, plots.DPI)
    logger.info(f"Wrote scaling.csv and scaling.png in {directory.absolute()}")
    return rows


def format_summary(rows: Sequence[Row]) -> str:
    return markup.format_markdown(
        [row for row in rows if not row["source"].startswith("projection")]
    )


def count_exchanged_bytes(
    point: dict[str, Any], strategy: str, count: int, micro_batches: int
) -> float:
    """What each device sends per step in ring collectives, of parameters and gradients."""
    others = (count - 1) / count
    if strategy == "fsdp":
        return others * micro_batches * (point["gathered_bytes"] + point["gradient_bytes"])
    return others * 2 * point["gradient_bytes"]


def _list_device_counts(plan: Plan) -> list[int]:
    on_cpu = targets.is_cpu()
    max_count = MAX_SIMULATED_DEVICES if on_cpu else jax.local_device_count()
    default_counts = [2**n for n in range(3 if on_cpu else max_count.bit_length())]
    counts = sorted(set(plan.devices or default_counts))
    if not 1 <= counts[0] <= counts[-1] <= max_count:
        raise UserError(f"--devices must be 1 to {max_count} on this machine.")
    return counts


def _list_variants(config: Config, plan: Plan) -> list[Config]:
    if not {Trait.TRAINING, Trait.BATCHES} <= set(create_task(config).list_traits()):
        raise UserError("scale times training on batches. Use the recipe paper or released.")
    axes = plan.backbones, plan.precisions, plan.strategies, plan.batch_sizes
    varied = {field: axis for field, axis in zip(_FIELDS, axes, strict=True) if axis}
    changes = (dict(zip(varied, x, strict=True)) for x in itertools.product(*varied.values()))
    return [resolve_backbone(replace_values(config, x))[0] for x in changes]


def _scale_batch(config: Config, mode: str, count: int, min_count: int) -> Config:
    size = (
        config.train.batch_size * count // min_count if mode == "weak" else config.train.batch_size
    )
    return replace_values(config, {"train.batch_size": size})


def _measure(config: Config, count: int, plan: Plan) -> dict[str, Any]:
    fields = config.flatten()
    logger.info(f"{count} device(s): {', '.join(str(fields[field]) for field in _FIELDS)}")
    return measure.measure_point(config, count, plan.steps) | {"batch": config.train.batch_size}


def _create_rows(
    config: Config, mode: str, points: dict[int, dict[str, Any]], plan: Plan
) -> Iterator[Row]:
    """A row for each measured point, and then the projection from the first that was timed."""
    device, strategy = devices.describe_devices(), config.train.strategy
    source = "simulated CPU devices" if device["platform"] == "cpu" else device["kind"]
    base_count, base = next(((n, x) for n, x in points.items() if "seconds" in x), (0, {}))

    def count_sent_bytes(point: dict[str, Any], count: int) -> float:
        micro_batches = -(-point["batch"] // (count * point["micro_batch"]))
        return count_exchanged_bytes(point, strategy, count, micro_batches)

    def create_row(source: str, count: int, point: dict[str, Any]) -> Row:
        cells = {
            "source": source,
            "mode": mode,
            "backbone": Path(config.model.backbone).name,
            "precision": config.train.precision,
            "strategy": strategy,
            "first batch": config.train.batch_size,
            "devices": count,
            "batch": point["batch"],
            "status": point["status"],
        }
        if "seconds" in point:
            rate = point["batch"] / point["seconds"]
            ideal = base["batch"] / base["seconds"] * count / base_count
            cells |= {"images/s": round(rate, 2), "efficiency %": round(100 * rate / ideal, 1)}
        if "flops" in point:
            peak = plan.peak_tflops * 1e12 if plan.peak_tflops else point["matmul_flops"]
            cells["of peak %"] = round(100 * point["flops"] / point["seconds"] / count / peak, 1)
        if "memory_bytes" in point:
            cells["GiB per device"] = round(point["memory_bytes"] / 2**30, 3)
            cells["of which state"] = round(point["state_bytes"] / 2**30, 3)
        if "micro_batch" in point:
            cells["MiB sent per step"] = round(count_sent_bytes(point, count) / 2**20, 2)
        return cells

    yield from (create_row(source, count, point) for count, point in points.items())
    multiple = (
        2 * config.rotation.angle_count
        if isinstance(config, ZeroShotConfig) and config.rotation.source_names
        else 1
    )
    for count in (2**n for n in range(MAX_PROJECTED_DEVICES.bit_length()) if base):
        batch = _scale_batch(config, mode, count, min(points)).train.batch_size
        if count >= base_count and batch % (count * multiple) == 0:
            kept = {x: base[x] for x in base if x not in ("memory_bytes", "state_bytes")}
            point = kept | {"batch": batch, "status": "projected"}
            # A device keeps the FLOP/s that it was measured at, and nothing overlaps with sending.
            computing = base["seconds"] * batch / base["batch"] * base_count / count
            point["seconds"] = computing + count_sent_bytes(point, count) / (plan.link_gbs * 1e9)
            if "flops" in base:
                point["flops"] = base["flops"] * batch / base["batch"]
            yield create_row(f"projection at {plan.link_gbs:g} GB/s", count, point)
