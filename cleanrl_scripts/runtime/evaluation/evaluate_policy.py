"""Evaluates a policy in a single environment."""

import itertools
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from ..environments.notes import success_in
from ..environments.scores import OWN_RETURN
from ..environments.seeding import first_seed, seed_globals
from ..errors import fail, warn
from ..flags.definitions import Flags
from ..policies.policy import Policy
from .record_video import VideoRecorder

STEP_LIMIT = 27_000  # for an environment that declares no limit, and so may never end an episode


@dataclass
class EvaluationResult:
    returns: list[float] = field(default_factory=list)
    cut: int = 0  # how many of the episodes were stopped before their end
    successes: list[float] = field(default_factory=list)  # NaN for an episode of which the environment does not say

    def success_rate(self, name: str) -> dict[str, float]:
        """Under this name, or nothing. Some environments give the key only when they succeed."""
        return {} if np.isnan(self.successes).all() else {name: float(np.nan_to_num(self.successes).mean())}


@dataclass
class Evaluation:
    """Episodes are played one after another, since the first to finish side by side would be the short ones."""

    args: Flags
    env: Any
    policy: Policy
    has_step_limit: bool
    videos: VideoRecorder | None = None
    poll: Callable[[], None] = lambda: None  # called before each step

    def play(self, stream: tuple[int, ...] = (1,)) -> EvaluationResult:
        """Each `stream` has episodes of its own."""
        args = self.args
        limit = args.eval_max_steps or (None if self.has_step_limit else STEP_LIMIT)
        seed_globals(args.seed, *stream)
        scores = self.play_all(stream, limit)
        if scores.cut and not args.eval_max_steps:
            warn(
                f"stopped {scores.cut} of the evaluation's episodes after {limit:,} steps; --eval-max-steps moves that"
            )
        return scores

    def play_all(self, stream: tuple[int, ...], limit: int | None) -> EvaluationResult:
        args, scores = self.args, EvaluationResult()
        for episode in range(args.eval_episodes):
            self.poll()
            observation, info = self.env.reset(seed=first_seed(args.seed, *stream) + episode)
            with self.videos.recording(self.env, episode) if self.videos else nullcontext() as video:
                total, ended, success = self.play_on(observation, info, limit, video)
            scores.returns.append(total)
            scores.successes.append(success)
            scores.cut += not ended
        return scores

    def play_on(self, observation: Any, info: dict[str, Any], limit: int | None, video: Any) -> tuple:
        """The return, whether the episode came to its own end, and whether it succeeded."""
        self.policy.reset()
        self.check_finite(observation, 0.0)
        total, ended = 0.0, False
        for _ in itertools.islice(itertools.count(), limit):
            self.poll()
            action = self.policy.for_one(observation, info["action_mask"] if self.args.action_masks else None)
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            self.check_finite(observation, total)
            if video is not None:
                video.append_data(self.env.render())
            ended = bool(terminated or truncated)
            if ended:
                break
        return float(info.get(OWN_RETURN, total)), ended, success_in(info)

    def check_finite(self, observation: Any, total: float) -> None:
        features: Any = gym.spaces.flatten(self.env.observation_space, observation)
        if not math.isfinite(total) or not np.isfinite(features).all():
            fail(f"non-finite {'observation' if math.isfinite(total) else 'reward'} in the evaluation", 1)
