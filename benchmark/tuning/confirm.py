"""Tests a search's winner against a baseline, on seeds that had no part in choosing it."""

import argparse

from ..launch.jobs import Job
from ..launch.sweep import name_failures, unfinished
from ..launch.workers import run_here
from ..reading.columns import Selection
from ..reading.filters import Experiment
from ..reading.folders import Folders
from ..reading.groups import collect
from ..reports import rlops
from ..reports.compare import interleave


def confirm(defaults: list[Job], winner: list[Job], args: argparse.Namespace) -> int:
    env_ids, seeds = list(dict.fromkeys(job.env_id for job in winner)), [job.seed for job in winner]
    print(f"\nThe winner against the defaults, on the fresh seeds {min(seeds)} to {max(seeds)}")
    jobs = interleave(defaults, winner, len(env_ids))
    signal_number = run_here(unfinished(jobs), args.workers or 1)
    failed = name_failures(jobs)
    if signal_number:
        return 128 + signal_number
    # A tag could also select the runs of an earlier --baseline-command, so each side is given its own.
    selection = Selection(folders := Folders([winner[0].runs_dir]))
    for label, side in (("defaults", defaults), ("winner", winner)):
        places = {str(job.folder or job.path("json")) for job in side}
        experiment = Experiment(label, side[0].config["exp_name"], label, env_ids=env_ids)
        selection.runs[experiment] = [run for run in folders.runs if run.location in places]
    baseline, candidate = selection.runs
    print()
    groups = collect(selection, [baseline, candidate], allow_empty=True)
    return rlops.report(groups, [(candidate, baseline)], args) or (3 if failed else 0)
