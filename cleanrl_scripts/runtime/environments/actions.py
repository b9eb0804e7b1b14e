"""Actions with several parts as one Discrete action."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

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
