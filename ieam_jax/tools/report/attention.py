"""The attention figure: support maps, the zero-shot paper's Figure 3, or SASA's equivalent."""

import dataclasses
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.data import images
from ieam_jax.data.dataset import Dataset
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.tasks.classifier import Classifier, load_classifier
from ieam_jax.tasks.task import create_task
from ieam_jax.tools.outputs import check_output_file, is_own_figure, save_figure
from ieam_jax.tools.report import attention_maps, charts, support_maps
from ieam_jax.weights.backbone import Backbone, Variables

MAX_IMAGES = 32
KINDS = ("auto", "attention", "support")
_EXTENSIONS = (".jpg", ".pdf", ".png", ".svg")
_PANEL_INCHES = 1.7
_MAX_LABEL_LENGTH = 26


@dataclasses.dataclass(frozen=True)
class TitledModel:
    title: str
    classifier: Classifier

    @classmethod
    def from_run(cls, directory: RunDirectory, classifier: Classifier) -> Self:
        config, title = directory.read_config()[0], directory.path.name
        if isinstance(config, ZeroShotConfig):
            sources = config.rotation.sources
            title = "no rotation" if sources == "none" else f"rotation: {sources}"
            title += "\n(transductive)" * ("unseen" in config.rotation.source_names)
        return cls(title, classifier)

    @property
    def backbone(self) -> Backbone:
        return self.classifier.backbone

    @property
    def variables(self) -> Variables:
        return self.classifier.backbone_variables

    def preprocess(self, encoded: Sequence[bytes]) -> list[np.ndarray]:
        return list(map(self.classifier.preprocessor, encoded))


def draw_attention(
    workdirs: Sequence[str | Path],
    files: Sequence[str | Path],
    output: str | Path,
    *,
    kind: str = "auto",
    force: bool = False,
) -> None:
    """Draws one or two runs' maps of image files, or without any, of four test images.

    Args:
        kind: "attention", or "support" for the regions that support the predicted class. "auto"
            is "support" for a user's data, for DINOv2 and for networks without attention.
    """
    paths, output = list(map(Path, files)), Path(output)
    if kind not in KINDS:
        raise UserError(f"kind must be one of {', '.join(KINDS)}, not '{kind}'.")
    if len(workdirs) > 2 or len(paths) > MAX_IMAGES:
        raise UserError(f"attention takes at most two runs and {MAX_IMAGES} images.")
    check_output_file(output, is_own_figure, extensions=_EXTENSIONS, inputs=paths, force=force)
    encoded = [path.read_bytes() for path in paths]
    pairs = zip(paths, encoded, strict=True)
    if unreadable := [str(path) for path, content in pairs if not images.is_readable(content)]:
        raise UserError(f"These are not readable images: {format_truncated_list(unreadable)}.")

    directories = [RunDirectory(path) for path in workdirs]
    models = [TitledModel.from_run(x, load_classifier(x.find_final_model())) for x in directories]
    if kind == "auto":
        kind = "support" if any(map(_prefers_support, directories, models)) else "attention"
    for directory, model in zip(directories, models, strict=True):
        if kind == "attention" and not model.backbone.attention_kind:
            raise UserError(f"{directory.path} has no attention to draw. That takes a ViT or SASA.")
    attention_kinds = {x.backbone.attention_kind for x in models if kind == "attention"}
    if len(attention_kinds) > 1 or len({x.classifier.preprocessor.method for x in models}) > 1:
        raise UserError("The runs differ in their task or kind of network. Draw each by itself.")
    if len(models) == 2 and models[0].title == models[1].title:
        models = [
            dataclasses.replace(model, title=f"{model.title}\n{directory.path.name}")
            for directory, model in zip(directories, models, strict=True)
        ]
    models.sort(key=lambda model: not model.title.startswith("no rotation"))
    encoded = encoded or sample_images(create_task(directories[0].read_config()[0]).open_dataset())
    output.parent.mkdir(parents=True, exist_ok=True)
    save_figure(create_figure(models, encoded, kind), output, charts.DPI)


def _prefers_support(directory: RunDirectory, model: TitledModel) -> bool:
    return (
        directory.read_config()[0].data.name == "custom"
        or not model.backbone.attention_kind
        or support_maps.has_misleading_rollout(model.backbone)
    )


def sample_images(dataset: Dataset, count: int = 4) -> list[bytes]:
    """Test images, sampled at random and the same for every run on the data."""
    tests = np.arange(len(dataset.splits.images)) if dataset.unmeasured else dataset.splits.test
    indices = np.random.default_rng(0).choice(tests, min(count, len(tests)), replace=False)
    return [dataset.read_image(index) for index in indices]


