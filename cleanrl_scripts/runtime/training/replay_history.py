"""Makes sure that the replay buffer holds enough steps of each environment when the updates start.

An environment's newest observation appears in TD targets, but no update corrects its own value. If a large share of the
buffer is such observations, their errors feed on each other and the Q-values grow without limit.
"""

from collections.abc import Collection
from dataclasses import replace

from ..errors import as_flag, say, warn
from ..flags.definitions import Flags
from .num_envs_advice import MANY_ENVS

# On Walker2d and CartPole with 4,096 environments, Q-values explode with 2 steps of each, and do not with 10.
STEPS_OF_EACH_ENV = 20


def with_enough_history(args: Flags, chosen: Collection[str]) -> Flags:
    """Raises the defaults, and the values of our presets, that are too low. A value that the user has chosen stays."""
    if args.num_envs < MANY_ENVS:
        return args
    least = STEPS_OF_EACH_ENV * args.num_envs
    reason = f"Q-values can diverge with fewer than {STEPS_OF_EACH_ENV} steps of each environment in the buffer"
    for name in ("learning_starts", "buffer_size"):
        if getattr(args, name) >= least:
            continue
        if name in chosen:
            warn(f"{reason}; raise {as_flag(name)} to {least}")
        else:
            say(f"note: using {as_flag(name)} {least}, since {reason}")
            args = replace(args, **{name: least})
    return args
