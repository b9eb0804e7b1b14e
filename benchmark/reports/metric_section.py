"""Collects the tables and figures that a report shows for one logged metric."""

import argparse
import re
from collections.abc import Callable

from matplotlib.figure import Figure

from ..reading.success_rates import TRAINING_SUCCESS
from ..stats.interquartile_mean import interquartile_means
from ..stats.metrics import Metric, span_of
from ..stats.ranking import rank
from . import figures, tables
from .flags import PLOT_FLAGS

RESAMPLES = 2000
Drawing = tuple[Callable[[], Figure], str | None]  # with the suffix of its files, if it gets any


class MetricSection:
    def __init__(self, metric: Metric, is_first: bool, args: argparse.Namespace) -> None:
        """The first metric has openrlbenchmark's file names, and --ylabel. The others' files are named after them."""
        self.metric, groups, default = metric, metric.groups, PLOT_FLAGS["ylabel"]["default"]
        own_title = default if metric.name == "return" else metric.name
        self.title = args.ylabel if is_first and args.ylabel != default else own_title
        self.suffix = "" if is_first else "_" + re.sub(r"\W", "_", metric.name)
        self.span, window = span_of(metric.name), metric.window(args.rolling)
        self.args = argparse.Namespace(**vars(args) | {"ylabel": self.title, "rolling": window})
        self.aggregates = interquartile_means(groups, window, RESAMPLES, metric.lower_is_better, metric.is_rate)
        self.places = rank(metric, window) if args.group_by else []
        self.rows = "episodes" if metric.name in ("return", TRAINING_SUCCESS) or "episod" in metric.name else "values"
        self.means = tables.score_table(groups, self.title, self.span)
        self.aggregate = tables.aggregate_table(self.aggregates, self.title, self.span)
        self.ranking = tables.ranking_table(self.places, groups, self.title, self.span)
        self.seeds = tables.seed_table(groups, args.time_unit, self.title, self.span)

    def drawings(self) -> dict[str, Drawing]:
        groups, args, suffix = self.metric.groups, self.args, self.suffix
        return {
            "steps": (lambda: figures.curves(groups, args, against_time=False), suffix),
            "time": (lambda: figures.curves(groups, args, against_time=True), f"{suffix}-time"),
            "aggregate": (
                lambda: figures.interquartile(self.aggregates),
                f"{suffix}_aggregate" if args.rliable else None,
            ),
            "seeds": (lambda: figures.seeds(groups, args, self.span), None),
        }
