"""One training run from start to end: build it, train, evaluate, and save what can be saved if it is stopped."""

import os
import random
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib.metadata import version

import gymnasium as gym
import numpy as np

from ..environments.joining import Joined, close_envs, kill_workers
from ..environments.making import Environments
from ..environments.seeding import seed_torch
from ..environments.trial import Trial, refuse_normalizers
from ..environments.workers import WorkerDied
from ..errors import BadInput, Exit, explaining, fail, say, warn
from ..flags.secrets import HIDDEN
from ..policies.evaluation import Evaluation
from ..policies.normalizing import NormalizedAgent, fresh_normalizer
from ..policies.policy import Policy
from ..policies.proof import Prover
from ..policies.videos import Videos
from ..storage.checkpoints import Learner
from ..storage.files import read_model
from ..storage.folder import create_folder, lock_folder
from ..storage.formats import BEST_MODEL, CHECKPOINT, LEARNER
from ..storage.headers import make_header
from ..storage.opening import secret_flags
from ..storage.provenance import local_modules, runtime_digest
from ..storage.source import copies_in
from .buffers import make_buffer
from .job import Job
from .periodic import PeriodicEvaluation
from .resuming import reopen
from .run import LostEvents, Run
from .signals import Signals
from .tracking import tags_of
from .warm_start import start_from

COMPILING_S = 2.0  # a first update that takes longer says why


