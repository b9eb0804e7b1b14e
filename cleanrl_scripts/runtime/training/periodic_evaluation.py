"""--eval-frequency and --stop-at-return: evaluates during training, saves the best model, and stops early."""

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from ..environments.making import Environments
from ..environments.seeding import keeping_random_state
from ..environments.trial import Trial
from ..errors import explaining, say
from ..evaluation.evaluate_policy import Evaluation
from ..evaluation.record_video import VideoRecorder
from ..evaluation.vector_evaluation import VectorEvaluation
from ..policies.policy import Policy
from ..storage.formats import BEST_MODEL
from ..storage.model_files import read_header
from .run import Run


def evaluation_of(
    run: Run, environments: Environments, trial: Trial, env: Any, videos: VideoRecorder | None
) -> Evaluation:
    """A vectorized simulator is played as it is trained on, and a single environment as a user would."""
    args, learner, is_simulated = run.args, run.learner, environments.instance is not None
    as_trained = environments.agent_spaces(args, trial.spaces)[0] if is_simulated else None
    policy = Policy(learner.algorithm, args, learner.agent, trial.spaces, learner.normalizer, as_trained)
    kind = VectorEvaluation if is_simulated else Evaluation
    return kind(args, env, policy, trial.has_step_limit, videos, run.poll_evaluation)


class PeriodicEvaluation:
    """Each plays episodes of its own, and none those of the final evaluation or of --eval."""

    def __init__(self, run: Run, environments: Environments, trial: Trial, stack: ExitStack) -> None:
        self.run, self.args = run, replace(run.args, capture_video=False)
        with keeping_random_state():
            self.env = environments.beside_training(self.args, trial.may_share)
        stack.enter_context(closing(self.env))
        self.evaluation = evaluation_of(run, environments, trial, self.env, videos=None)
        if run.args.resume and (path := run.folder / BEST_MODEL).exists():  # it may be newer than the checkpoint
            with explaining(f"cannot read {path}; delete it"):
                run.record["best"] = read_header(path)["best"]

    def __call__(self) -> bool:
        """Evaluate, and say whether the goal is reached."""
        run, step, algorithm = self.run, self.run.global_step, self.run.learner.algorithm
        with keeping_random_state(), algorithm.framework.set_playing(run.learner.agent, algorithm.networks):
            scores = self.evaluation.play(stream=(4, step))
        run.signals.work()
        mean = float(np.mean(scores.returns))
        run.log(step, {"eval/mean_return": mean} | scores.success_rate("eval/success_rate"))
        run.progress.show("eval", mean)
        if "best" not in run.record or mean >= run.record["best"]["mean_return"]:  # of equals, the longer trained
            header = run.proven_header()
            run.record["best"] = {"step": step, "mean_return": mean}
            run.save_model(BEST_MODEL, header | {"best": run.record["best"]})
        if self.args.stop_at_return is None or mean < self.args.stop_at_return:
            return False
        run.record["stop_reason"] = f"a mean return of {mean:g} reached --stop-at-return {self.args.stop_at_return:g}"
        say(f"stopping at step {step}: {run.record['stop_reason']}")
        return True
