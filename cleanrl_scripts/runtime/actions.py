"""Actions with several parts as one Discrete action, and masks of the legal ones."""

import functools
import math
from typing import Any

import gymnasium as gym
import numpy as np

from .guard import BROKEN

JOINT_LIMIT = 4_096  # the network has an output for each joint action, and exploration has to try each


def choices_of(space: Any) -> list[int] | None:
    """How many values each part of an action takes; None unless the space is MultiDiscrete or MultiBinary."""
    if isinstance(space, gym.spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return space.nvec.ravel().tolist() if isinstance(space, gym.spaces.MultiDiscrete) else None


def joint_space(space: Any) -> Any:
    return gym.spaces.Discrete(math.prod(choices)) if (choices := choices_of(space)) else space


def from_joint(actions: Any, space: Any) -> np.ndarray:
    """Numbers from 0 as the actions of a Discrete space or one with several parts, whose last part changes fastest."""
    if choices := choices_of(space):
        actions = np.stack(np.unravel_index(actions, choices), -1).reshape(*np.shape(actions), *space.shape)
    return (actions + getattr(space, "start", 0)).astype(space.dtype)


class JointActions(gym.ActionWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space, self.own_action_space = joint_space(env.action_space), env.action_space

    def action(self, action: Any) -> np.ndarray:
        return from_joint(action, self.own_action_space)


def offered_mask(env: Any, observation: Any, info: dict[str, Any]) -> Any:
    if "action_mask" in info:
        return info["action_mask"]
    if isinstance(observation, dict) and "action_mask" in observation:
        return observation["action_mask"]
    return env.get_wrapper_attr("action_masks")() if env and env.has_wrapper_attr("action_masks") else None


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
    """Wherever the environment offers its mask, the algorithm finds it in info["action_mask"]."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = env.action_space  # spares each step the way through all the wrappers

    def with_mask(self, observation: Any, info: dict[str, Any], ended: bool) -> dict[str, Any]:
        if (offered := offered_mask(self.env, observation, info)) is None and not ended:
            places = 'info["action_mask"], an action_mask key of its observation, or action_masks()'
            raise ValueError(f"--action-masks needs the environment to offer a mask, as {places}")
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
