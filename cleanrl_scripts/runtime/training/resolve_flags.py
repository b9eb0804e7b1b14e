"""Resolves the flags of one call of `main`, from the command line and from any stored run that it names."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from ..algorithm import Algorithm
from ..errors import BadInput, warn
from ..flags.config import chosen_flags, is_implied
from ..flags.definitions import Flags
from ..flags.ranges import check_flags, check_texts
from ..flags.secrets import HIDDEN
from ..storage.furthest_state import caught_up
from ..storage.hub_download import is_on_hub
from ..storage.model_files import StoredFile, read_model, read_record
from ..storage.signatures import is_signed
from ..storage.stored_flags import check_resumable, check_same_script, lacks_secrets, opened_args, with_handed_secrets
from .replay_history import with_enough_history


@dataclass(frozen=True)
class Job:
    algorithm: Algorithm
    args: Flags  # all but those that the environment decides, which `try_env` adds
    chosen: Collection[str]  # the flags that the user has set
    start: Path  # the folder that it was started from, which an environment may leave
    stored: StoredFile | None = None  # the model of --eval, or the record of --resume
    source: StoredFile | None = None  # the model of --init-from

    def shown(self, path: Path) -> Path:
        """A path as the user would type it."""
        typed = self.args.resume or self.args.eval
        typed = typed if typed and not is_on_hub(typed) else self.args.runs_dir
        return path if os.path.isabs(typed) or not path.is_relative_to(self.start) else path.relative_to(self.start)

    def has_finished(self) -> bool:
        if not (self.args.resume and self.stored):
            return False
        record, old = self.stored.header, self.stored.args
        has_new_goal = record.get("stop_reason") and self.args.stop_at_return != old.stop_at_return
        return record["status"] == "finished" and not has_new_goal and self.args.total_timesteps == old.total_timesteps


def with_home(args: Flags) -> Flags:
    """A shell leaves the ~ in `--runs-dir=~/runs` alone."""
    paths = {"runs_dir": args.runs_dir, "eval": args.eval, "resume": args.resume, "init_from": args.init_from}
    args = replace(args, **{name: os.path.expanduser(path) for name, path in paths.items() if path is not None})
    if args.init_from and not is_on_hub(args.init_from):
        return replace(args, init_from=os.path.abspath(args.init_from))  # a resume may start elsewhere
    return args


def with_source_flags(algorithm: Algorithm, args: Flags, given: Collection[str], source: StoredFile) -> Flags:
    """The source's weights fit only inputs like its own, and the script may start differently from good weights."""
    defaults = {**algorithm.warm_start(args), "action_masks": source.args.action_masks}
    scales = ("scale_images", "scale_vector", "reward_scale", "rms_norm")
    defaults |= {name: value for name, value in vars(source.args).items() if name in scales}
    changes = {name: value for name, value in defaults.items() if name not in given and is_implied(args, name)}
    if not algorithm.images:
        if args.normalize_observations and not source.args.normalize_observations:
            raise BadInput(f"{args.init_from} was trained on raw observations; drop --normalize-observations")
        changes["normalize_observations"] = source.args.normalize_observations
    return replace(args, **changes)


def warn_of_idle_flags(algorithm: Algorithm, args: Flags) -> None:
    if args.eval_frequency > args.total_timesteps:
        warn("there will be no best model: --eval-frequency is above --total-timesteps")
    if algorithm.warm_up(args) >= args.total_timesteps:
        warn("nothing will be learned: --learning-starts is not below --total-timesteps")
    if algorithm.learns_from == "rollouts" and args.num_envs * (args.num_steps - 1) >= args.total_timesteps:
        warn("nothing will be learned: --total-timesteps is below one rollout, --num-steps times --num-envs")


def check_command(args: Flags) -> None:
    if args.eval is not None and args.resume is not None:
        raise BadInput("--eval and --resume exclude each other; give one")
    if args.eval is not None and args.eval_episodes == 0:
        raise BadInput("--eval needs --eval-episodes of 1 or more")
    if args.eval is not None and args.upload_model:
        raise BadInput("--eval uploads nothing; --resume RUN --upload-model uploads a finished run")
    if args.eval is None and args.render:
        raise BadInput("--render shows an evaluation; give it with --eval RUN")
    if args.fresh_critics and not args.init_from and not args.resume:
        raise BadInput("--fresh-critics only applies when starting from a model; give it with --init-from")
    if is_on_hub(args.resume):
        raise BadInput("the Hub holds no checkpoint to resume; --init-from starts a new run from the model")


def resolve_flags(algorithm: Algorithm, args: Flags, given: Collection[str], ours: Collection[str]) -> Job:
    """`ours` names the given flags that come from one of our presets."""
    check_texts(args)
    args = with_home(args)
    chosen, stored, source = chosen_flags(args, given), None, None
    check_command(args)
    if args.eval is not None:
        stored = read_model(algorithm, args.eval, given=args)
        episodes = stored.args.eval_episodes or args.eval_episodes
        for_this_call = {"capture_video": False, "track": False, "render": False, "eval_episodes": episodes}
        stored = replace(stored, args=replace(stored.args, **for_this_call))
        args = opened_args(stored, chosen, algorithm.command)
    elif args.resume is not None:
        stored = caught_up(read_record(algorithm, args.resume, given=args))
        if not args.allow_changed_script:
            check_same_script(algorithm, stored, f"the run in {args.resume}")
        if not is_signed(stored.header):  # someone else's file does not decide what is published
            if stored.args.upload_model and "upload_model" not in chosen:
                warn("the run will not be uploaded, since it is not signed with your key; --upload-model uploads it")
            stored = replace(stored, args=replace(stored.args, upload_model=False, hf_entity=None))
        args = opened_args(stored, chosen, algorithm.command)
        check_resumable(stored.args, args)
    else:
        args = with_handed_secrets(args)
        if lacks_secrets(args):
            raise BadInput(f"{HIDDEN} stands for a secret that was not stored; give the real value in its place")
        if args.init_from:
            source = read_model(algorithm, args.init_from, given=args)
            args = with_source_flags(algorithm, args, given, source)
    args = check_flags(args, algorithm.ranges)
    if not stored and algorithm.learns_from == "replay":
        args = with_enough_history(args, chosen.keys() - ours)
    if not args.eval:
        warn_of_idle_flags(algorithm, args)
    if not algorithm.images and args.normalize_observations and not algorithm.normalized:
        raise BadInput('--normalize-observations needs the script to declare its "normalized" inputs')
    return Job(algorithm, args, chosen.keys(), Path.cwd(), stored, source)
