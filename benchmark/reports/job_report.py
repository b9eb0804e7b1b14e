"""Reports on the runs of a baseline's and a candidate's jobs, for `compare` and `tune`."""

import argparse

from ..launch.jobs import Job
from ..reading.filters import Experiment
from ..reading.group_by import CachedSource
from ..reading.local_runs import LocalRuns
from ..reading.select_runs import collect
from . import rlops


def report_sides(sides: dict[str, list[Job]], args: argparse.Namespace) -> int:
    """`sides` has the baseline's jobs and then the candidate's, by label. Returns the exit code.

    A tag could also select earlier runs, of code that has changed since. So each side is given its jobs' own.
    """
    folders = LocalRuns([next(iter(sides.values()))[0].runs_dir])
    selection = CachedSource(folders)
    for label, jobs in sides.items():
        places = {str(job.folder or job.path("json")) for job in jobs}
        env_ids = list(dict.fromkeys(job.env_id for job in jobs))
        experiment = Experiment(label, jobs[0].config["exp_name"], label, env_ids=env_ids)
        selection.runs[experiment] = [run for run in folders.runs if run.location in places]
    baseline, candidate = selection.runs
    return rlops.report(collect(selection, [baseline, candidate], allow_empty=True), [(candidate, baseline)], args)
