"""Runs a whole search: the defaults as a reference, the trials, and the verdict on the winner."""

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cleanrl_scripts.runtime.flags.preset_files import find_preset, read_preset

from ..common import git
from ..common.cli import UsageError, require
from ..common.output_paths import check_folder
from ..launch import grid, script_flags
from ..launch.command import Command
from ..launch.jobs import Job, Point
from ..launch.local_workers import run_here
from ..launch.presets import preset_file, preset_values, values_in, write_preset
from ..launch.sweep import make_jobs, unfinished
from ..reading.run_scores import Result, UnreadableRun
from ..reading.score_kinds import Score
from ..reports import rlops
from .confirm_winner import confirm
from .objective import ReturnRange, result_of


def _jobs(args: argparse.Namespace, command: Command, tag: str, fresh: bool = False) -> list[Job]:
    """On the search's seeds, or on the fresh ones that follow them."""
    seeds = {"start_seed": args.start_seed + args.num_seeds, "num_seeds": args.confirm_seeds} if fresh else {}
    commit = git.working_tree(command.script.parent)[0]
    return make_jobs(argparse.Namespace(**vars(args) | seeds), command, [tag], [], commit)


def _moved(jobs: list[Job], point: Point, tag: str, typed: dict[str, dict[str, str]]) -> list[Job]:
    """A study holds choices without their secrets. `typed` has each flag's choices as they were given."""
    point = tuple((flag, typed[flag].get(value, value)) for flag, value in point)
    if jobs[0].script_has_changed:  # a new job would take the preset as it is now
        raise UsageError(f"{jobs[0].command.script} or its runtime or preset has changed since the study began")
    return [grid.job_at(replace(job, tags=[tag]), point) for job in jobs]


def _shown(flag: str, text: str) -> str:
    """An entry of --space without its secrets."""
    values = grid.split_values(text)
    hidden = list(grid.hidden_values(flag, values))
    return text if hidden == values else ",".join(hidden)


def _scales(jobs: Sequence[Job], score: Score) -> dict[str, ReturnRange]:
    results: dict[str, list[Result]] = {}
    for job in jobs:
        try:
            results.setdefault(job.env_id, []).append(result_of(job))
        except UnreadableRun as error:
            raise UsageError(f"cannot score {job.name}, a baseline run of the untuned --command: {error}") from None
    return {env_id: ReturnRange.of(found, score, env_id) for env_id, found in results.items()}


def _study_name(args: argparse.Namespace, command: Command) -> str:
    default = re.sub(r"[^\w.-]", "_", (command.values("--exp-name") or [command.script.stem])[0])[:40]
    if not re.fullmatch(r"[\w.-]{1,40}", name := default if args.study is None else args.study):
        raise UsageError(f"--study {name!r} must be 1 to 40 letters, digits, dots, hyphens or underscores")
    return name


def _write_winner(path: Path, winner: Command, env_ids: list[str]) -> None:
    """With the flags of any preset that the command has, since a run takes only one."""
    values = preset_values(winner)
    if (name := winner.values("--preset")) and not preset_file(winner):
        declared = re.findall(r'"name": "(\w+)"', winner.script.read_text(encoding="utf-8"))
        values = read_preset(find_preset(name[0], (declared or [winner.script.stem])[-1], env_ids[0]))
    write_preset(path, values | values_in(winner.flags))


def tune(args: argparse.Namespace) -> int:
    require("tune", "optuna")
    from . import run_trials, study_storage
    from .search_space import parse_space, point_of

    rlops.check_output(args)
    command = Command.parse(args.command)
    entries = grid.parse_entries("--space", args.space, "learning-rate=log:1e-4:1e-2")
    typed = {flag: grid.hidden_values(flag, grid.split_values(text)) for flag, text in entries.items()}
    space = parse_space(entries, script_flags.flags_of(command))
    baseline = Command.parse(args.baseline_command, "--baseline-command") if args.baseline_command else command
    score = Score.from_flags(args)
    name, workers = _study_name(args, command), args.workers or 1
    yardstick = _jobs(args, command, f"{name}-yardstick")
    args.runs_dir = yardstick[0].runs_dir
    defaults = _jobs(args, baseline, f"{name}-defaults", fresh=True)
    check_folder("--runs-dir", args.runs_dir)
    script_flags.check_flags(command, space)
    if baseline != command:
        script_flags.check_flags(baseline, ())
    definition = {
        "--command": shlex.join([command.script.name, *command.flags]),
        "text of the script": yardstick[0].script_digest,
        "--env-ids, --num-seeds or --start-seed": [[job.env_id, job.seed] for job in yardstick],
        "--space": {flag: _shown(flag, text) for flag, text in entries.items()},
        "--preset file": yardstick[0].preset or None,
        "--score or --target": None if score.kind == "final" else [score.kind, dict(score.targets)],
    }
    prune = not score.has_target if args.prune is None else args.prune  # pruning judges returns, not how soon they came
    with study_storage.opened(path := args.runs_dir / f"{name}.db", name, args.start_seed, prune) as stored:
        stored.hold_to(definition)
        for trial in stored.study.trials:  # A flag keeps its kind of range, which version 0.1 chose otherwise.
            space |= trial.distributions
        print(f"Study {name}, in {study_storage.url(path)}")
        if not stored.study.user_attrs["scales"]:
            above = "reaches the target" if score.has_target else "beats it"
            print(f"Trials are scored relative to the untuned command. A run that {above} scores above 0.")
            if signal_number := run_here(unfinished(yardstick), workers):
                return 128 + signal_number
            stored.study.set_user_attr("scales", _scales(yardstick, score))
            for job in yardstick:
                stored.note_modules(job.modules)
        scales = {env_id: ReturnRange(*scale) for env_id, scale in stored.study.user_attrs["scales"].items()}
        print("Yardstick:", ", ".join(f"{scale.zero:.6g} on {env_id}" for env_id, scale in scales.items()))
        if code := run_trials.search(
            stored,
            space,
            lambda point: _moved(yardstick, point, f"{name}-trial", typed),
            scales,
            score,
            args.trials,
            workers,
        ):
            return code
        if not (best := run_trials.best_trial(stored.study)):
            raise UsageError("no trial finished all its runs; narrow --space, or raise --trials")
    point = point_of(space, best.params)
    print(f"Best: {run_trials.describe(best, space)}")
    if args.confirm_seeds:
        tag = f"{name}-winner-{best.number}"
        code = confirm(defaults, _moved(_jobs(args, command, tag, fresh=True), point, tag, typed), args)
    winner = grid.at_point(command, point)
    preset = Path(f"{args.output_filename}.toml")
    _write_winner(preset, winner, args.env_ids)
    print(f"\nThe winning flags are in {preset}, for --preset")
    print(f"The winning command:\n{shlex.join(winner.start + winner.flags)}")
    return code
