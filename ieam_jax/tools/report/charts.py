"""Charts and pictures for a page, as data URLs."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from ieam_jax.tools.report.data_urls import create_data_url

DPI = 130
_MAX_POINTS = 300
_OVERLAY_OPACITY = 0.6


def create_axes(x_label: str, y_label: str) -> Axes:
    """Small enough that its text is still legible on a phone."""
    axes = Figure(figsize=(4, 2.8), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def embed_figure(figure: Any, kind: str = "svg") -> str:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=DPI)
    return create_data_url("svg+xml" if kind == "svg" else kind, content.getvalue())


def blend_overlay(image: np.ndarray, weights: np.ndarray) -> Image.Image:
    """`weights`, scaled to their maximum, in color over the image in gray."""
    gray = Image.fromarray(image).convert("L").convert("RGB")
    scaled = Image.fromarray((weights / (weights.max() or 1)).astype(np.float32))
    resized = np.asarray(scaled.resize(gray.size, Image.Resampling.BICUBIC)).clip(0, 1)
    colors = matplotlib.colormaps["inferno"](resized, bytes=True)[..., :3]
    return Image.blend(gray, Image.fromarray(colors), _OVERLAY_OPACITY)


def plot_over_epochs(y_label: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> str:
    """Named lines of (epoch, value). Long ones are averaged over adjacent steps."""
    axes = create_axes("epoch", y_label)
    for name, points in lines.items():
        groups = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
        means = np.array([group.mean(axis=0) for group in groups])
        axes.plot(*means.T, label=name, linewidth=1.2, marker="." if len(means) <= 50 else "")
    if len(lines) > 1:
        axes.legend(frameon=False)
    return embed_figure(axes.figure)
