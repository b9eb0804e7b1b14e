"""The `run` that an algorithm's loop talks to: it counts steps, logs, checks numbers and saves."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from .checkpoints import Learner, write_model
from .errors import fail, warn
from .folder import write_record
from .interface import Flags, Script
from .logs import LOG_PERIOD, Logs, Progress
from .signals import Signals
from .stored import CHECKPOINT, MODEL

COUNTERS = ("global_step", "visited", "horizon", "updates", "target_updates", "runtime_s")
FAR_FROM_ONE = 1_000


class Run:
    """After a resume it holds the old counters and generator. `stack` releases what it opens."""

    folder: Path
    progress: Progress
    signals: Signals

    def __init__(self, script: Script, args: Flags, header: dict[str, Any], learner: Learner, stack: ExitStack) -> None:
        self.script, self.args, self.header, self.learner = script, args, header, learner
        self.global_step = self.updates = self.target_updates = 0
        self.visited = 0  # the last step handed to the learner; global_step can overshoot the total, and this cannot
        self.horizon = args.total_timesteps  # schedules keep this length when a run is extended
        self.runtime_s, self.consistent = 0.0, True
        self.rng = np.random.default_rng(args.seed)
        self.losses: dict[str, Any] = {}  # logged under losses/
        self.charts: dict[str, float] = {}  # logged under their own names
        self.returns, self.lengths = np.zeros(args.num_envs), np.zeros(args.num_envs, int)
        self.watchers = [watcher(script, args) for watcher in script.watchers]
        self.record: dict[str, Any] = {}
        self.evaluation: Callable[[], bool] | None = None  # says whether the goal is reached
        self.evaluated = 0  # the step of the last one
        self.minds_scale = getattr(args, "normalize_observations", None) is False
        # After --init-from the loop is told that learning starts at 0, so that it acts with the policy from then on.
        self.first_update = getattr(args, "learning_starts", 0) + 1 if args.init_from else 0
        self.stored_rng: dict[str, Any] | None = None  # a checkpoint's, until the loop has started
        self.logs = Logs(stack)

    @cached_property
    def env_seed(self) -> int:
        """For a loop that does not draw its own. After a resume it is another, so that the episodes are new."""
        return int(self.rng.integers(2**30))

    def start(self) -> None:
        self.save_record("running")
        self.logs.open(self.folder, self.global_step + 1)
        self.progress = Progress(self.args.total_timesteps, self.visited)
        self.logged_step, self.saved_at = self.global_step, time.monotonic()
        self.clock_zero = time.monotonic() - self.runtime_s

    def log(self, step: int, values: dict[str, float]) -> None:
        self.logs.log(step, values)

    def advance(self, rewards: np.ndarray, ended: np.ndarray, *observations: np.ndarray) -> range:
        """Count one vector step and log its episodes. Returns the step numbers that the learner has to visit."""
        self.signals.work()
        self.consistent = False  # until the learner has caught up, nothing may be saved
        self.check_finite("observation", *observations)
        self.check_finite("reward", rewards)
        if self.learner.normalizer:
            self.learner.normalizer.see(observations[0])
        elif self.minds_scale and observations:
            self.check_scale(observations[0])
        self.returns += rewards
        self.lengths += 1
        for index in ended.nonzero()[0].tolist():
            episode = {"charts/episodic_return": self.returns[index], "charts/episodic_length": self.lengths[index]}
            self.log(self.global_step + index + 1, {tag: value.item() for tag, value in episode.items()})
            self.progress.add_episode(float(self.returns[index]))
            self.returns[index] = self.lengths[index] = 0
        for watcher in self.watchers:
            watcher(rewards, ended)
        self.global_step += len(rewards)
        first, self.visited = self.visited + 1, min(self.global_step, self.args.total_timesteps)
        self.progress.move_to(self.visited)
        return range(max(first, self.first_update), self.visited + 1)

    def continues(self) -> bool:
        """Between vector steps: log, save or stop if it is time to, and say whether steps remain."""
        self.signals.work()
        if self.stored_rng:
            self.rng.bit_generator.state, self.stored_rng = self.stored_rng, None
        self.consistent, self.runtime_s = True, time.monotonic() - self.clock_zero
        step, remain = self.global_step, self.global_step < self.args.total_timesteps
        if self.evaluation and step // self.args.eval_frequency > self.evaluated // self.args.eval_frequency:
            if self.evaluation():  # not counted as made, so that a resume finds the goal reached too
                remain = False
            else:
                self.evaluated = step
            self.clock_zero = time.monotonic() - self.runtime_s
        if step > self.logged_step and (step // LOG_PERIOD > self.logged_step // LOG_PERIOD or not remain):
            self.log(step, self.read_losses() | self.charts | {"charts/SPS": step / self.runtime_s})
            self.logged_step = step
        if 0 < self.args.checkpoint_seconds <= time.monotonic() - self.saved_at and not self.signals.number:
            self.save_checkpoint()
            self.save_record("running")
        self.signals.poll("the environment's step" if remain else "")
        return remain

    def poll_evaluation(self) -> None:
        self.signals.poll("the evaluation's step")

    def check_scale(self, observations: np.ndarray) -> None:
        largest = float(np.abs(observations).max())
        self.minds_scale = self.global_step < 100 * len(observations) and largest <= FAR_FROM_ONE
        if largest > FAR_FROM_ONE:
            warn(f"a feature is {largest:.3g} in size, and networks learn best near 1; try --normalize-observations")

    def read_losses(self) -> dict[str, float]:
        losses = {f"losses/{name}": float(value) for name, value in self.losses.items()}
        if not all(map(math.isfinite, losses.values())):
            fail(f"non-finite loss by step {self.global_step}: {losses}; lower the learning rate or the rewards", 1)
        return losses

    def check_finite(self, what: str, *arrays: np.ndarray) -> None:
        for array in arrays:
            if np.count_nonzero(np.isfinite(array)) < array.size:  # faster than all(), on a small array
                self.read_losses()  # a diverged agent can be the cause of the rest
                fail(f"non-finite {what} after step {self.global_step}", 1)

    def counters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in COUNTERS}

    def save_record(self, status: str) -> None:
        self.record |= {"status": status} | self.counters()
        write_record(self.folder, self.record)

    def check_agent(self) -> None:
        self.read_losses()
        if self.learner.has_diverged():
            fail(f"non-finite loss or gradient after step {self.global_step}", 1)

    def save_model(self) -> None:
        self.check_agent()
        if self.args.save_model:
            write_model(self.folder / MODEL, self.header, self.learner.model())

    def save_checkpoint(self) -> None:
        self.save_model()
        state = self.header | {
            "counters": self.counters(),
            "evaluated": self.evaluated,
            "rng": self.stored_rng or self.rng.bit_generator.state,
        }
        self.learner.save(self.folder / CHECKPOINT, state)
        self.saved_at = time.monotonic()

    def load_checkpoint(self) -> None:
        state = self.learner.load(self.folder / CHECKPOINT, self.args)
        vars(self).update({name: state["counters"][name] for name in COUNTERS})
        self.evaluated = state.get("evaluated", 0)
        # What the loop draws as it starts, such as the environments' seed, must not shift the run's own numbers.
        self.rng, self.stored_rng = np.random.default_rng([self.args.seed, 3, self.global_step]), state["rng"]