def create_figure(
    models: Sequence[TitledModel], encoded: Sequence[bytes], kind: str = "attention"
) -> Figure:
    if kind == "support":
        return _draw_support(models, encoded)
    is_global = models[0].backbone.attention_kind == "global"
    return (_draw_rollouts if is_global else _draw_neighbors)(models, encoded)


def _draw_support(models: Sequence[TitledModel], encoded: Sequence[bytes]) -> Figure:
    """A row per image: the original, and each run's map over it, under the predicted class."""
    figure, axes = _create_panels(len(encoded), 1 + len(models), title_inches=0.3)
    for panel, image in zip(axes[:, 0], models[0].preprocess(encoded), strict=True):
        _show_image(panel, image)
    _set_title(axes[0, 0], "image")
    for panels, model in zip(axes.T[1:], models, strict=True):
        originals = model.preprocess(encoded)
        results = support_maps.compute_support_maps(model.classifier, originals)
        for panel, image, (class_name, weights) in zip(panels, originals, results, strict=True):
            _show_overlay(panel, image, weights)
            lines = textwrap.wrap(class_name, _MAX_LABEL_LENGTH, max_lines=2, placeholder="…")
            if panel is panels[0]:
                lines.insert(0, model.title if len(models) > 1 else "support for")
            _set_title(panel, "\n".join(lines))
    return figure


def _draw_rollouts(models: Sequence[TitledModel], encoded: Sequence[bytes]) -> Figure:
    """A row per image: the original, each run's map, and each map over the image."""
    figure, axes = _create_panels(len(encoded), 1 + 2 * len(models))
    originals = models[0].preprocess(encoded)
    for row, image in zip(axes, originals, strict=True):
        _show_image(row[0], image)
    _set_title(axes[0, 0], "image")
    for index, model in enumerate(models):
        maps, overlays = axes[:, 1 + index], axes[:, 1 + len(models) + index]
        results = attention_maps.compute_rollout(
            model.backbone, model.variables, model.preprocess(encoded)
        )
        for alone, over, image, weights in zip(maps, overlays, originals, results, strict=True):
            _show_image(alone, weights, cmap="inferno", vmin=0)
            _show_overlay(over, image, weights)
        _set_title(maps[0], f"map\n{model.title}")
        _set_title(overlays[0], f"overlay\n{model.title}")
    return figure


def _draw_neighbors(models: Sequence[TitledModel], encoded: Sequence[bytes]) -> Figure:
    """Two rows per image and run: each block's largest weights, and its weight per neighbor."""
    depth = max(model.backbone.network.depth for model in models)
    figure, axes = _create_panels(2 * len(encoded) * len(models), 1 + depth)
    for index, model in enumerate(models):
        originals = model.preprocess(encoded)
        results = attention_maps.compute_neighbor_weights(
            model.backbone, model.variables, originals
        )
        rows = axes.reshape(len(encoded), len(models), 2, -1)[:, index]
        for (top, bottom), image, blocks in zip(rows, originals, results, strict=True):
            _show_image(top[0], image)
            _set_title(top[0], model.title if len(models) > 1 else "image")
            for block, (weights, largest) in enumerate(blocks, start=1):
                _show_image(top[block], largest, cmap="inferno", vmin=1 / weights.size)
                _set_title(top[block], f"block {block}: focus, to {largest.max():.0%}")
                _show_window(bottom[block], weights)
                _set_title(bottom[block], "% per neighbour")
    return figure


def _create_panels(rows: int, columns: int, title_inches: float = 0) -> tuple[Figure, Any]:
    size = _PANEL_INCHES * columns, (_PANEL_INCHES + title_inches) * rows + 0.5
    figure = Figure(figsize=size, layout="compressed")
    axes: Any = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.set_axis_off()
    return figure, axes


def _set_title(panel: Axes, text: str) -> None:
    panel.set_title(text, fontsize=9, parse_math=False)


def _show_image(panel: Axes, values: np.ndarray, **options: Any) -> None:
    panel.imshow(values, extent=(0, 1, 0, 1), **options)


def _show_overlay(panel: Axes, image: np.ndarray, weights: np.ndarray) -> None:
    _show_image(panel, np.asarray(charts.blend_overlay(image, weights)))


def _show_window(panel: Axes, weights: np.ndarray) -> None:
    panel.imshow(weights, cmap="Blues", vmin=0, vmax=max(2 * weights.max(), 3 / weights.size))
    if len(weights) <= 7:
        for (row, column), weight in np.ndenumerate(weights):
            size = min(36 / len(weights), 10)
            panel.text(column, row, f"{100 * weight:.0f}", ha="center", va="center", fontsize=size)
