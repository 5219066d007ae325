"""The figure of a scaling study: a row of charts for each mode."""

import itertools
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

DPI = 110
_MEASURES = ("images/s", "efficiency %", "of peak %", "GiB per device", "MiB sent per step")
_SERIES = ("backbone", "precision", "strategy", "first batch")


def draw_figure(rows: Sequence[dict[str, Any]]) -> Figure:
    modes = list(dict.fromkeys(row["mode"] for row in rows))
    measures = [name for name in _MEASURES if any(name in row for row in rows)] or _MEASURES[:1]
    lines: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        lines.setdefault("{}, {}, {}, batch {}".format(*map(row.get, _SERIES)), []).append(row)
    size = max(3.2 * len(measures), 7), 2.8 * len(modes) + 0.5 + 0.25 * len(lines)
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(modes), len(measures), squeeze=False)
    for axes, (mode, measure) in zip(grid.flat, itertools.product(modes, measures), strict=True):
        for index, (name, line) in enumerate(lines.items()):
            shown = [row for row in line if row["mode"] == mode and measure in row]
            for projected, style, label in (False, "o-", name), (True, ":", None):
                points = [row for row in shown if (row["status"] == "projected") == projected]
                x, y = ([row[column] for row in points] for column in ("devices", measure))
                axes.plot(x, y, style, color=f"C{index}", label=label)
        axes.set(xlabel="devices", title=f"{mode}: {measure}")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(**{"yscale": "log"} if measure == "images/s" else {"ylim": (0, None)})
        axes.grid(alpha=0.25)
    figure.legend(
        *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", frameon=False
    )
    figure.suptitle(_format_caption(rows))
    return figure


def _format_caption(rows: Sequence[dict[str, Any]]) -> str:
    measured, *projected = dict.fromkeys(row["source"] for row in rows)
    warning = ", whose speed-up means nothing" * measured.startswith("simulated")
    return "   ".join([f"Solid: {measured}{warning}.", *(f"Dotted: a {x}." for x in projected)])
