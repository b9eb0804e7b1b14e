"""Draws learning curves, single seeds and interquartile means."""

import argparse
import io
import logging
import math
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, MaxNLocator

from ..common.table_formats import plain
from ..reading.filters import Experiment
from ..reading.run_scores import Result
from ..reading.select_runs import Groups
from ..stats.interquartile_mean import Aggregate
from .flags import TIME_UNITS
from .math_labels import for_matplotlib

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Only a label with a sound formula turns this on.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.25,
    "savefig.dpi": 200,
    "figure.constrained_layout.use": False,
}
# Okabe and Ito's colours, which readers with a colour vision deficiency can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
DASHES = ["-", "--", ":", "-."]
POINTS = 300  # in a curve


@contextmanager
def naming_missing_glyphs() -> Iterator[None]:
    """One warning for all the characters that the font lacks, where matplotlib gives one for each in each file."""
    missing: set[str] = set()

    def is_other(message: str) -> bool:
        if match := re.match(r"Glyph (\d+) .* missing from|Font .* does not have a glyph for .* \[U\+(\w+)\]", message):
            missing.add(chr(int(match[1]) if match[1] else int(match[2], 16)))
        return not match

    def keep(record: logging.LogRecord) -> bool:
        return is_other(record.getMessage())

    logger = logging.getLogger("matplotlib.mathtext")
    logger.addFilter(keep)
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        logger.removeFilter(keep)
    for warning in caught:
        if is_other(str(warning.message)):
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    if missing:
        advice = "name a font that has them as font.family in a matplotlibrc file"
        print(f"warning: the figures' font lacks {' '.join(sorted(missing))}; {advice}", file=sys.stderr)


def _pen(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index // len(COLOURS) % len(DASHES)]}


def _write(text: Text, label: str) -> None:
    """Sets a user's label, with its formulas typeset."""
    content, has_formula = for_matplotlib(label)
    text.set(text=content, parse_math=has_formula)


def _label_axes(figure: Figure, xlabel: str, ylabel: str) -> None:
    _write(figure.supxlabel("", fontsize="medium"), xlabel)
    _write(figure.supylabel("", fontsize="medium"), ylabel)


def _panels(groups: Groups, args: argparse.Namespace) -> tuple[Figure, dict[str, Axes]]:
    """A panel for each environment, under one legend."""
    rows = list(next(iter(groups.values())))
    ncols = min(args.ncols, len(rows))
    nrows = math.ceil(len(rows) / ncols)
    figure = Figure(figsize=(ncols * args.cm, nrows * args.rm))
    figure.set_layout_engine("constrained", hspace=args.hspace, wspace=args.wspace)
    panels = {row: figure.add_subplot(nrows, ncols, index, title=plain(row)) for index, row in enumerate(rows, 1)}
    handles = [Line2D([], [], **_pen(index)) for index in range(len(groups))]
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
    legend = figure.legend(handles, ["."] * len(groups), ncols=args.ncols_legend, frameon=False, **place)
    for text, experiment in zip(legend.get_texts(), groups, strict=True):
        _write(text, experiment.label)  # Given up front, a label that starts with _ would be dropped.
    return figure, panels


def _cells(groups: Groups, panels: dict[str, Axes]) -> Iterator[tuple[int, Axes, list[Result]]]:
    for index, cells in enumerate(groups.values()):
        yield from ((index, panels[row], group.results) for row, group in cells.items() if group.results)


def resample(xs: list[np.ndarray], ys: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Puts curves on one grid, over the range that all of them cover. Where there is none, their ends are held."""
    start, end = max(x[0] for x in xs), min(x[-1] for x in xs)
    if start >= end:
        start, end = min(x[0] for x in xs), max(x[-1] for x in xs)
    grid = np.linspace(start, end, POINTS)
    return grid, np.array([np.interp(grid, x, y) for x, y in zip(xs, ys, strict=True)])


@matplotlib.rc_context(STYLE)
def curves(groups: Groups, args: argparse.Namespace, against_time: bool) -> Figure:
    """The mean over seeds, in a band of one standard deviation."""
    figure, panels = _panels(groups, args)
    for index, axes, results in _cells(groups, panels):
        seconds = [np.maximum.accumulate(result.curve.seconds) / TIME_UNITS[args.time_unit] for result in results]
        xs = seconds if against_time else [result.curve.steps for result in results]
        grid, values = resample(xs, [result.curve.smoothed(args.rolling) for result in results])
        mean, spread, pen = values.mean(axis=0), values.std(axis=0), _pen(index)
        axes.plot(grid, mean, linewidth=1.5, marker="o" if grid[0] == grid[-1] else "", **pen)
        axes.fill_between(grid, mean - spread, mean + spread, color=pen["color"], alpha=0.15, linewidth=0)
    widest = max(axes.get_xlim()[1] for axes in panels.values()) if args.sharex else None
    for axes in panels.values():
        axes.set_xlim(0, widest if against_time else args.max_steps or widest)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
        if not against_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    _label_axes(figure, f"Time ({args.time_unit})" if against_time else args.xlabel, args.ylabel)
    return figure


@matplotlib.rc_context(STYLE)
def seeds(groups: Groups, args: argparse.Namespace, span: str) -> Figure:
    """A dot for each run, so that a failed seed or a slow machine shows."""
    figure, panels = _panels(groups, args)
    for index, axes, results in _cells(groups, panels):
        runtimes = [result.runtime_s / TIME_UNITS[args.time_unit] for result in results]
        axes.scatter(runtimes, [result.score for result in results], color=_pen(index)["color"], alpha=0.7, linewidth=0)
    for axes in panels.values():
        axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    _label_axes(figure, f"Runtime ({args.time_unit})", f"{args.ylabel}, {span}")
    return figure


@matplotlib.rc_context(STYLE)
def interquartile(aggregates: dict[Experiment, Aggregate]) -> Figure:
    figure = Figure(figsize=(7, 0.8 + 0.4 * len(aggregates)), layout="constrained")
    axes = figure.add_subplot(xlabel="Interquartile mean of normalised scores, with its 95% interval")
    for index, (iqm, interval, _) in enumerate(aggregates.values()):
        axes.plot(interval or (iqm, iqm), [index] * 2, color=_pen(index)["color"], linewidth=12, solid_capstyle="butt")
        axes.plot(iqm, index, "k|", markersize=16)
    labels = [for_matplotlib(experiment.label) for experiment in aggregates]
    axes.set_yticks(range(len(labels)), [content for content, _ in labels])
    for text, (_, has_formula) in zip(axes.get_yticklabels(), labels, strict=True):
        text.set_parse_math(has_formula)
    axes.set_ylim(max(1, len(aggregates)) - 0.5, -0.5)
    return figure


@matplotlib.rc_context(STYLE)
def render(figure: Figure, extensions: Sequence[str]) -> dict[str, bytes]:
    """The figure's file in each format. The layout is the slow part, so it is worked out once."""
    figure.draw_without_rendering()
    figure.set_layout_engine(None)
    bounds, files = figure.get_tightbbox().padded(0.1), {}
    for extension in extensions:
        figure.savefig(stream := io.BytesIO(), format=extension, bbox_inches=bounds)
        files[extension] = stream.getvalue()
    return files
