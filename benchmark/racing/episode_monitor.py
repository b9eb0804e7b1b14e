"""Logs the episodes of a timed run, and says when the run should stop."""

import time
from collections import deque

import numpy as np

from cleanrl_scripts.runtime.loggers.tensorboard_logger import TensorBoardLogger, rows_of

from ..reading.score_kinds import EPISODES


class EpisodeMonitor:
    """A run stops where `--score time-to-target` would find that it has reached the target, or at the deadline."""

    def __init__(self, events: TensorBoardLogger, num_envs: int, target: float, deadline: float) -> None:
        self.events, self.target, self.deadline = events, target, deadline
        self.returns, self.lengths = np.zeros(num_envs), np.zeros(num_envs, int)
        self.latest = deque[float](maxlen=max(EPISODES, num_envs))
        self.global_step, self.has_reached_target = 0, False

    def see(self, rewards: np.ndarray, ended: np.ndarray, idle: np.ndarray) -> None:
        """One vector step. The `idle` environments have spent it on a reset."""
        self.returns += rewards * ~idle
        self.lengths += ~idle
        if ended.any():
            columns = {"charts/episodic_return": self.returns[ended], "charts/episodic_length": self.lengths[ended]}
            self.events.log_rows(rows_of(self.global_step + np.cumsum(~idle)[ended], columns))
            self.latest.extend(self.returns[ended].astype(np.float32).tolist())  # as the event file rounds them
            is_full = len(self.latest) == self.latest.maxlen
            self.has_reached_target = is_full and sum(self.latest) / len(self.latest) >= self.target
            self.returns[ended] = self.lengths[ended] = 0
        self.global_step += int(np.count_nonzero(~idle))

    def continues(self) -> bool:
        return not self.has_reached_target and time.monotonic() < self.deadline
