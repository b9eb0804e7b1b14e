"""Evaluating the agent of a run that is being trained."""

from typing import Any

from ..environments.making import Environments
from ..environments.trial import Trial
from ..policies.evaluation import Evaluation
from ..policies.policy import Policy
from ..policies.side_by_side import SideBySide
from ..policies.videos import Videos
from .run import Run


def evaluation_of(run: Run, environments: Environments, trial: Trial, env: Any, videos: Videos | None) -> Evaluation:
    """A vectorized simulator is played as it is trained on, and a single environment as a user would."""
    args, learner, is_simulated = run.args, run.learner, environments.instance is not None
    as_trained = environments.agent_spaces(args, trial.spaces)[0] if is_simulated else None
    policy = Policy(learner.algorithm, args, learner.agent, trial.spaces, learner.normalizer, as_trained)
    kind = SideBySide if is_simulated else Evaluation
    return kind(args, env, policy, trial.has_step_limit, videos, run.poll_evaluation)
