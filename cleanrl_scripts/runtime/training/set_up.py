"""Makes the environments, the agent, the buffer and the run folder. Nothing is written until the rest is made."""

import random
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np

from ..algorithm import Algorithm
from ..demonstrations.load_demonstrations import Demonstrations, load_demonstrations
from ..environments.env_checker import EnvReport, shapes_of
from ..environments.env_factory import EnvFactory
from ..environments.seeding import seed_torch
from ..environments.sources.source import Source
from ..environments.spaces import place_in_flat
from ..errors import say
from ..flags.definitions import Flags
from ..memory_limit import as_size
from ..policies.network_checker import NetworkChecker
from ..policies.normalize_observations import Normalizer, fresh_normalizer
from ..storage.checkpoints import Learner
from ..storage.furthest_state import prepare_resume
from ..storage.headers import make_header
from ..storage.model_files import read_model
from ..storage.run_folder import create_folder, lock_folder
from .init_from import start_from
from .make_buffer import make_buffer
from .num_envs_advice import advise_on_num_envs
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
    report: EnvReport
    factory: EnvFactory
    run: Run
    envs: gym.vector.VectorEnv
    evaluations: ExitStack  # holds the environment of --eval-frequency
    demonstrations: Demonstrations | None


def make_envs(factory: EnvFactory, args: Flags, stack: ExitStack) -> gym.vector.VectorEnv:
    random.seed(args.seed)  # here, so that what the checks drew changes nothing
    np.random.seed(args.seed)
    if "torch" not in factory.algorithm.framework.libraries:
        seed_torch(args.seed)
    return stack.enter_context(closing(factory.make_envs(args)))


def make_normalizer(algorithm: Algorithm, report: EnvReport) -> Normalizer | None:
    if algorithm.images or not report.args.normalize_observations:
        return None
    return fresh_normalizer(gym.spaces.flatdim(report.spaces.observations) * report.args.frame_stack)


def load_stored(job: Job, report: EnvReport, run: Run, stack: ExitStack) -> None:
    """What --resume and --init-from name. A run that is resumed from step 0 goes back to its source."""
    algorithm, args = job.algorithm, run.args
    if args.init_from:
        run.first_update = algorithm.warm_up(args) + 1
    if job.stored:
        resume_run(run, job.stored, report.spaces, stack)
    if args.init_from and run.global_step == 0:
        source = job.source or read_model(algorithm, args.init_from, args)
        run.record["init_from"] = start_from(source, run)


def build(job: Job, factory: EnvFactory, report: EnvReport, device: str, stack: ExitStack) -> Training:
    """`stack` releases what it opens."""
    algorithm, args = job.algorithm, report.args
    spaces = factory.agent_spaces(args, report.spaces)
    buffer, size = make_buffer(algorithm, args, spaces, report.observation)
    envs = make_envs(factory, args, stack)
    agent = algorithm.agent(args, *spaces, **algorithm.framework.agent_options(args))
    learner = Learner(algorithm, agent, buffer, make_normalizer(algorithm, report))
    # A run's objects refer to each other, so a program's next run would find these gigabytes still taken.
    stack.callback(setattr, learner, "buffer", None)

    run = Run(
        args, make_header(algorithm, args, report.spaces), learner, NetworkChecker(algorithm, args, agent, spaces)
    )
    run.record = new_record(args)
    if isinstance(envs.unwrapped, Source):
        run.statistics = envs.unwrapped.statistics
    load_stored(job, report, run, stack)
    if learner.normalizer and algorithm.shared_statistics:
        places = (place_in_flat(report.spaces.observations, key) for key in algorithm.shared_statistics)
        learner.normalizer.share_statistics(*places)
    demonstrations = load_demonstrations(algorithm, report, job.start, job.stored, "demonstrations" in job.chosen)
    if demonstrations:
        demonstrations.add_to_statistics(learner.normalizer)
        run.record["demonstrations"] = demonstrations.summary
    evaluations = stack.enter_context(ExitStack())
    if args.eval_frequency:
        run.evaluation = PeriodicEvaluation(run, factory, report.may_share, evaluations)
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
    say(f"device {device}, observations {shapes_of(spaces[0])}{masks}, buffer {as_size(size)}")
    advise_on_num_envs(algorithm, args, report.step_limit)
    return Training(job, report, factory, run, envs, evaluations, demonstrations)
