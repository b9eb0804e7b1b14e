"""Makes the environments, the agent, the buffer and the run folder. Nothing is written until the rest is made."""

import random
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithm import Algorithm
from ..demonstrations.load_demonstrations import Demonstrations, load_demonstrations
from ..environments.joining import Joined, close_envs
from ..environments.making import Environments
from ..environments.seeding import seed_torch
from ..environments.simulated import Simulated
from ..environments.simulator_trial import vector_layers
from ..environments.spaces import leaves_of, place_in_flat
from ..environments.trial import Trial, refuse_normalizers
from ..errors import BadInput, say
from ..flags.definitions import Flags
from ..policies.network_checker import NetworkChecker
from ..policies.normalize_observations import Normalizer, fresh_normalizer
from ..storage.checkpoints import Learner
from ..storage.furthest_state import prepare_resume
from ..storage.headers import make_header
from ..storage.model_files import read_model
from ..storage.run_folder import create_folder, lock_folder
from .init_from import start_from
from .make_buffer import make_buffer
from .periodic_evaluation import PeriodicEvaluation
from .resolve_flags import Job
from .resume import resume_run
from .run import Run
from .run_json import copy_script, describe, new_record
from .save_on_stop import rescue
from .signals import SignalHandler


@dataclass(frozen=True)
class Training:
    job: Job
    trial: Trial
    environments: Environments
    run: Run
    envs: gym.vector.VectorEnv
    evaluations: ExitStack  # holds the environment of --eval-frequency
    demonstrations: Demonstrations | None


def shapes_of(space: gym.Space) -> dict[str, Any] | tuple[int, ...] | None:
    parts = {"/".join(map(str, keys)): part.shape for keys, part in leaves_of(space)}
    return parts.get("", parts)


def make_envs(environments: Environments, args: Flags, expected: gym.Space, stack: ExitStack) -> gym.vector.VectorEnv:
    algorithm = environments.algorithm
    random.seed(args.seed)  # here, so that what the checks drew changes nothing
    np.random.seed(args.seed)
    if "torch" not in algorithm.framework.libraries:
        seed_torch(args.seed)
    envs = environments.for_training(args)
    stack.callback(close_envs, envs, abandon=True)
    if shapes_of(envs.single_observation_space) != shapes_of(expected):
        raise BadInput("join_envs changes the shape of observations, unseen by evaluation; do that in make_plain_env")
    if environments.instance and not isinstance(envs.unwrapped, Simulated):
        raise TypeError("join_envs must join its environments with `vectorize`, or --vectorize is lost on it")
    if not args.resume:
        refuse_normalizers(vector_layers(envs), flat=not algorithm.images)
    return envs


def make_normalizer(algorithm: Algorithm, trial: Trial) -> Normalizer | None:
    if algorithm.images or not trial.args.normalize_observations:
        return None
    return fresh_normalizer(gym.spaces.flatdim(trial.spaces.observations) * trial.args.frame_stack)


def load_stored(job: Job, trial: Trial, run: Run, stack: ExitStack) -> None:
    """What --resume and --init-from name. A run that is resumed from step 0 goes back to its source."""
    algorithm, args = job.algorithm, run.args
    if args.init_from:
        run.first_update = algorithm.warm_up(args) + 1
    if job.stored:
        resume_run(run, job.stored, trial.spaces, stack)
    if args.init_from and run.global_step == 0:
        source = job.source or read_model(algorithm, args.init_from, args)
        run.record["init_from"] = start_from(source, run)


def build(job: Job, environments: Environments, trial: Trial, device: str, stack: ExitStack) -> Training:
    """`stack` releases what it opens."""
    algorithm, args = job.algorithm, trial.args
    spaces = environments.agent_spaces(args, trial.spaces)
    buffer, size = make_buffer(algorithm, args, spaces, trial.observation)
    envs = make_envs(environments, args, spaces[0], stack)
    agent = algorithm.agent(args, *spaces, **algorithm.framework.agent_options(args))
    learner = Learner(algorithm, agent, buffer, make_normalizer(algorithm, trial))
    # A run's objects refer to each other, so a program's next run would find these gigabytes still taken.
    stack.callback(setattr, learner, "buffer", None)

    run = Run(args, make_header(algorithm, args, trial.spaces), learner, NetworkChecker(algorithm, args, agent, spaces))
    run.record = new_record(args)
    if isinstance(envs.unwrapped, Joined):
        run.notes = envs.unwrapped.notes
    load_stored(job, trial, run, stack)
    if learner.normalizer and algorithm.shared_statistics:
        places = (place_in_flat(trial.spaces.observations, key) for key in algorithm.shared_statistics)
        learner.normalizer.share_statistics(*places)
    demonstrations = load_demonstrations(algorithm, trial, job.start, job.stored, "demonstrations" in job.chosen)
    if demonstrations:
        demonstrations.add_to_statistics(learner.normalizer)
        run.record["demonstrations"] = demonstrations.summary
    evaluations = stack.enter_context(ExitStack())
    if args.eval_frequency:
        run.evaluation = PeriodicEvaluation(run, environments, trial, evaluations)
    describe(job, run, device)
    if args.track:
        run.wandb_logger.start(args, job.start, run.record, stack)

    run.signals = SignalHandler(stack, partial(rescue, job, run, envs))
    if args.resume:
        prepare_resume(run.folder, run.global_step, run.record)
        say(f"resuming at step {run.global_step}")
    else:
        run.folder = create_folder(args, job.start)
        lock_folder(run.folder, stack, wait_s=10)  # a sweep may be looking at it
    copy_script(run)
    if demonstrations:
        demonstrations.keep(run.folder)
    masks = ", action masks" if args.action_masks else ""
    say(f"device {device}, observations {shapes_of(spaces[0])}{masks}, buffer {size / 1e9:.3g} GB")
    return Training(job, trial, environments, run, envs, evaluations, demonstrations)
