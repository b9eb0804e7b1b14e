"""--eval-frequency and --stop-at-return: evaluations during training, and the best model among them."""

import json
import random
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors

from .checkpoints import write_model
from .errors import explaining, say
from .evaluation import evaluate
from .interface import Script
from .policies import policy_of
from .stored import BEST_MODEL


@contextmanager
def keeping_random_state(script: Script) -> Iterator[None]:
    """An environment may draw from the global generators, and training must not feel that."""
    states = random.getstate(), np.random.get_state(), script.framework.random_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        script.framework.set_random_state(states[2])


class PeriodicEvaluation:
    """Each plays episodes of its own, and none those of the final evaluation or of --eval."""

    def __init__(self, run: Any, stack: ExitStack) -> None:
        self.run, self.args = run, replace(run.args, capture_video=False)
        with keeping_random_state(run.script):
            self.env = stack.enter_context(closing(run.script["make_eval_env"](self.args)))
        self.policy = policy_of(run.script, self.args, run.learner.agent, self.env, run.learner.normalizer)
        if run.args.resume and (path := run.folder / BEST_MODEL).exists():  # it may be newer than the checkpoint
            with explaining(f"cannot read {path}; delete it"), safetensors.safe_open(path, "numpy") as file:
                run.record["best"] = json.loads(file.metadata()["best"])

    def __call__(self) -> bool:
        """Evaluate, and say whether the goal is reached."""
        run, step = self.run, self.run.global_step
        with keeping_random_state(run.script):
            returns = evaluate(self.args, self.env, self.policy, run.folder, run.poll_evaluation, stream=(4, step))
        run.signals.work()
        mean = float(np.mean(returns))
        run.log(step, {"eval/mean_return": mean})
        run.progress.show("eval", mean)
        if "best" not in run.record or mean >= run.record["best"]["mean_return"]:  # of equals, the longer trained
            run.check_agent()
            run.record["best"] = {"step": step, "mean_return": mean}
            write_model(run.folder / BEST_MODEL, run.header | {"best": run.record["best"]}, run.learner.model())
        if self.args.stop_at_return is None or mean < self.args.stop_at_return:
            return False
        run.record["stop_reason"] = f"a mean return of {mean:g} reached --stop-at-return {self.args.stop_at_return:g}"
        say(f"stopping at step {step}: {run.record['stop_reason']}")
        return True
