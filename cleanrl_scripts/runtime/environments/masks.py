"""Masks of the legal actions: finding an environment's, and holding it to the rules."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import BROKEN
from .actions import choices_of, joint_space

PLACES = 'info["action_mask"], an action_mask key of its observation, or action_masks()'


def offered_mask(env: Any, observation: Any, info: dict[str, Any]) -> Any:
    if "action_mask" in info:
        return info["action_mask"]
    if isinstance(observation, dict) and "action_mask" in observation:
        return observation["action_mask"]
    if env is None or not env.has_wrapper_attr("action_masks"):
        return None
    masks = env.get_wrapper_attr("action_masks")
    return masks() if callable(masks) else masks


class JointMask(np.ndarray):
    """Marks a mask that has its flag for each joint action already."""


def joint_mask(mask: Any, space: Any) -> np.ndarray:
    """One flag for each of the agent's actions. With several parts, `mask` holds each part's flags in turn."""
    choices = choices_of(space) or [int(space.n)]
    flags = (np.concatenate(mask, axis=None) if isinstance(mask, tuple) else np.asarray(mask).ravel()) != 0
    if isinstance(mask, JointMask):
        return flags
    if len(flags) != sum(choices):
        raise ValueError(f"{BROKEN}its action mask has {len(flags)} entries, and {space} needs {sum(choices)}")
    if len(choices) == 1:
        return flags
    return functools.reduce(np.multiply.outer, np.split(flags, np.cumsum(choices)[:-1])).ravel()


class MaskInInfo(gym.Wrapper):
    """Wherever the environment offers its mask, it is found in info["action_mask"]."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = env.action_space  # spares each step the way through all the wrappers

    def with_mask(self, observation: Any, info: dict[str, Any], ended: bool) -> dict[str, Any]:
        offered = offered_mask(self.env, observation, info)
        if offered is None and not ended:
            problem = f"--action-masks needs the environment to offer a mask at every step, as {PLACES}"
            raise ValueError(f"{problem}; --no-action-masks trains without")
        mask = None if offered is None else joint_mask(offered, self.action_space)
        if mask is None or not mask.any():
            if not ended:
                raise ValueError(f"{BROKEN}its action mask is all zeros, yet the episode goes on; end it there")
            mask = np.ones(joint_space(self.action_space).n, bool)
        return info | {"action_mask": mask.view(JointMask) if choices_of(self.action_space) else mask}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self.with_mask(observation, info, ended=False)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self.with_mask(observation, info, terminated or truncated)
