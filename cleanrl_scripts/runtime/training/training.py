"""A training run that has been built, from its first step to its last file."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from ..environments.joining import close_envs
from ..errors import say
from ..policies.evaluation import Scores
from ..policies.normalizing import NormalizedAgent
from ..policies.videos import Videos
from ..storage.formats import BEST_MODEL, CHECKPOINT, LEARNER
from .building import Training
from .compiling import telling_of_compiling
from .records import note_modules
from .scoring import evaluation_of
from .stopping import saving_if_stopped


def learn(training: Training, loop: Callable) -> None:
    run, algorithm = training.run, training.job.algorithm
    args, agent = run.args, run.learner.agent
    if args.init_from and algorithm.warm_up(args):  # so that the loop acts with the policy from the start
        args = replace(args, learning_starts=0)
    if run.learner.normalizer:
        agent = NormalizedAgent(agent, run.learner.normalizer, algorithm.normalized)
    buffer = training.demonstrations.mixed_with(run.learner.buffer) if training.demonstrations else run.learner.buffer
    with closing(run.progress), telling_of_compiling(run):
        run.signals.poll("the environment's reset")
        loop(args, training.envs, agent, buffer, run)
    run.signals.work()
    run.save_checkpoint(CHECKPOINT if args.keep_checkpoint else LEARNER)
    run.signals.poll("the environments to close")
    training.evaluations.close()
    close_envs(training.envs)  # some simulators allow only so many copies at a time


def evaluate(training: Training) -> Scores:
    run, trial, algorithm = training.run, training.trial, training.job.algorithm
    args, agent = run.args, run.learner.agent
    videos = Videos(run.folder, f"seed{args.seed}") if args.capture_video else None
    playing = algorithm.framework.set_playing(agent, algorithm.networks)
    with playing, closing(training.environments.for_scoring(args)) as env:
        scores = evaluation_of(run, training.environments, trial, env, videos).play()
    run.signals.work()
    for index, value in enumerate(scores.returns):
        run.log(run.global_step + index + 1, {"eval/episodic_return": value})
    if rate := scores.success_rate("eval/success_rate"):
        run.log(run.global_step + len(scores.returns), rate)
    run.check_events()
    if videos:
        run.tracker.log_videos(run.global_step + len(scores.returns), videos.paths)
    return scores


def finish(training: Training, scores: Scores) -> None:
    job, run, returns = training.job, training.run, scores.returns
    note_modules(job, run)
    run.record |= {"eval_returns": returns, "eval_cut": scores.cut} | scores.success_rate("eval_success_rate")
    run.save_record("finished")
    folder, best = job.shown(run.folder), run.record.get("best")
    if returns:
        success = "".join(f", {rate:.0%} succeeded" for rate in scores.success_rate("rate").values())
        say(f"evaluation: {np.mean(returns):.1f} +- {np.std(returns):.1f} over {len(returns)} episodes{success}")
    if best:
        say(f"best model: {folder / BEST_MODEL}, from step {best['step']}; --eval scores it on fresh episodes")
    say(f"run folder: {folder}")


def carry_out(training: Training, loop: Callable, stack: ExitStack) -> None:
    with saving_if_stopped(training.job, training.run, training.envs):
        training.run.start(stack)
        learn(training, loop)
        finish(training, evaluate(training))
