"""Says at the start of a run when --num-envs is too large for the run's other flags."""

from collections.abc import Mapping
from typing import Any

from ..algorithm import Algorithm
from ..errors import say
from ..flags.config import default_flags
from ..flags.definitions import Flags
from ..flags.preset_files import folder_of

MANY_ENVS = 100


def updates_per_step(flags: Mapping[str, Any]) -> float:
    return flags.get("gradient_steps", 1) / flags.get("train_frequency", 1)


def advise_on_num_envs(algorithm: Algorithm, args: Flags, step_limit: int) -> None:
    steps_each = args.total_timesteps // args.num_envs
    if args.num_envs > 1 and steps_each < step_limit:
        problem = f"each environment takes {steps_each:,} steps, and an episode may take {step_limit:,}"
        say(f"note: {problem}, so few may end in training; judge this run by its evaluation")

    if algorithm.learns_from != "replay" or args.num_envs < MANY_ENVS or "train_frequency" not in vars(args):
        return
    if updates_per_step(vars(args)) >= updates_per_step(default_flags(algorithm.flags)):
        updates = f"{args.num_envs * updates_per_step(vars(args)):,.0f} updates follow each vector step"
        problem = f"{updates}, so {args.num_envs:,} environments train no faster than a few, unless they are slow"
        has_preset = (folder_of(algorithm.name) / "fast.toml").exists()
        advice = "pass --preset fast" if has_preset else "raise --train-frequency"
        say(f"note: {problem}; to make fewer updates, {advice}")
