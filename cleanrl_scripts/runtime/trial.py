"""One reset and one step before a run has a folder: a broken environment shows, and so does a flag that it needs."""

from typing import Any

import gymnasium as gym
import numpy as np

from .actions import choices_of, from_joint, offered_mask
from .errors import warn
from .evaluation import first_seed
from .guard import layers_of
from .interface import Flags


def try_env(args: Flags, env: Any) -> Any:
    """Returns the observation after that step."""
    observation, info = env.reset(seed=first_seed(args.seed, 1))
    space, masked = env.action_space, getattr(args, "action_masks", None)
    if masked is False and offered_mask(env, observation, info) is not None:
        warn("the environment offers an action mask; pass --action-masks to use it")
    if any(hasattr(layer, "obs_rms") for layer in layers_of(env)):
        advice = "; use --normalize-observations instead" * hasattr(args, "normalize_observations")
        warn(f"a wrapper normalises observations with statistics that the model and the evaluation will lack{advice}")
    if masked:
        action = from_joint(info["action_mask"].argmax(), space)
    elif isinstance(space, gym.spaces.Box):
        action = (space.low / 2 + space.high / 2).astype(space.dtype) if space.is_bounded() else space.sample()
    else:
        action = from_joint(np.int64(0), space) if choices_of(space) or hasattr(space, "start") else space.sample()
    return env.step(action)[0]
