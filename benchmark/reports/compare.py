"""Runs a script at two git revisions, and reports on the two."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..common import git
from ..common.cli import UsageError
from ..common.layout import SWEEP_FOLDER
from ..common.paths import check_folder
from ..launch.command import Command, digest
from ..launch.jobs import Job
from ..launch.sweep import make_jobs, name_failures, runs_dir, unfinished
from ..launch.workers import run_here
from ..reading.filters import Experiment
from ..reading.folders import Folders
from ..reading.groups import collect
from . import rlops

WORKING_TREE = "."


class Version(NamedTuple):
    name: str
    commit: str
    text: bytes


def read_version(command: Command, revision: str) -> Version:
    folder = command.script.parent
    if revision == WORKING_TREE:
        return Version("working tree", git.working_tree(folder)[0], command.read_script())
    commit = git.commit(folder, revision)
    return Version(revision, commit, git.git(folder, "show", f"{commit}:./{command.script.name}"))


def frozen(command: Command, text: bytes, folder: Path) -> Command:
    """The command on a copy of the script, so that the user can go on editing."""
    script = folder / SWEEP_FOLDER / "scripts" / digest(text) / command.script.name
    script.parent.mkdir(parents=True, exist_ok=True)
    if not script.exists() or script.read_bytes() != text:
        script.write_bytes(text)
    launcher = command.start[:-2] if command.start[-2] == "-m" else command.start[:-1]
    return replace(command, start=[*launcher, str(script)], script=script)


def interleave(base: list[Job], head: list[Job], envs: int) -> list[Job]:
    """Each pair runs back to back, and the sides take turns to go first, so a drift in speed favours neither."""
    pairs = enumerate(zip(base, head, strict=True))
    return [job for index, pair in pairs for job in (pair[::-1] if sum(divmod(index, envs)) % 2 else pair)]


def compare(args: argparse.Namespace) -> int:
    rlops.check_output(args)
    command = Command.parse(args.command)
    if command.script.suffix != ".py" or len(command.start) < 2:
        raise UsageError('--command must name a Python script, as in "python cleanrl_scripts/dqn.py"')
    if args.workers == 0:
        raise UsageError("--workers must be 1 or more")
    versions = {"base": read_version(command, args.base), "head": read_version(command, args.head)}
    if versions["base"].text == versions["head"].text:
        print(f"{command.script.name} is the same at both revisions, so any difference is noise.")
    folder, env_ids = runs_dir(args, command), list(dict.fromkeys(args.env_ids))
    # Both tags name both texts, so a new head also reruns its base: runtimes from another hour do not compare.
    key = digest([version.text for version in versions.values()], command.start, command.flags, args.workers or 1)
    check_folder("--runs-dir", folder)
    sides, experiments = [], []
    for side, version in versions.items():
        sides.append(make_jobs(args, frozen(command, version.text, folder), [f"{side}-{key}"], [], version.commit))
        name = sides[-1][0].config["exp_name"]
        text, label = f"{name}?tag={side}-{key}", f"{side} ({version.name})"
        seeds = {"seed": [str(job.seed) for job in sides[-1]]}
        experiments.append(Experiment(text, name, label, [f"{side}-{key}"], settings=seeds, env_ids=env_ids))
    jobs = interleave(sides[0], sides[1], len(env_ids))
    signal_number = run_here(unfinished(jobs), args.workers or 1)
    failed = name_failures(jobs)
    if signal_number:
        return 128 + signal_number
    print(f"Filters for benchmark.rlops: '{experiments[0].text}' '{experiments[1].text}'\n")
    groups = collect(Folders([folder]), experiments, allow_empty=True)
    return rlops.report(groups, [(experiments[1], experiments[0])], args) or (3 if failed else 0)
