"""Makes the report that a set of filters asks for."""

import argparse
import sys
from pathlib import Path

from ..common.cli import UsageError, require
from ..common.paths import check_stem
from ..reading.filters import Experiment, pair_up, parse_filters
from ..reading.folders import Folders
from ..reading.groups import Groups, Source, collect


def require_report_packages() -> None:
    require("reports", "jinja2", "matplotlib", "scipy")


def check_output(args: argparse.Namespace) -> None:
    """What can be said about a report before any run is made or read."""
    require_report_packages()
    check_stem("--output-filename", args.output_filename)
    if args.rliable_flags:
        print(f"Ignoring {' '.join(args.rliable_flags)}, which only benchmark.export uses.", file=sys.stderr)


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
    from ..reading.tracked import WeightsAndBiases

    return WeightsAndBiases(args.scan_history)


def load(args: argparse.Namespace, experiments: list[Experiment], allow_empty: bool) -> Groups:
    """`allow_empty` holds unless the flags say otherwise."""
    if args.check_empty_runs is not None:
        allow_empty = not args.check_empty_runs
    return collect(_source(args, experiments), experiments, allow_empty)


def report(groups: Groups, pairs: list[tuple[Experiment, Experiment]], args: argparse.Namespace) -> int:
    from .report import Report  # needs the packages of the `reports` extra

    result = Report(groups, pairs, args)
    result.print()
    result.write()
    return result.exit_code


def rlops(args: argparse.Namespace) -> int:
    check_output(args)
    experiments = parse_filters(args.filters, args.env_ids)
    pairs = pair_up(experiments, args.baseline)
    if args.check and not pairs:
        raise UsageError("--check has nothing to compare: give a baseline's filter and a candidate's")
    return report(load(args, experiments, allow_empty=args.check), pairs, args)
