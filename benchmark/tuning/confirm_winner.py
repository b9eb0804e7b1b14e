"""Tests a search's winner against a baseline, on seeds that had no part in choosing it."""

import argparse

from ..launch.jobs import Job
from ..launch.paired_runs import run_pairs
from ..reports.job_report import report_sides


def confirm(defaults: list[Job], winner: list[Job], args: argparse.Namespace) -> int:
    seeds = [job.seed for job in winner]
    print(f"\nThe winner against the defaults, on the fresh seeds {min(seeds)} to {max(seeds)}")
    code = run_pairs(defaults, winner, args.workers or 1)
    if code > 128:
        return code
    print()
    return report_sides({"defaults": defaults, "winner": winner}, args) or code
