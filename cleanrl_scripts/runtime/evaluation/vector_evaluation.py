"""Evaluates a policy in a vectorized simulator."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..environments.notes import successes_in
from ..environments.scores import OWN_RETURN
from ..environments.seeding import first_seed
from ..errors import fail
from .evaluate_policy import Evaluation, EvaluationResult


@dataclass
class VectorEvaluation(Evaluation):
    """Each round resets the simulator, and plays the first episode of each environment to its end.

    Which episodes count is settled before they are played, so short ones are not favoured.
    """

    def play_all(self, stream: tuple[int, ...], limit: int | None) -> EvaluationResult:
        args, scores = self.args, EvaluationResult()
        for first in range(0, args.eval_episodes, args.num_envs):
            self.poll()
            observations, _ = self.env.reset(seed=first_seed(args.seed, *stream) + first)
            self.play_round(observations, min(args.num_envs, args.eval_episodes - first), limit, scores)
        return scores

    def play_round(self, observations: Any, count: int, limit: int | None, scores: EvaluationResult) -> None:
        playing = np.arange(self.args.num_envs) < count
        returns, successes = np.zeros(len(playing)), np.full(len(playing), np.nan)
        self.policy.reset()
        for _ in itertools.islice(itertools.count(), limit):
            self.poll()
            if isinstance(observations, np.ndarray) and not np.isfinite(observations).all():
                fail("non-finite observation in the evaluation", 1)
            observations, rewards, terminated, truncated, info = self.env.step(self.policy(observations))
            returns = np.where(playing, info.get(OWN_RETURN, returns + rewards), returns)
            if not np.isfinite(returns).all():
                fail("non-finite reward in the evaluation", 1)
            ending = playing & (terminated | truncated)
            if ending.any():
                successes[ending] = successes_in(info["final_info"], len(playing))[ending]
                playing &= ~ending
            if not playing.any():
                break
        scores.returns += returns[:count].tolist()
        scores.successes += successes[:count].tolist()
        scores.cut += int(playing.sum())
