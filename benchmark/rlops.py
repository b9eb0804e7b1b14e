"""Compares tagged runs, and says whether the candidate learns worse or runs slower than its baseline.

    python -m benchmark.rlops --runs-dir runs --filters 'dqn?tag=main' 'dqn?tag=my-change' --report --check

It takes openrlbenchmark's filters and flags. Without --runs-dir it reads Weights & Biases.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .cli import Parser, UsageError, exit_with, require
from .filters import Experiment, pair_up, parse_filters
from .folders import Folders
from .groups import Groups, Source, collect
from .options import add_output_flags, add_selection_flags, add_verdict_flags


def require_report_packages() -> None:
    require("reports", "jinja2", "matplotlib", "scipy")


def _source(args: argparse.Namespace, experiments: list[Experiment]) -> Source:
    if args.runs_dir:
        if any(experiment.user for experiment in experiments):
            print("Run folders record no user, so user= is ignored.", file=sys.stderr)
        return Folders([Path(folder) for folder in args.runs_dir])
    if args.offline:
        raise UsageError("--offline reads run folders: add --runs-dir")
    for experiment in experiments:
        experiment.entity = experiment.entity or args.wandb_entity
        experiment.project = experiment.project or args.wandb_project_name
        if not experiment.entity:
            raise UsageError("add --runs-dir to read run folders, or start --filters with '?we=ENTITY&wpn=PROJECT'")
    require("wandb", "wandb")
    from .tracked import WeightsAndBiases

    return WeightsAndBiases(args.scan_history)


def load(args: argparse.Namespace, experiments: list[Experiment], allow_empty: bool) -> Groups:
    """`allow_empty` holds unless the flags say otherwise."""
    if args.check_empty_runs is not None:
        allow_empty = not args.check_empty_runs
    return collect(_source(args, experiments), experiments, allow_empty)


def report(groups: Groups, pairs: list[tuple[Experiment, Experiment]], args: argparse.Namespace) -> int:
    from .report import Report  # needs the packages of the `reports` extra

    if args.rliable_flags:
        print(f"Ignoring {' '.join(args.rliable_flags)}, which only benchmark.export uses.", file=sys.stderr)
    result = Report(groups, pairs, args)
    result.print()
    result.write()
    return result.exit_code


def rlops(args: argparse.Namespace) -> int:
    require_report_packages()
    experiments = parse_filters(args.filters, args.env_ids)
    pairs = pair_up(experiments, args.baseline)
    if args.check and not pairs:
        raise UsageError("--check has nothing to compare: give a baseline's filter and a candidate's")
    return report(load(args, experiments, allow_empty=args.check), pairs, args)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__)
    add_selection_flags(parser)
    parser.add_argument("--baseline", metavar="TAG", help="the filters with this tag are the baselines")
    parser.add_switch("--paired", help="compare each seed with itself, for groups that were run on the same seeds")
    add_verdict_flags(parser)
    parser.add_switch("--report", help="also write an HTML page, and Markdown for a pull request")
    add_output_flags(parser, output="compare")
    exit_with(rlops, parser.parse(argv))


if __name__ == "__main__":
    main()
