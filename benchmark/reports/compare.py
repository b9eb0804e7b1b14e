"""Reports on a command at two git revisions."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ..common.cli import UsageError
from ..common.output_paths import check_folder
from ..common.run_files import SWEEP_FOLDER
from ..launch.code_hashes import digest
from ..launch.command import Command
from ..launch.git_revisions import Revision
from ..launch.jobs import Job
from ..launch.paired_runs import run_pairs
from ..launch.sweep import make_jobs, runs_dir
from . import rlops
from .job_report import report_sides


def compare(args: argparse.Namespace) -> int:
    rlops.check_output(args)
    command = Command.parse(args.command)
    if command.script.suffix != ".py" or len(command.start) < 2:
        raise UsageError('--command must name a Python script, as in "python cleanrl_scripts/dqn.py"')
    args.runs_dir = runs_dir(args, command)
    check_folder("--runs-dir", args.runs_dir)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        base, head = (Revision(getattr(args, side), command, scratch / side) for side in ("base", "head"))
        if base.digests == head.digests:
            print("The tracked files are the same at both revisions, so any difference is noise.")
        # Both tags name both sides, so a new head also reruns its base: runtimes from another hour do not compare.
        key = digest(base.digests, head.digests, command.start, command.flags, args.workers or 1)
        base_jobs, head_jobs = _jobs(args, base, f"base-{key}", stack), _jobs(args, head, f"head-{key}", stack)
        code = run_pairs(base_jobs, head_jobs, args.workers or 1)
        if code > 128:
            return code
        for file in sorted(base.outside_modules(base_jobs) | head.outside_modules(head_jobs)):
            print(f"{file} is in neither revision, so it is not compared.")
        name = base_jobs[0].config["exp_name"]
        print(f"Filters for benchmark.rlops: '{name}?tag=base-{key}' '{name}?tag=head-{key}'\n")
        return report_sides({f"base ({base.name})": base_jobs, f"head ({head.name})": head_jobs}, args) or code


def _jobs(args: argparse.Namespace, revision: Revision, tag: str, stack: ExitStack) -> list[Job]:
    jobs = make_jobs(args, revision.command, [tag], [], revision.commit)
    args.runs_dir.mkdir(parents=True, exist_ok=True)
    if args.runs_dir == Path("runs").absolute():
        revision.share_runs()
    stack.callback(revision.keep_written, args.runs_dir / SWEEP_FOLDER / "written" / tag)
    return jobs
