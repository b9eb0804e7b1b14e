"""--demonstrations: recorded episodes in a second buffer of the script's own, from which each batch takes a share."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym

from ..environments.making import Environments
from ..environments.seeding import keeping_random_state
from ..environments.trial import Trial
from ..errors import BadInput, explaining, say, warn
from ..flags.groups import DemonstrationFlags, Flags
from ..flags.values import is_implied
from ..memory import check_memory
from ..storage.datasets import open_data_set
from ..storage.demonstrated import Steps, read_steps, write_steps
from ..storage.formats import DEMONSTRATIONS
from .job import Job
from .mixing import MixedBuffer
from .playback import as_steps
from .run import Run
from .same_task import check_same_spaces, check_same_task, own_spec

BYTES_FOR_A_FEATURE = 24  # at the least: as it was read, and twice each in the steps and in the buffer


@dataclass
class Demonstrations:
    args: Flags
    buffer: Any  # no checkpoint holds it, since it never changes
    unsaved: Steps | None  # until the run's folder has its copy

    def keep(self, folder: Path) -> None:
        if self.unsaved:
            write_steps(folder / DEMONSTRATIONS, self.unsaved)
        self.unsaved = None

    def mixed_with(self, buffer: Any) -> MixedBuffer:
        return MixedBuffer(buffer, self.buffer, self.args.batch_size, self.args.demonstration_share)


def from_data_set(job: Job, trial: Trial) -> Steps:
    args = trial.args
    data_set = open_data_set(str(args.demonstrations), job.start)
    check_same_spaces(data_set, trial.spaces)
    check_same_task(data_set, own_spec(Environments(job.algorithm), trial))
    features = gym.spaces.flatdim(trial.spaces.observations) * args.frame_stack
    check_memory("--demonstrations", data_set.steps * features * BYTES_FOR_A_FEATURE, "use fewer episodes")
    episodes = data_set.episodes()
    try:
        return as_steps(job.algorithm, args, trial.spaces, episodes)
    except BadInput as error:
        raise BadInput(f"{data_set.problem} ({error})") from None


def of_resumed_run(job: Job, trial: Trial, run: Run) -> Steps:
    """From the run's copy. A stored path is never followed, since the run may be someone else's."""
    path, noted = run.folder / DEMONSTRATIONS, run.record.get("demonstrations")
    flags = {"resume": job.args.resume, "demonstrations": job.args.demonstrations}
    again = f"read the data set again with: {job.algorithm.command(flags)}"
    if path.exists():
        with explaining(f"cannot load {path}; restore it, or delete it and {again}"):
            steps = read_steps(path)
            if steps.summary() != noted:
                raise BadInput("these are not the demonstrations that the run began with")
        return steps
    if "demonstrations" not in job.chosen:
        raise BadInput(f"{path} is missing; restore it, or {again}")
    steps = from_data_set(job, trial)
    if steps.summary() != noted:
        raise BadInput(f"--demonstrations {job.args.demonstrations} has changed since the run began; restore {path}")
    return steps


def load_demonstrations(job: Job, trial: Trial, run: Run) -> Demonstrations | None:
    algorithm, args = job.algorithm, trial.args
    if not issubclass(algorithm.flags, DemonstrationFlags):
        return None
    if args.demonstrations is None:
        if not is_implied(args, "demonstration_share"):
            warn("--demonstration-share does nothing without --demonstrations")
        return None
    if not (algorithm.demonstrate and algorithm.buffer and algorithm.learns_from == "replay"):
        raise BadInput('--demonstrations needs the script to learn from "replay", and to declare "demonstrate"')
    if args.demonstration_share and not round(args.demonstration_share * args.batch_size):
        raise BadInput(f"--demonstration-share is less than one step in a batch of {args.batch_size}; raise it")

    with keeping_random_state():
        steps = of_resumed_run(job, trial, run) if args.resume else from_data_set(job, trial)
        spaces = Environments(algorithm).agent_spaces(args, trial.spaces)
        buffer = algorithm.buffer(replace(args, num_envs=1, buffer_size=len(steps)), *spaces)
        for step in steps:
            algorithm.demonstrate(buffer, step)
    normalizer = run.learner.normalizer
    if normalizer and not normalizer.count and args.demonstration_share:
        normalizer.see(steps.arrays["observations"])  # or states that only they reach would all be clipped alike
    run.record["demonstrations"] = summary = steps.summary()
    mean = steps.arrays["rewards"].sum() / summary["episodes"]
    say(f"demonstrations: {summary['episodes']:,} episodes, {len(steps):,} steps, mean return {mean:.1f}")
    is_kept = args.resume and (run.folder / DEMONSTRATIONS).exists()
    return Demonstrations(args, buffer, None if is_kept else steps)