class Training:
    """Nothing is written to disk until all the rest is built. `stack` releases what it opens."""

    def __init__(self, job: Job, trial: Trial, device: str, stack: ExitStack) -> None:
        self.job, self.trial, self.stack = job, trial, stack
        self.algorithm, self.args = algorithm, args = job.algorithm, trial.args
        self.environments = Environments(algorithm)
        spaces = self.environments.agent_spaces(args, trial.spaces)
        buffer, size = make_buffer(algorithm, args, spaces, trial.observation)
        self.make_envs(spaces[0])
        agent = algorithm.agent(args, *spaces, **algorithm.framework.agent_options(args))
        normalizer = None
        if not algorithm.images and args.normalize_observations:
            normalizer = fresh_normalizer(gym.spaces.flatdim(trial.spaces.observations) * args.frame_stack)
        self.learner = Learner(algorithm, agent, buffer, normalizer)
        # A run's objects refer to each other, so a program's next run would find these gigabytes still taken.
        stack.callback(setattr, self.learner, "buffer", None)

        header = make_header(algorithm, args, trial.spaces)
        self.run = run = Run(args, header, self.learner, Prover(algorithm, args, agent, spaces))
        if isinstance(self.envs.unwrapped, Joined):
            run.own_returns = self.envs.unwrapped.own_returns
        run.record = {"tags": tags_of(args), "wandb_id": os.urandom(8).hex()}
        run.first_update = algorithm.warm_up(args) + 1 if args.init_from else 0
        if job.stored:
            reopen(run, job.stored, trial.spaces, stack)
        if args.init_from and run.global_step == 0:
            run.record["init_from"] = start_from(
                job.source or read_model(algorithm, job.start / args.init_from, args), run
            )
        self.evaluations = stack.enter_context(ExitStack())
        if args.eval_frequency:
            run.evaluation = PeriodicEvaluation(run, trial, self.evaluations)
        self.describe(device)
        if args.track:
            run.tracker.start(args, job.start, run.record, stack)
        run.signals = Signals(stack, self.rescue)
        if not args.resume:
            run.folder = create_folder(args, job.start)
            lock_folder(run.folder, stack, wait_s=10)  # a sweep may be looking at it
        self.copy_script()
        masks = ", action masks" if args.action_masks else ""
        say(f"device {device}, observations {spaces[0].shape}{masks}, buffer {size / 1e9:.3g} GB")

    def make_envs(self, expected: gym.Space) -> None:
        args = self.args
        random.seed(args.seed)  # here, so that what the checks drew changes nothing
        np.random.seed(args.seed)
        if "torch" not in self.algorithm.framework.libraries:
            seed_torch(args.seed)
        self.envs = self.environments.for_training(args)
        self.stack.callback(lambda: close_envs(self.envs, abandon=True))
        if self.envs.single_observation_space.shape != expected.shape:
            raise BadInput(
                "join_envs changes the shape of observations, unseen by evaluation; do that in make_plain_env"
            )
        layers = [self.envs]
        while isinstance(layers[-1], gym.vector.VectorWrapper):
            layers.append(layers[-1].env)
        if not args.resume:
            refuse_normalizers(layers, flat=not self.algorithm.images)

    def describe(self, device: str) -> None:
        """Bring the record up to date, and keep what it says of how the run began."""
        run, algorithm = self.run, self.algorithm
        libraries = (*algorithm.framework.libraries, "numpy", "gymnasium", *["ale-py"] * bool(algorithm.images))
        began_with = {"algorithm": run.record.get("algorithm", run.header["algorithm"])}
        config = run.record.get("config", {}) | run.header["config"]  # with the flags that only an earlier script had
        run.record |= run.header | began_with | {"config": config, "device": device, "runtime": runtime_digest()}
        run.record |= {"versions": {name: version(name) for name in libraries}}
        run.record |= {"eval_returns": [], "eval_cut": 0, "stop_reason": None}
        then, now = run.record.get("modules", {}), local_modules(self.job.start, algorithm.flags.__module__)
        if changed := [name for name in then.keys() & now.keys() if then[name]["sha256"] != now[name]["sha256"]]:
            warn(f"these modules have changed since the run began: {', '.join(sorted(changed))}")
        run.record["modules"] = now | then

    def copy_script(self) -> None:
        """The one that begins the run, and any other that carries it on."""
        algorithm, folder, known = self.algorithm, self.run.folder, self.run.header["algorithm"]
        name = algorithm.file.stem if algorithm.file else algorithm.name
        if self.args.resume:
            if known not in self.run.record.get("resumed_with", []) or known in copies_in(folder):
                return
            name += f"_{known}"
        if algorithm.source:
            with explaining(f"cannot write to {folder}; check --runs-dir"):
                (folder / f"{name}.py").write_text(algorithm.source, encoding="utf-8")

    def tell_of_compiling(self, over: threading.Event) -> None:
        run, first_update, seen = self.run, self.run.updates, -1
        while not over.wait(COMPILING_S / 2) and run.updates <= first_update + 2:
            if seen == run.global_step and not run.consistent:
                say("compiling: the first updates take a while", sys.stderr)
                return
            seen = run.global_step

    def train(self, loop: Callable) -> None:
        run, learner, over = self.run, self.learner, threading.Event()
        run.start(self.stack)
        with closing(run.progress), ExitStack() as stack:
            if self.algorithm.framework.compiles(self.args):
                stack.callback(over.set)
                threading.Thread(target=self.tell_of_compiling, args=[over], daemon=True).start()
            run.signals.poll("the environment's reset")
            args, agent = self.args, learner.agent
            if args.init_from and self.algorithm.warm_up(args):  # so that the loop acts with the policy from the start
                args = replace(args, learning_starts=0)
            if learner.normalizer:
                agent = NormalizedAgent(agent, learner.normalizer, self.algorithm.normalized)
            loop(args, self.envs, agent, learner.buffer, run)
        run.signals.work()
        run.save_checkpoint(CHECKPOINT if self.args.keep_checkpoint else LEARNER)
        run.signals.poll("the environments to close")
        self.evaluations.close()
        close_envs(self.envs)  # some simulators allow only so many copies at a time

    def finish(self) -> None:
        run, args, learner = self.run, self.args, self.learner
        videos = Videos(run.folder, f"seed{args.seed}") if args.capture_video else None
        policy = Policy(self.algorithm, args, learner.agent, self.trial.spaces, learner.normalizer)
        playing = self.algorithm.framework.set_playing(learner.agent, self.algorithm.networks)
        with playing, closing(self.environments.for_evaluation(args)) as env:
            scores = Evaluation(args, env, policy, self.trial.has_step_limit, videos, run.poll_evaluation).play()
        run.signals.work()
        returns = scores.returns
        for index, value in enumerate(returns):
            run.log(run.global_step + index + 1, {"eval/episodic_return": value})
        run.check_events()
        run.tracker.log_videos(run.global_step + len(returns), videos.paths if videos else [])
        modules = local_modules(self.job.start, self.algorithm.flags.__module__) | run.record["modules"]
        run.record |= {"eval_returns": returns, "eval_cut": scores.cut, "modules": modules}
        run.save_record("finished")
        (run.folder / (LEARNER if args.keep_checkpoint else CHECKPOINT)).unlink(missing_ok=True)
        folder = self.job.shown(run.folder)
        if returns:
            say(f"evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes")
        if best := run.record.get("best"):
            say(f"best model: {folder / BEST_MODEL}, from step {best['step']}; --eval scores it on fresh episodes")
        say(f"run folder: {folder}")

    def save_for_resume(self) -> None:
        self.run.save_checkpoint()
        secrets = secret_flags(self.args)
        command = self.algorithm.command({"resume": str(self.job.shown(self.run.folder))} | secrets)
        fill_in = f"fill in each {HIDDEN}, and " if secrets else ""
        say(f"checkpoint saved at step {self.run.global_step}; {fill_in}resume with: {command}", sys.stderr)

    def rescue(self) -> None:
        """Called on another thread, while the main one hangs in an environment."""
        try:
            if self.run.record["status"] == "running":
                self.save_for_resume()
                self.run.save_record("interrupted")
        finally:
            kill_workers(self.envs)

    def execute(self, loop: Callable) -> None:
        run = self.run
        try:
            self.train(loop)
            self.finish()
        except BaseException as error:
            status, hung = "failed", run.signals.announced
            run.signals.work()
            try:
                if run.consistent and not isinstance(error, Exit):
                    self.save_for_resume()
                    if run.signals.number:  # also when it reached the workers, and their death came first
                        status = "interrupted"
                        raise Exit(128 + run.signals.number) from None
                    if isinstance(error, SystemExit):
                        raise RuntimeError("the environment called sys.exit") from error
                    if isinstance(error, WorkerDied | LostEvents):
                        fail(error, 1)
                raise
            finally:
                run.save_record(status)
                run.signals.waiting_for = "the environments to close"
                with suppress(KeyboardInterrupt):
                    close_envs(self.envs, abandon=hung)
                run.signals.work()
