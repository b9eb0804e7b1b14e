"""The flags of a report, in openrlbenchmark's old and new spellings."""

import argparse
from typing import Any

from ..common.cli import Parser, at_least
from ..common.output_paths import user_path
from ..stats.tolerance import DEFAULT, FOR_RATES, Tolerance

TIME_UNITS = {"s": 1, "m": 60, "h": 3600}

# Each is spelled --NAME and --pc.NAME.
PLOT_FLAGS: dict[str, dict[str, Any]] = {
    "ncols": {"type": at_least(1), "default": 2, "help": "panels in a row"},
    "ncols-legend": {"type": at_least(1), "default": 2, "help": "legend entries in a row"},
    "xlabel": {"default": "Steps", "help": "label of the step axis"},
    "ylabel": {"default": "Episodic Return", "help": "label of the metric's axis"},
    "max-steps": {"type": at_least(1), "help": "where the step axis ends"},
    "rolling": {"type": at_least(1), "default": 100, "help": "episodes that a curve is smoothed over"},
    "time-unit": {"choices": TIME_UNITS, "default": "m", "help": "unit of runtimes"},
    "cm": {"type": at_least(1, float), "default": 4.0, "help": "width of a panel in inches"},
    "rm": {"type": at_least(1, float), "default": 3.0, "help": "height of a panel in inches"},
    "hspace": {"type": at_least(0, float), "help": "space between rows of panels"},
    "wspace": {"type": at_least(0, float), "help": "space between columns of panels"},
}
# These tune figures that only the real openrlbenchmark draws. `benchmark.export` passes them on.
RLIABLE_FLAGS = [
    "nsubsamples",
    "score-normalization-method",
    "normalized-score-threshold",
    "sample-efficiency-figsize",
    "sample-efficiency-and-walltime-efficiency-method",
    "sample-efficiency-num-bootstrap-reps",
    "performance-profile-num-bootstrap-reps",
    "interval-estimates-num-bootstrap-reps",
    *(
        f"{no}{figure}-plots"
        for figure in ("sample-efficiency", "performance-profile", "aggregate-metrics")
        for no in ("", "no-")
    ),
]


class _KeepForRliable(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        namespace.rliable_flags = [*namespace.rliable_flags, option_string, *values]


def add_selection_flags(parser: Parser) -> None:
    """Which runs to read."""
    repeated: dict[str, Any] = {"nargs": "+", "action": "append"}
    parser.add_argument(
        "--filters", **repeated, required=True, metavar="FILTER", help="'?we=ENTITY&wpn=PROJECT' 'NAME?tag=TAG' ..."
    )
    parser.add_argument("--env-ids", **repeated, default=[], metavar="ID", help="default: all that have runs")
    parser.add_argument(
        "--runs-dir", nargs="+", action="extend", type=user_path, metavar="DIR", help="read these folders, not W&B"
    )
    parser.add_argument("--wandb-entity", default="", help="for a filter without we=")
    parser.add_argument("--wandb-project-name", default="cleanrl", help="for a filter without wpn=")
    parser.add_switch("--scan-history", default=True, help="read every row from W&B (the default), not a sample")
    parser.add_switch("--offline", help="never contact W&B; needs --runs-dir")
    parser.add_switch(
        "--check-empty-runs", default=None, help="exit 2 if an environment has no runs (default, except with --check)"
    )


def add_output_flags(parser: Parser, output: str) -> None:
    """What to write."""
    parser.add_argument(
        "--output-filename", type=user_path, default=output, help=f"path of the files, without extension ({output})"
    )
    parser.add_argument(
        "--metric-last-n-average-window", type=at_least(1), default=100, help="episodes in X.md and X.csv (100)"
    )
    for name, options in PLOT_FLAGS.items():
        parser.add_argument(f"--{name}", f"--pc.{name}", **options)
    parser.add_switch("--sharex", "--pc.sharex", help="give all panels one x range")
    parser.add_switch("--rliable", help="also write the figure of interquartile means")
    flags = [f"--rc.{name}" for name in RLIABLE_FLAGS]
    parser.add_argument(
        *flags, action=_KeepForRliable, nargs="*", dest="rliable_flags", default=[], help=argparse.SUPPRESS
    )


def add_verdict_flags(parser: Parser, runtime: bool = True) -> None:
    """How to judge. Without `runtime`, that is not judged."""
    parser.set_defaults(runtime_tolerance=None, success_tolerance=FOR_RATES, group_by=[], lower_is_better=[])
    for metric, example in [("return", "2.5 for points"), *([("runtime", "30 for seconds")] if runtime else [])]:
        parser.add_argument(
            f"--{metric}-tolerance", type=Tolerance.parse, default=DEFAULT, help=f"such as 10%% (default), or {example}"
        )
    parser.add_switch("--check", help="exit 1 on a regression, 3 if inconclusive or incomplete")


def add_report_flags(parser: Parser) -> None:
    """All the flags of `benchmark.rlops`."""
    add_selection_flags(parser)
    parser.add_argument("--baseline", metavar="TAG", help="the filters with this tag are the baselines")
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("--group-by", **several, metavar="SETTING", help="a column for each value, and a ranking")
    parser.add_argument("--lower-is-better", **several, metavar="METRIC", help="for these, a rise is the regression")
    parser.add_switch("--paired", help="compare each seed with itself, for groups that were run on the same seeds")
    add_verdict_flags(parser)
    parser.add_argument(
        "--success-tolerance",
        type=Tolerance.parse_rate,
        default=FOR_RATES,
        help="for success rates: a difference, such as 0.1 (default), or a share of the baseline, such as 10%%",
    )
    parser.add_switch("--report", help="also write an HTML page, and Markdown for a pull request")
    add_output_flags(parser, output="compare")
