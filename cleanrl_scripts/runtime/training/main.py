"""A script's `main`: it trains, resumes or evaluates, and then uploads."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..algorithm import Algorithm
from ..environments.env_checker import EnvReport, check_env
from ..environments.env_factory import EnvFactory
from ..environments.seeding import keeping_random_state, seed_globals
from ..environments.sources.simulator import make_simulator
from ..environments.sources.worker import WorkerDied
from ..errors import BadInput, Failure, fail, refusing_bad_input, say, warn
from ..evaluation.evaluate_policy import Evaluation
from ..evaluation.human_rendering import RenderWindow
from ..evaluation.record_video import VideoRecorder, try_video
from ..flags.definitions import Flags
from ..flags.preset_files import set_by_our_preset, with_preset
from ..flags.secrets import hiding_secrets
from ..hub_upload.upload import repo_for, upload
from ..loggers.wandb_logger import WandbLogger
from ..policies.load_policy import policy_from
from ..storage.formats import MODEL
from ..storage.hub_download import is_on_hub
from ..storage.model_files import StoredFile
from ..storage.script_fingerprints import environment_edits_of
from ..storage.stored_flags import check_same_environment, secret_flags
from .resolve_flags import Job, resolve_flags
from .set_up import build
from .train import run_training


def warn_of_an_idle_gpu(algorithm: Algorithm, args: Flags, device: str) -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or os.environ.get("JAX_PLATFORMS") == "cpu"
    if args.cuda and device == "cpu" and not hidden and shutil.which("nvidia-smi"):
        warn(f"not using the GPU; install {algorithm.framework.libraries[0]} for CUDA, or pass --no-cuda")


def refuse_lost_edits(factory: EnvFactory, args: Flags) -> None:
    """A vector that is made whole has no single environments, which is what a script makes and wraps."""
    edits = set(environment_edits_of(factory.algorithm))
    if factory.atari_game(args):
        edits -= {"join_envs"}  # which makes that vector itself
    elif not factory.is_simulated(args):
        return
    if edits and not args.allow_changed_script:
        problem = f"your edit to {' and '.join(sorted(edits))} cannot apply to a natively vectorized environment"
        advice = "use --env-kwargs or vector wrappers. If no sub-environment needs it, pass --allow-changed-script"
        raise BadInput(f"{problem}; {advice} to continue")


def evaluate_model(job: Job, model: StoredFile, stack: ExitStack) -> Path:
    args, folder, videos, wandb_logger = job.args, model.path.parent, None, WandbLogger()
    if not args.allow_changed_script:
        check_same_environment(job.algorithm, model)
    if is_on_hub(args.eval):  # videos do not belong in the client's cache
        folder = job.start / args.runs_dir / re.sub("[:/]+", "__", args.eval)
    with_frames = replace(args, capture_video=args.capture_video or args.render)
    factory = EnvFactory(job.algorithm)
    refuse_lost_edits(factory, args)
    envs = stack.enter_context(closing(factory.make_eval_envs(with_frames)))
    policy = policy_from(job.algorithm, args, model, envs)
    if args.capture_video:
        try_video(envs)
        prefix = "" if model.path.name == MODEL else f"{model.path.stem}-"
        videos = VideoRecorder(folder, f"{prefix}seed{args.seed}")
    if args.track:
        wandb_logger.start_for_evaluation(args, job.start, f"{folder.name}/{model.path.stem}", stack)
    if args.render:
        envs = RenderWindow(envs, args.env_id, stack)
    evaluation = Evaluation(args, envs, policy, videos)
    evaluation.announce()
    scores = evaluation.play()
    mean = float(np.mean(scores.returns))
    wandb_logger.log(0, {"eval/mean_return": mean} | scores.success_rates("eval/"))
    wandb_logger.log_videos(0, videos.paths if videos else [])
    result = {"mean_return": mean, "returns": scores.returns} | scores.success_rates()
    say(json.dumps(result | ({"cut": scores.cut} if scores.cut else {})))
    return job.shown(folder)


def share(job: Job, folder: Path, repo: str) -> None:
    try:
        say(f"uploaded to {upload(job.algorithm, job.args, folder, repo)}")
    except Exception as error:
        flags = {"resume": str(folder), "upload_model": True} | secret_flags(job.args)
        again = job.algorithm.command(flags | ({"hf_entity": job.args.hf_entity} if job.args.hf_entity else {}))
        fail(f"cannot upload ({type(error).__name__}: {error})\nThe run is safe. Upload it again with: {again}", 1)


def run_job(job: Job, train: Callable) -> Path:
    args, has_finished = job.args, job.has_finished()
    is_shared = args.upload_model and not args.eval and (not has_finished or "upload_model" in job.chosen)
    with refusing_bad_input():
        repo = repo_for(job.algorithm, args) if is_shared else None
    if has_finished:
        say(f"{args.resume} has finished already; a larger --total-timesteps extends it")
    folder = Path(args.resume) if has_finished else train_or_evaluate(job, train)
    if repo:
        share(job, folder, repo)
    return folder


def check_environment(job: Job, stack: ExitStack) -> tuple[EnvFactory, EnvReport]:
    args, factory = job.args, EnvFactory(job.algorithm)
    if not args.resume:
        refuse_lost_edits(factory, args)
    if factory.is_simulated(args) and args.vectorize != "envpool":  # which is checked on a few environments
        factory = replace(factory, simulator=stack.enter_context(closing(make_simulator(args))))
    return factory, check_env(factory, args, job.chosen, try_video)


def train_or_evaluate(job: Job, train: Callable) -> Path:
    algorithm, args = job.algorithm, job.args
    if str(job.start) not in sys.path and (":" in args.env_id or args.wrappers):
        sys.path.append(str(job.start))  # now, since an environment may change the current folder
    with ExitStack() as stack:
        stack.callback(os.chdir, job.start)
        with refusing_bad_input():
            seed_globals(args.seed)
            device = algorithm.framework.set_up(args, algorithm.one_thread(args), stack)
            warn_of_an_idle_gpu(algorithm, args, device)
            if args.eval and job.stored:
                return evaluate_model(job, job.stored, stack)
            with keeping_random_state():
                factory, report = check_environment(job, stack)
            try:
                training = build(job, factory, report, device, stack)
            except WorkerDied as error:
                fail(error, 1)
        run_training(training, train, stack)
        return job.shown(training.run.folder)


def run_script(algorithm: Algorithm, args: Flags, given: Collection[str], train: Callable | None = None) -> Path:
    """Every error leaves through here, without its secrets."""
    try:
        with refusing_bad_input():
            ours = set_by_our_preset(args, given, algorithm.name)
            args, given = with_preset(args, given, algorithm.name)
        with hiding_secrets([str(args.env_kwargs), *map(str, args.wrappers or ())]), refusing_bad_input():
            job = resolve_flags(algorithm, args, given, ours)
        with hiding_secrets([job.args.env_kwargs, *job.args.wrappers]):  # now with those that were stored or handed
            return run_job(job, train or algorithm.train)
    except Failure as error:
        say(f"error: {error}", sys.stderr)
        raise
