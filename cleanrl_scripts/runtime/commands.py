"""What `main` does with its flags: train, resume or evaluate."""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from .errors import BadInput, explaining, fail, say, warn
from .evaluation import evaluate, try_video
from .guard import BROKEN
from .interface import Flags, Script
from .periodic import keeping_random_state
from .policies import policy_with
from .ranges import check_flags, with_home
from .stored import read_model, read_record, with_stored_flags
from .training import Training
from .trial import try_env
from .warm_start import with_source_flags
from .workers import seed_globals


@contextmanager
def refusing_bad_input() -> Iterator[None]:
    """An algorithm refuses a flag with a ValueError that begins with it. A mistake in code keeps its traceback."""
    try:
        yield
    except ValueError as error:
        if not isinstance(error, BadInput) and not str(error).startswith(("--", BROKEN)):
            raise
        fail(error, 2)


def warn_of_an_idle_gpu(script: Script, args: Flags, device: str) -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or os.environ.get("JAX_PLATFORMS") == "cpu"
    if args.cuda and device == "cpu" and not hidden and shutil.which("nvidia-smi"):
        warn(f"not using the GPU; install {script.framework.libraries[0]} for CUDA, or pass --no-cuda")


def has_finished(script: Script, args: Flags) -> bool:
    stored, record = read_record(script, args.resume, given=args)
    has_new_goal = record.get("stop_reason") and args.stop_at_return != stored.stop_at_return
    return record["status"] == "finished" and not has_new_goal and args.total_timesteps == stored.total_timesteps


def evaluate_model(script: Script, args: Flags, env: object) -> Path:
    folder = Path(args.eval) if Path(args.eval).is_dir() else Path(args.eval).parent
    policy = policy_with(script, args, read_model(script, args.eval, env, args)[1], env)
    if args.capture_video:
        with explaining(f"cannot write videos to {folder}"):
            (folder / "videos").mkdir(exist_ok=True)
    returns = evaluate(args, env, policy, folder)  # type: ignore[arg-type]
    say(json.dumps({"mean_return": float(np.mean(returns)), "returns": returns}))
    return folder


def run_script(script: Script, args: Flags, given: Collection[str], train: Callable | None = None) -> Path:
    """`train`, if given, runs in place of the script's own: that is how a benchmark gets inside a real run."""
    with ExitStack() as stack:
        with refusing_bad_input():
            args = check_flags(with_stored_flags(script, with_home(args), given), script.ranges)
            if args.resume and has_finished(script, args):
                say(f"{args.resume} has finished already; a larger --total-timesteps extends it")
                return Path(args.resume)
            seed_globals(args.seed)
            if not (args.resume or args.eval):
                args = script.view.fit_flags(script, args, given)
                args = with_source_flags(script, args, given) if args.init_from else args
            device = script.framework.set_up(args, script.names, stack)
            warn_of_an_idle_gpu(script, args, device)
            with keeping_random_state(script), closing(script["make_eval_env"](args)) as env:
                if args.capture_video:
                    try_video(env)
                if args.eval:
                    return evaluate_model(script, args, env)
                observation = try_env(args, env)
            training = Training(script, args, device, env, observation, stack)
        training.execute(train or script["train"])
        return training.run.folder
