"""One training run from start to end: build it, train, evaluate, and save what can be saved if it is stopped."""

import os
import random
import shlex
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .checkpoints import Learner
from .errors import BadInput, Exit, explaining, say
from .evaluation import evaluate
from .folder import create_folder, lock_folder, tags_of
from .interface import Flags, Script
from .memory import make_buffer
from .normalizing import NormalizedAgent, fresh_normalizer
from .periodic import PeriodicEvaluation
from .policies import agent_spaces, make_agent, policy_of
from .run import Run
from .signals import Signals
from .source import source_of, warn_of_another_algorithm
from .stored import BEST_MODEL, CHECKPOINT, make_header, read_record
from .warm_start import start_from
from .workers import close_envs, kill_workers

COMPILING_S = 2.0  # a first update that takes longer says why


class Training:
    """`env` gives the spaces, and showed `observation`. Nothing is written to disk until all the rest is built."""

    def __init__(self, script: Script, args: Flags, device: str, env: Any, observation: Any, stack: ExitStack) -> None:
        self.script, self.args = script, args
        spaces = agent_spaces(script, args, env)
        self.buffer, size = make_buffer(script, args, spaces, observation)
        random.seed(args.seed)  # here, so that what the checks drew changes nothing
        np.random.seed(args.seed)
        self.envs = script["make_envs"](args)
        stack.callback(lambda: close_envs(self.envs, abandon=True))
        if self.envs.single_observation_space.shape != spaces[0].shape:
            raise BadInput("make_envs changes the shape of observations, unseen by evaluation; do that in make_env")
        self.agent = make_agent(script, args, env)
        header = make_header(script, args, env)
        features = gym.spaces.flatdim(env.observation_space) if getattr(args, "normalize_observations", False) else 0
        self.learner = Learner(script, self.agent, self.buffer, fresh_normalizer(features) if features else None)
        stack.callback(self.drop_buffer)
        self.run = run = Run(script, args, header, self.learner, stack)

        run.record = {"tags": tags_of(args), "wandb_id": os.urandom(8).hex()}
        if args.resume:
            self.reopen(Path(args.resume), env, stack)
        if args.init_from and run.global_step == 0:
            run.record["init_from"] = start_from(script, args, self.learner, env)
        if args.eval_frequency:
            run.evaluation = PeriodicEvaluation(run, stack)
        libraries = (*script.framework.libraries, "numpy", "gymnasium", *script.view.libraries)
        versions = {name: version(name) for name in libraries}
        began_with = {"algorithm": run.record.get("algorithm", header["algorithm"])}
        run.record |= (
            header | began_with | {"device": device, "versions": versions, "eval_returns": [], "stop_reason": None}
        )
        if args.track:
            run.logs.start_wandb(args, run.record)
        run.signals = Signals(stack, self.rescue)
        if not args.resume:
            run.folder = create_folder(args)
            lock_folder(run.folder, stack, wait_s=10)  # a sweep may be looking at it
            self.copy_script()
        say(f"device {device}, observations {spaces[0].shape}, buffer {size / 1e9:.3g} GB")

    def drop_buffer(self) -> None:
        """A run's objects refer to each other, so a program's next run would find these gigabytes still taken."""
        self.buffer = self.learner.buffer = None

    def copy_script(self) -> None:
        if source := source_of(self.script):
            name = Path(self.script.names.get("__file__", f"{self.script.name}.py")).name
            with explaining(f"cannot write to {self.run.folder}; check --runs-dir"):
                (self.run.folder / name).write_text(source, encoding="utf-8")

    def reopen(self, folder: Path, env: Any, stack: ExitStack) -> None:
        run, total = self.run, self.args.total_timesteps
        lock_folder(folder, stack)
        run.folder = folder
        old_args, run.record = read_record(self.script, str(folder), env, self.args)
        warn_of_another_algorithm(self.script, folder, run.record)
        for leftover in folder.glob("*.partial"):
            leftover.unlink()
        if (folder / CHECKPOINT).exists():
            run.load_checkpoint()
        elif run.record["status"] == "finished":
            raise BadInput(f"{folder} has finished; only a run with --keep-checkpoint can be extended")
        if total != old_args.total_timesteps and total <= run.global_step:
            raise BadInput(f"--total-timesteps must be above the {run.global_step} steps that the run has made")

    def tell_of_compiling(self, over: threading.Event) -> None:
        run, first_update, seen = self.run, self.run.updates, -1
        while not over.wait(COMPILING_S / 2) and run.updates <= first_update + 2:
            if seen == run.global_step and not run.consistent:
                say("compiling: the first updates take a while", sys.stderr)
                return
            seen = run.global_step

    def train(self, loop: Callable) -> None:
        run, over = self.run, threading.Event()
        run.start()
        with closing(run.progress), ExitStack() as stack:
            if self.script.framework.compiles(self.args):
                stack.callback(over.set)
                threading.Thread(target=self.tell_of_compiling, args=[over], daemon=True).start()
            run.signals.poll("the environment's reset")
            args = replace(self.args, learning_starts=0) if run.first_update > 1 else self.args
            agent = NormalizedAgent(self.agent, self.learner.normalizer) if self.learner.normalizer else self.agent
            loop(args, self.envs, agent, self.buffer, run)
        run.signals.work()
        if self.args.keep_checkpoint:
            run.save_checkpoint()
        else:
            run.save_model()
        run.signals.poll("the environments to close")
        close_envs(self.envs)  # some simulators allow only so many copies at a time

    def finish(self) -> None:
        run, args = self.run, self.args
        with closing(self.script["make_eval_env"](args)) as env:
            policy = policy_of(self.script, args, self.agent, env, self.learner.normalizer)
            returns = evaluate(args, env, policy, run.folder, run.poll_evaluation)
        run.signals.work()
        run.record["eval_returns"] = returns
        for index, value in enumerate(returns):
            run.log(run.global_step + index + 1, {"eval/episodic_return": value})
        run.save_record("finished")
        if not args.keep_checkpoint:
            (run.folder / CHECKPOINT).unlink(missing_ok=True)
        if returns:
            say(f"evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes")
        if best := run.record.get("best"):
            say(f"best model: {run.folder / BEST_MODEL}, from step {best['step']}; --eval scores it on fresh episodes")
        say(f"run folder: {run.folder}")

    def save_for_resume(self) -> None:
        self.run.save_checkpoint()
        folder, file = str(self.run.folder), self.script.names.get("__file__")
        command = shlex.join([sys.executable, file, "--resume", folder]) if file else f"main(Args(resume={folder!r}))"
        say(f"checkpoint saved at step {self.run.global_step}; resume with: {command}", sys.stderr)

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
                raise
            finally:
                run.save_record(status)
                run.signals.waiting_for = "the environments to close"
                with suppress(KeyboardInterrupt):
                    close_envs(self.envs, abandon=hung)
                run.signals.work()
