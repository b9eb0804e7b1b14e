"""Masks of the legal actions: finding an environment's, and holding it to the rules."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import BROKEN
from .actions import choices_of, joint_space

PLACES = 'info["action_mask"], an action_mask key of its observation, or action_masks()'
GUESSING = "--allow-missing-final-obs guesses it, which can teach a wrong policy"
NO_FINAL_MASK = f"{BROKEN}an episode was truncated without a mask for its last state, whose value the target needs"
IGNORING = "--no-action-masks trains without"


def offered_mask(env: Any, observation: Any, info: dict[str, Any]) -> Any:
    if info.get("action_mask") is not None:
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
    if isinstance(mask, JointMask):
        return np.array(mask)
    values = np.concatenate(mask, axis=None) if isinstance(mask, tuple | list) and mask else np.asarray(mask).ravel()
    if len(values) != sum(choices):
        problem = f"its action mask has {len(values)} entries, and {space} needs {sum(choices)}"
        raise ValueError(f"{BROKEN}{problem}; {IGNORING}")
    if values.dtype.kind not in "biuf" or not values.min() >= 0:  # one that is added to logits means the opposite
        problem = f"its action mask is {values}, and must be 1 for a legal action and 0 for an illegal one"
        raise ValueError(f"{BROKEN}{problem}; {IGNORING}")
    flags = values != 0
    if len(choices) == 1:
        return flags
    return functools.reduce(np.multiply.outer, np.split(flags, np.cumsum(choices)[:-1])).ravel()


class MaskInInfo(gym.Wrapper):
    """Wherever the environment offers its mask, it is found in info["action_mask"]."""

    def __init__(self, env: gym.Env, needs_final: bool = False) -> None:
        super().__init__(env)
        self.needs_final = needs_final
        self.action_space = env.action_space  # spares each step the way through all the wrappers

    def with_mask(self, observation: Any, info: dict[str, Any], ended: bool, cut: bool = False) -> dict[str, Any]:
        offered = offered_mask(self.env, observation, info)
        if offered is None and not ended:
            problem = f"--action-masks needs the environment to offer a mask at every step, as {PLACES}"
            raise ValueError(f"{problem}; {IGNORING}")
        mask = None if offered is None else joint_mask(offered, self.action_space)
        if mask is None or not mask.any():
            if not ended:
                raise ValueError(f"{BROKEN}its action mask is all zeros, yet the episode goes on; end it there")
            if cut and self.needs_final:
                raise ValueError(f"{NO_FINAL_MASK}; give the legal actions there too. {GUESSING}")
            mask = np.ones(joint_space(self.action_space).n, bool)
        return info | {"action_mask": mask.view(JointMask) if choices_of(self.action_space) else mask}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self.with_mask(observation, info, ended=False)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = self.with_mask(observation, info, terminated or truncated, cut=truncated and not terminated)
        return observation, reward, terminated, truncated, info
